"""The environments that runs in `fixtures` were trained on. Their numbers are pinned, so change none of these."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import shoal


class Frames:
    """Two agents see bytes with channels first, and time out after three steps."""

    def __init__(self, continuous=False):
        self.spec = shoal.EnvSpec(2, shoal.Box([-1.0], [1.0]) if continuous else shoal.Discrete(3, start=4), 3)

    def reset(self, key):
        return (), shoal.TimeStep(jax.random.randint(key, (2, 2, 6, 6), 0, 256).astype(jnp.uint8))

    def step(self, state, action, key):
        return (), self.reset(key)[1]._replace(reward=action.reshape(2).astype(float))


class Planes(gymnasium.Env):
    """Bytes that are 0 or 1, a number in tiny units, tiny rewards, and a mask that only a method gives."""

    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Dict(
        {"cue": gymnasium.spaces.Box(0, 1, (3,), np.uint8), "tiny": gymnasium.spaces.Box(0, 1, (1,))}
    )

    def __init__(self, unit=1.0):
        self.unit = unit

    def action_masks(self):
        return np.array([False, True, True])

    def observe(self):
        return {"cue": self.np_random.integers(2, size=3).astype(np.uint8), "tiny": self.np_random.random(1) * 1e-6}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), self.unit * (3 - action), False, False, {}


def connector():
    from jumanji.environments import Connector
    from jumanji.environments.routing.connector.generator import UniformRandomGenerator

    return Connector(UniformRandomGenerator(grid_size=4, num_agents=2))


def wrapped_brax():
    """A counter that Brax's own wrappers limit to three steps, under a user's wrapper."""
    from brax.envs import Env, State, Wrapper
    from brax.envs.wrappers import training

    class Counter(Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return State(jnp.zeros(1), jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            return state.replace(pipeline_state=state.obs + 1, obs=state.obs + 1, reward=action[0])

    class Halved(Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=state.reward / 2)

    return Halved(training.AutoResetWrapper(training.EpisodeWrapper(Counter(), 3, 1)))


class Walk:
    """Two agents walk on a line for four steps, and are paid their places. As `rivals`, each is a team."""

    def __init__(self, continuous=False, rivals=False, pay=1.0):
        action = shoal.Box([-1.0], [1.0]) if continuous else shoal.Discrete(3)
        self.spec, self.pay = shoal.EnvSpec(2, action, 4, teams={"a": (0,), "b": (1,)} if rivals else None), pay

    def show(self, place):
        return place, shoal.TimeStep(jnp.stack([place, place[::-1]], 1), self.pay * place, info={"x": place[0]})

    def reset(self, key):
        place, timestep = self.show(jax.random.uniform(key, (2,), minval=-1))
        return place, timestep._replace(reward=0 * place)

    def step(self, place, action, key):
        return self.show(place + 0.3 * action.reshape(2))


class Codes(gymnasium.Env):
    """Shows two categories as a MultiDiscrete, and pays for naming the first."""

    action_space, observation_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.MultiDiscrete([3, 4])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.integers([3, 4])
        return self.shown, {}

    def step(self, action):
        reward, self.shown = float(action == self.shown[0]), self.np_random.integers([3, 4])
        return self.shown, reward, False, False, {}


class Cued:
    """A choice and an amount, whose info gives their targets. Only a critic may see the privileged key."""

    spec = shoal.EnvSpec(1, {"side": shoal.Discrete(2), "push": shoal.Box([-1.0], [1.0])}, 4)

    def reset(self, key):
        cue = jax.random.uniform(key, (1, 1), minval=-1)
        target = {"side": (cue[:, 0] > 0).astype(int), "push": cue}
        return cue, shoal.TimeStep({"cue": cue, "privileged_sign": jnp.sign(cue)}, info={"target": target})

    def step(self, cue, action, key):
        following, timestep = self.reset(key)
        return following, timestep._replace(reward=(action["push"] * cue)[:, 0] + action["side"])


class Reach(gymnasium.Env):
    """A point that steps along a line towards a goal."""

    action_space, place = gymnasium.spaces.Discrete(3), gymnasium.spaces.Box(-9, 9, (1,))
    observation_space = gymnasium.spaces.Dict(observation=place, achieved_goal=place, desired_goal=place)

    def observe(self):
        return {"observation": self.at / 2, "achieved_goal": self.at, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.abs(achieved_goal - desired_goal).sum(-1) > 0.5).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = np.float32(self.np_random.integers(-2, 3, (2, 1)))
        return self.observe(), {}

    def step(self, action):
        self.at = self.at + np.float32(action - 1)
        return self.observe(), float(self.compute_reward(self.at, self.goal, {})), False, False, {}


def stacked_frames():
    """Where `Reach` stands, as a stack of its last two images."""
    screen = gymnasium.spaces.Box(0, 255, (6, 6), np.uint8)

    def draw(seen):
        return np.uint8(np.arange(36).reshape(6, 6) * 5 + seen["achieved_goal"][0] + 9)

    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.TransformObservation(Reach(), draw, screen), 2)


class Normalised(nnx.Module):
    """An encoder with batch statistics and dropout."""

    def __init__(self, rngs):
        self.dense, self.norm = nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, observation):
        return self.dropout(self.norm(self.dense(observation)))
