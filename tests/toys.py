"""Small JAX environments whose answers are known."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import shoal

UNIT = shoal.Box([-1.0], [1.0])


class Constant:
    """Reward 1 for ever, with no clock in the observation, so the value is 1 / (1 - gamma)."""

    def __init__(self, continuous=False, limit=5):
        self.spec = shoal.EnvSpec(1, UNIT if continuous else shoal.Discrete(2), limit)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((1, 1)))

    def step(self, state, action, key):
        return (), shoal.TimeStep(jnp.ones((1, 1)), 1.0)


class Counter:
    """Shows the time and a number drawn at the reset. It ends after `length` steps, or `other` in half its episodes."""

    def __init__(self, length=3, other=None, agents=1, continuous=False, nan_at=None, reward=1.0):
        self.spec = shoal.EnvSpec(agents, shoal.Box([2.0], [6.0]) if continuous else shoal.Discrete(3), 200)
        self.length, self.other, self.nan_at, self.reward = length, other or length, nan_at, reward

    def observe(self, time, draw):
        return jnp.tile(jnp.array([time, draw], jnp.float32), (self.spec.num_agents, 1))

    def reset(self, key):
        draw = jax.random.uniform(key)
        return (0, draw), shoal.TimeStep(self.observe(0, draw), info={"draw": draw})

    def step(self, state, action, key):
        time, draw = state[0] + 1, state[1]
        reward = self.reward if self.nan_at is None else jnp.where(time == self.nan_at, jnp.nan, self.reward)
        over = time >= jnp.where(draw < 0.5, self.length, self.other)
        return (time, draw), shoal.TimeStep(self.observe(time, draw), reward, over, info={"draw": draw})


class Match:
    """Each agent is paid for copying a cue. Every axis has its own prime size, and the observation is nested."""

    def __init__(self, actions="discrete", agents=3, state=False):
        spaces = {
            "discrete": shoal.Discrete(5),
            "multi": shoal.MultiDiscrete((5, 2)),
            "continuous": shoal.Box([0.0, -3.0], [4.0, 3.0]),
        }
        self.spec = shoal.EnvSpec(agents, spaces[actions], time_limit=11)
        self.actions, self.has_state = actions, state

    def show(self, key):
        cue = jax.random.randint(key, (self.spec.num_agents,), 0, 4)
        mask = jnp.tile(jnp.arange(5) < 4, (len(cue), 1)) if self.actions == "discrete" else None
        observation = {"cue": jax.nn.one_hot(cue, 13), "rest": (jnp.full((len(cue), 2, 17), 7, jnp.uint8),)}
        state = jax.nn.one_hot(cue, 4).ravel() if self.has_state else None
        return cue, shoal.TimeStep(observation, action_mask=mask, global_state=state, info={"cue": cue})

    def reset(self, key):
        return self.show(key)

    def step(self, cue, action, key):
        choice = action if self.actions == "discrete" else action[:, 0]
        reward = jnp.maximum(0, 1 - jnp.abs(choice - cue)) if self.actions == "continuous" else choice == cue
        illegal = (choice == 4) & (self.actions == "discrete")
        cue, timestep = self.show(key)
        return cue, timestep._replace(
            reward=jnp.where(illegal, jnp.nan, reward), terminated=jax.random.uniform(key) < 0.1
        )


class Sacrifice:
    """Agent 0 may die on the first step. If it does, the team is paid two steps later."""

    spec = shoal.EnvSpec(2, shoal.Discrete(2), 10)

    def observe(self, time, died):
        return jnp.tile(jnp.append(jax.nn.one_hot(time, 4), died), (2, 1))

    def reset(self, key):
        return (0, False), shoal.TimeStep(self.observe(0, False))

    def step(self, state, action, key):
        time, died = state[0] + 1, state[1] | ((state[0] == 0) & (action[0] == 1))
        alive = jnp.array([~died, True])
        return (time, died), shoal.TimeStep(self.observe(time, died), (time == 3) & died, time == 3, alive=alive)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, observation):
        assert observation["rest"][0].shape == (2, 17)
        return nn.relu(nn.Dense(6, name="inner")(observation["cue"]))


class Balance:
    """One step. Two agents share -(a + b - 1)^2 - (a - b - 0.4)^2, which is best, at 0, for a = 0.7 and b = 0.3."""

    spec = shoal.EnvSpec(2, UNIT, 1)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((2, 1)))

    def step(self, state, action, key):
        a, b = action[:, 0]
        return (), shoal.TimeStep(jnp.ones((2, 1)), -((a + b - 1) ** 2) - (a - b - 0.4) ** 2, terminated=True)


class Cliff:
    """Pays its action for four steps, but one above `edge` makes everything NaN."""

    spec = shoal.EnvSpec(1, UNIT, 4)

    def __init__(self, edge=0.0):
        self.edge = edge

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((1, 2)))

    def step(self, state, action, key):
        scale = jnp.where(action[0, 0] > self.edge, jnp.nan, 1.0)
        return (), shoal.TimeStep(jnp.ones((1, 2)) * scale, action[0, 0] * scale)


def negate_rewards(sequences, key):
    """In both time steps, since the previous reward is also an input."""
    before, after = (timestep._replace(reward=-timestep.reward) for timestep in (sequences.before, sequences.after))
    return sequences._replace(before=before, after=after)


def next_choice(batch, key):
    """The learner is told that it took the next of three actions, in about nine sequences of ten."""
    shift = jax.random.bernoulli(key, 0.9, batch.sample.shape)
    return batch._replace(sample=(batch.sample + shift) % 3)


class Cue:
    """Name the cue, one of three, on each of five steps. The best return is five rewards."""

    spec = shoal.EnvSpec(1, shoal.Discrete(3), 5)

    def __init__(self, unit=1.0, reward=1.0):
        self.unit, self.reward = unit, reward

    def reset(self, key):
        cue = jax.random.randint(key, (1,), 0, 3)
        return cue, shoal.TimeStep(self.unit * jax.nn.one_hot(cue, 3))

    def step(self, cue, action, key):
        following, timestep = self.reset(key)
        return following, timestep._replace(reward=self.reward * (action == cue))


class Hollow(Cue):
    """Its state holds an array with no entries."""

    def reset(self, key):
        cue, timestep = super().reset(key)
        return (cue, jnp.zeros(0)), timestep

    def step(self, state, action, key):
        return super().step(state[0], action, key)


class Film:
    """Bytes that show a number for the episode, and the time. An episode lasts up to `longest` steps."""

    def __init__(self, longest=20, continuous=False):
        self.spec, self.longest = shoal.EnvSpec(2, UNIT if continuous else shoal.Discrete(2), 20), longest

    def show(self, number, time):
        image = jnp.zeros((2, 8, 8), jnp.uint8).at[:, 0, :2].set(jnp.array([number, time], jnp.uint8))
        return (number, time), shoal.TimeStep(image, global_state=image[0])

    def reset(self, key):
        return self.show(jax.random.randint(key, (), 1, 256), 0)

    def step(self, state, action, key):
        (number, time), timestep = self.show(state[0], state[1] + 1)
        over = time > number % self.longest
        ending = {"terminated": over & (number < 128), "truncated": over}
        return (number, time), timestep._replace(reward=action.reshape(2) * 1.0, **ending)


class Lock:
    """Name `length` cues in a row. Only that is paid, and one mistake ends the episode."""

    spec = shoal.EnvSpec(1, shoal.Discrete(3), 100)

    def __init__(self, length=3):
        self.length = length

    def reset(self, key):
        cue = jax.random.randint(key, (1,), 0, 3)
        return (cue, 0), shoal.TimeStep(jax.nn.one_hot(cue, 3))

    def step(self, state, action, key):
        right, named = (action == state[0])[0], state[1] + 1
        (cue, _), timestep = self.reset(key)
        opened = right & (named == self.length)
        return (cue, named), timestep._replace(reward=opened, terminated=opened | ~right)


class TwoStep:
    """The game of Rashid et al. 2018. Agent 0 picks a safe 7, or a matrix in which only both choosing 1 pays 8."""

    spec = shoal.EnvSpec(2, shoal.Discrete(2), 2)

    def show(self, state):
        seen = jax.nn.one_hot(state, 3)
        return state, shoal.TimeStep(jnp.stack([seen, seen]), global_state=seen)

    def reset(self, key):
        return self.show(jnp.int32(0))

    def step(self, state, action, key):
        reward = jnp.array([0.0, 7.0, jnp.array([0.0, 1.0, 8.0])[action.sum()]])[state]
        following, timestep = self.show(1 + action[0])
        return following, timestep._replace(reward=reward, terminated=state > 0)


class Relay:
    """Agent 1 sees one of four cues at the first step. Agent 0, which sees only the clock, must name it later."""

    def __init__(self, delay=0):
        self.spec, self.delay = shoal.EnvSpec(2, shoal.Discrete(4), delay + 1), delay

    def show(self, cue, time):
        cues = jnp.stack([jnp.zeros(4), jax.nn.one_hot(cue, 4) * (time == 0)])
        return (cue, time), shoal.TimeStep({"cue": cues, "now": jnp.full((2, 1), time == self.delay, float)})

    def reset(self, key):
        return self.show(jax.random.randint(key, (), 0, 4), jnp.int32(0))

    def step(self, state, action, key):
        cue, time = state
        state, timestep = self.show(cue, time + 1)
        return state, timestep._replace(reward=(time == self.delay) & (action[0] == cue), terminated=time == self.delay)
