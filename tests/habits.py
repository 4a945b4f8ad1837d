"""Small Python environments that are made to order: any spaces, any observation, and the suites' kinds of limit."""

import dm_env
import gymnasium
import numpy as np
import pettingzoo
from dm_env import specs
from gymnasium import spaces

CLOCK = spaces.Box(0, np.inf, (1,))
THREE = spaces.Discrete(3)


class Shows(gymnasium.Env):
    """Shows `seen`, or else the time. It keeps the last action, and is truncated after `length` steps."""

    def __init__(self, space=CLOCK, seen=None, actions=THREE, info=None, length=None):
        self.observation_space, self.action_space = space, actions
        self.seen, self.told, self.length = seen, info or {}, length

    def observe(self):
        return np.float32([self.time]) if self.seen is None else self.seen

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), self.told

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time, self.action = self.time + 1, action
        return self.observe(), 0.0, False, self.time == self.length, self.told


class Team(pettingzoo.ParallelEnv):
    """Each keyword is an agent, and its value a `Shows`. They are truncated after `max_cycles` steps."""

    metadata = {}

    def __init__(self, max_cycles=4, **members):
        self.members, self.possible_agents, self.max_cycles = members, list(members), max_cycles

    def observation_space(self, agent):
        return self.members[agent].observation_space

    def action_space(self, agent):
        return self.members[agent].action_space

    def by_agent(self, results):
        return [dict(zip(self.members, column, strict=True)) for column in zip(*results, strict=True)]

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.members), 0
        return self.by_agent([member.reset() for member in self.members.values()])

    def step(self, actions):
        seen, rewards, terminated, _, infos = self.by_agent([self.members[a].step(actions[a]) for a in self.members])
        self.time += 1
        self.agents = self.agents if self.time < self.max_cycles else []
        return seen, rewards, terminated, dict.fromkeys(seen, not self.agents), infos


class Control(dm_env.Environment):
    """Keeps its limit as dm_control's suite does, as a float."""

    def __init__(self, spec=None, seen=0.0, actions=None, limit=float("inf"), seed=0):
        self.spec, self.seen, self._step_limit = spec or specs.Array((), float), seen, limit
        self.actions = actions or specs.DiscreteArray(3)

    def observation_spec(self):
        return self.spec

    def action_spec(self):
        return self.actions

    def reset(self):
        self.time = 0
        return dm_env.restart(self.seen)

    def step(self, action):
        self.time, self.action = self.time + 1, action
        return (dm_env.truncation if self.time >= self._step_limit else dm_env.transition)(0.0, self.seen)


class Switches(Shows):
    """Pays 1 for each part of a nested action that is right, and forbids the option that would pay 9."""

    def __init__(self):
        parts = {"turn": spaces.Discrete(3, start=-1), "hands": spaces.Tuple([spaces.MultiBinary((1, 2))])}
        super().__init__(spaces.Box(0, 1, (1,), np.uint8), np.uint8([1]), spaces.Dict(**parts))

    def action_masks(self):
        return {"turn": [0, 1, 1]}

    def step(self, action):
        seen, _, _, _, info = super().step(action)
        reward = {-1: 9, 0: 0, 1: 1}[action["turn"]] + (action["hands"][0] == [[1, 0]]).sum()
        return seen, float(reward), True, False, info


def play(env, most=2000):
    """The time steps of one episode of first choices."""
    env.reset(0)
    steps, action = [], np.zeros((env.spec.num_agents, *env.spec.action.action_shape), int)
    while len(steps) < most and not (steps and steps[-1].done):
        steps.append(env.step(action))
    return steps
