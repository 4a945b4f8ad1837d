"""Environments that run without an exception, but that can spoil a result."""

import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
from gymnasium import spaces

import shoal


class Dice(gymnasium.Env):
    """Shows a die for six steps, and pays for naming it. `fault` picks what is wrong with it."""

    observation_space = action_space = spaces.Discrete(6)

    def __init__(self, fault=None, at=2):
        self.fault, self.at = fault, at

    def throw(self):
        if self.fault == "slow":
            time.sleep(0.05)
        self.die = np.random.randint(6) if self.fault in ("global", "seeded") else self.np_random.integers(6)
        info = {"action_mask": np.full(6, self.fault != "stuck" or self.time != self.at)}
        info |= {"lucky": self.wins > 0, "tally": {"wins": self.wins}, "name": "dice"}
        return self.die + 6 * (self.fault == "range"), info | ({"first": self.die} if not self.time else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.fault == "seeded" and seed is not None:
            np.random.seed(seed)
        self.time = self.wins = 0
        return self.throw()

    def step(self, action):
        reward = np.nan if self.fault == "nan" and self.die == 0 and self.time == 1 else float(action == self.die)
        self.time, self.wins = self.time + 1, self.wins + (action == self.die)
        observation, info = self.throw()
        over = self.time == 6 and self.fault not in ("slow", "endless", "cut")
        return -1 if over else observation, reward, over, self.time == 6 and self.fault == "cut", info


_ONLY = Dice()


def shared():
    return gymnasium.wrappers.TimeLimit(_ONLY, 9)


def normalised():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


class JaxDice:
    """The same game. With `nan`, an episode fails at its second step if it began with a 0, or at once with a 1."""

    spec = shoal.EnvSpec(1, shoal.Discrete(6), 200)

    def __init__(self, fault=None, at=2, length=6):
        self.fault, self.at, self.length = fault, at, length

    def throw(self, key, time, wins, first=None):
        die = jax.random.randint(key, (), 0, 6)
        first = die if first is None else first
        broken = (self.fault == "nan") & (((first == 0) & (time == 2)) | ((first == 1) & (time == 0)))
        seen = jnp.where(broken, jnp.nan, jax.nn.one_hot(die, 6))[None]
        mask = jnp.full((1, 6), (self.fault != "stuck") | (time != self.at))
        info = {"lucky": wins > 0, "tally": {"wins": wins}, "first": first}
        seen = seen.astype(jnp.uint8) if self.fault == "bytes" else seen
        return (die, time, wins, first), shoal.TimeStep(seen, action_mask=mask, info=info)

    def reset(self, key):
        return self.throw(key, 0, 0)

    def step(self, state, action, key):
        die, time, wins, first = state
        state, timestep = self.throw(key, time + 1, wins + (action[0] == die), first)
        return state, timestep._replace(reward=action == die, terminated=time + 1 == self.length)


class Pennies:
    """Agent 0 wins if the two coins match. The payoffs sum to `total`."""

    spec = shoal.EnvSpec(2, shoal.Discrete(2), 4)

    def __init__(self, total=0.0, friendly=False):
        self.total, self.friendly = total, friendly

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((2, 1)))

    def step(self, state, action, key):
        won = jnp.where(action[0] == action[1], 1.0, -1.0)
        return (), shoal.TimeStep(jnp.ones((2, 1)), action if self.friendly else jnp.array([won, self.total - won]))


class Duel(pettingzoo.ParallelEnv):
    """One round of the same, with info for each agent."""

    metadata, possible_agents = {}, ["even", "odd"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        won, self.agents = 1 if actions["even"] == actions["odd"] else -1, []
        over, going = (dict.fromkeys(actions, flag) for flag in (True, False))
        return dict.fromkeys(actions, 0), {"even": won, "odd": -won}, over, going, {"even": {"x": 1}, "odd": {"x": 4}}


class Trap(gymnasium.Env):
    """Every step costs 1, and shows the time. Action 1 breaks the simulator."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.time += 1
        return np.float32([np.nan if action else self.time]), -1.0, self.time == 3, False, {}


class JaxTrap:
    spec = shoal.EnvSpec(1, shoal.Discrete(2), 9)

    def reset(self, key):
        return 0, shoal.TimeStep(jnp.zeros((1, 1)))

    def step(self, time, action, key):
        return time + 1, shoal.TimeStep(jnp.where(action[:, None] == 1, jnp.nan, time + 1), -1.0, time == 2)
