"""A memory task, and a network that is wired by hand to solve it with known units."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import shoal

CUE_STEP, LAST_STEP, UNITS = 2, 6, 16
HOLDERS = [3, 8, 13]
SETTINGS = (
    f"preset=rec_ppo net.hidden=[] net.post=[] net.core=rnn net.core_tau=1 net.core_size={UNITS} num_envs=4 steps=1"
)
SETTINGS += " algo.lr=1e-30 algo.normalise_observations=false eval.greedy=true eval.episodes=64"


class Recall:
    """Each agent sees its cue, -1 or 1, at one step. At the last it earns 1 for naming it, and else -1."""

    axis_names = {"observation": {"sense": ["cue", "clock"]}, "info.cue": ["agent"]}

    def __init__(self, agents=1):
        self.spec = shoal.EnvSpec(agents, shoal.Discrete(2), LAST_STEP + 1)

    def show(self, cue, time):
        observation = jnp.stack([cue * (time == CUE_STEP), jnp.full(cue.shape, time / LAST_STEP)], -1)
        return (cue, time), shoal.TimeStep(observation, info={"cue": cue, "time": time})

    def reset(self, key):
        return self.show(jax.random.rademacher(key, (self.spec.num_agents,), float), jnp.int32(0))

    def step(self, state, action, key):
        cue, time = state
        state, timestep = self.show(cue, time + 1)
        return state, timestep._replace(
            reward=(time == LAST_STEP) * cue * (2 * action - 1), terminated=time == LAST_STEP
        )


class RecallInBytes(Recall):
    def show(self, cue, time):
        state, timestep = super().show(cue, time)
        return state, timestep._replace(observation=(100 + 100 * timestep.observation).astype(jnp.uint8))


class PythonRecall(gymnasium.Env):
    """The same for one agent. Its info lacks `cue` until that is shown."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(2)
    axis_names = {"observation": {"sense": ["cue", "clock"]}}

    def show(self):
        info = {"time": self.time, "note": "text", "seen": [0] * self.time} | (
            {"cue": self.cue} if self.time >= CUE_STEP else {}
        )
        return np.array([self.cue * (self.time == CUE_STEP), min(1, self.time / LAST_STEP)], "f"), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1.0, 1.0]), 0
        return self.show()

    def step(self, action):
        last, self.time = self.time == LAST_STEP, self.time + 1
        observation, info = self.show()
        return observation, last * self.cue * (2 * action - 1), last, False, info


class Wired(shoal.PPO):
    """Each holder latches the cue, and the head adds them up. The other units follow the clock, and are not read."""

    def init_weights(self, key):
        weights, holds = super().init_weights(key), np.isin(np.arange(UNITS), HOLDERS).astype("f")
        inputs = jnp.zeros_like(weights["actor"]["core"]["input_kernel"]).at[:2].set([3 * holds, 1 - holds])
        core = {"input_kernel": inputs, "recurrent_kernel": jnp.diag(2 * holds), "bias": jnp.zeros(UNITS)}
        head = {"kernel": jnp.stack([-holds, holds], -1), "bias": jnp.array([1e-3, 0])}
        return weights | {"actor": {"core": core, "head": head}}


def flip(carry, time, info):
    return carry | {"hidden": jnp.where(time == 4, -carry["hidden"], carry["hidden"])}


GAINS = np.array([2.0, 1.5, 0.5])


class Bistable(shoal.PPO):
    """Three unconnected units, h' = tanh(gain h + cue). Without input, the first two have three fixed points each."""

    def init_weights(self, key):
        weights = super().init_weights(key)
        inputs = jnp.zeros_like(weights["actor"]["core"]["input_kernel"]).at[0].set(1)
        weights["actor"]["core"] |= {"input_kernel": inputs, "recurrent_kernel": jnp.diag(GAINS)}
        return weights
