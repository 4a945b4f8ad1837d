"""Small games whose answers are known, and scripts that play them."""

import jax
import jax.numpy as jnp

import shoal


class Duel:
    """Agents 0 and 2 meet agent 1, for three steps. An agent sees its index and a cue. Each team gains what its mean
    action exceeds the other's by, plus `bonus` for the pair."""

    def __init__(self, continuous=False, declared=True, bonus=0.0, width=2):
        action = shoal.Box([[0.0], [10.0], [0.0]], [[2.0], [12.0], [2.0]]) if continuous else shoal.Discrete(4)
        self.spec = shoal.EnvSpec(3, action, 3, teams={"pair": (0, 2), "lone": (1,)} if declared else None)
        self.continuous, self.bonus, self.width = continuous, bonus, width

    def show(self, key):
        observation = jax.random.uniform(key, (3, self.width)).at[:, 0].set(jnp.arange(3))
        return shoal.TimeStep(observation, action_mask=None if self.continuous else jnp.tile(jnp.arange(4) < 3, (3, 1)))

    def reset(self, key):
        return (), self.show(key)

    def step(self, state, action, key):
        level = action[:, 0] - jnp.array([0, 10, 0]) if self.continuous else action
        lead = (level[0] + level[2]) / 2 - level[1]
        return (), self.show(key)._replace(reward=jnp.stack([lead + self.bonus, -lead, lead + self.bonus]))


class Fragile(Duel):
    """Each agent's info holds its index. At random, a step gives NaN."""

    def show(self, key):
        return super().show(key)._replace(info={"index": jnp.arange(3.0)})

    def step(self, state, action, key):
        broken = jax.random.uniform(key) < 0.2
        return (), self.show(key)._replace(reward=jnp.where(broken, jnp.nan, jnp.ones(3)))


class Trap:
    """Two moves. `first` takes the bait or not, and learns what that cost only when `second` has moved.

    Whoever waits is shown the secret of the one who moves, and has no legal action.
    """

    def __init__(self, rounds=1):
        self.spec = shoal.EnvSpec(2, shoal.Discrete(2), 2 * rounds, teams={"first": (0,), "second": (1,)})

    def show(self, time, key):
        acting = jnp.arange(2) == time % 2
        secret = jnp.full((2, 1), jax.random.uniform(key))
        return shoal.TimeStep(secret, action_mask=jnp.stack([acting] * 2, 1), acting=acting)

    def reset(self, key):
        return (0, 0), self.show(0, key)

    def step(self, state, action, key):
        time, baited = state
        loss = jnp.where(time % 2, baited * action[1], 0)
        timestep = self.show(time + 1, key)._replace(reward=jnp.stack([-loss, loss]))
        return (time + 1, action[0]), timestep._replace(terminated=time + 1 == self.spec.time_limit)


class Convention:
    """Two partners are paid when they pick the same one of four options."""

    spec = shoal.EnvSpec(2, shoal.Discrete(4), 1)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((2, 1)))

    def step(self, state, action, key):
        return (), shoal.TimeStep(jnp.ones((2, 1)), action[0] == action[1], True)


class Hands:
    """Rock, paper and scissors."""

    spec = shoal.EnvSpec(2, shoal.Discrete(3), 1, teams={"left": (0,), "right": (1,)})

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((2, 1)))

    def step(self, state, action, key):
        lead = (action[0] - action[1] + 1) % 3 - 1
        return (), shoal.TimeStep(jnp.ones((2, 1)), jnp.stack([lead, -lead]), True)


def zero(observation, mask, key):
    return 0


def one(observation, mask, key):
    return 1


def two(observation, mask, key):
    return 2


def three(observation, mask, key):
    return 3


def vector(observation, mask, key):
    return jnp.zeros(2, int)


def fraction(observation, mask, key):
    return 0.5


def far(observation, mask, key):
    return jnp.array([99.0])


def branching(observation, mask, key):
    return 1 if observation[0] > 0 else 0
