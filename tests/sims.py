"""Small Python environments with the habits of real ones."""

import os
import threading
from pathlib import Path
from typing import NamedTuple

import dm_env
import gymnasium
import numpy as np
import pettingzoo
from dm_env import specs
from gymnasium import spaces


class Awkward(gymnasium.Env):
    """Nested, float64, offset and masked. It reuses its buffer, cannot be pickled, never ends, and can go wrong."""

    observation_space = spaces.Dict(
        {
            "time": spaces.Box(0, np.inf, (2,), np.float64),
            "rest": spaces.Tuple((spaces.Discrete(3, start=-1), spaces.Box(0, 255, (4, 4, 3), np.uint8))),
        }
    )
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, fault=None, at=20, notes=None):
        self.fault, self.at, self.notes = fault, at, notes
        self.buffer, self.lock, self.steps = np.zeros(2), threading.Lock(), 0
        self.note("made")

    def note(self, event):
        if self.notes:
            with Path(self.notes).open("a") as file:
                file.write(f"{event} {os.getpid()}\n")

    def observe(self):
        observation = {"time": self.buffer, "rest": (1, np.full((4, 4, 3), 9, np.uint8))}
        return observation, {"action_mask": np.array([1, 0, 1], np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0, self.np_random.random()
        return self.observe()

    def step(self, action):
        assert action in (5, 7)
        self.buffer[0] += 1
        self.steps += 1
        observation, info = self.observe()
        fault = self.fault if self.steps == self.at else None
        if fault == "raise":
            raise RuntimeError("the pump burst")
        if fault == "die":
            os._exit(7)
        if fault == "shape":
            observation["time"] = np.zeros(3)
        return observation, np.nan if fault == "nan" else float(action == 7), False, False, info

    def close(self):
        self.note("closed")


class Leavers(pettingzoo.ParallelEnv):
    """Unequal agents. `small` leaves after two steps, and `large` is cut off after four."""

    metadata = {}
    possible_agents = ["small", "large"]
    sizes = {"small": 2, "large": 3}

    def observation_space(self, agent):
        size = self.sizes[agent]
        return spaces.Dict({"observation": spaces.Box(0, 9, (size,)), "action_mask": spaces.MultiBinary(size)})

    def action_space(self, agent):
        return spaces.Discrete(self.sizes[agent])

    def observe(self):
        return {
            agent: {
                "observation": np.full(self.sizes[agent], self.time + 1.0),
                "action_mask": np.arange(self.sizes[agent]) > 0,
            }
            for agent in self.agents
        }

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents and all(0 < actions[agent] < self.sizes[agent] for agent in actions)
        self.time += 1
        observations = self.observe()
        terminated = {agent: agent == "small" and self.time == 2 for agent in actions}
        truncated = dict.fromkeys(actions, self.time == 4)
        self.agents = [agent for agent in actions if not terminated[agent] and not truncated[agent]]
        return observations, dict.fromkeys(actions, 1.0), terminated, truncated, {agent: {} for agent in actions}


class Senses(NamedTuple):
    observation: list
    reward: float


class Fish(dm_env.Environment):
    """A memory task: the retina shows a side at the start, and the last action must name it. Its info is unruly."""

    def __init__(self, seed=0, delay=4, timeout=False):
        self.rng, self.delay, self.timeout = np.random.default_rng(seed), delay, timeout
        self.texture = self.rng.random((6, 5))

    def observation_spec(self):
        return Senses([specs.Array((3, 2, 2), float), specs.Array((1,), float)], specs.Array((), float))

    def action_spec(self):
        return specs.DiscreteArray(2)

    def observe(self):
        retina = np.zeros((3, 2, 2))
        retina[..., self.side] = self.time == 0
        return Senses([retina, self.time / self.delay], 0)

    def reset(self):
        self.side, self.time = self.rng.integers(2), 0
        return dm_env.restart(self.observe())

    def step(self, action):
        self.time += 1
        if self.time <= self.delay:
            return dm_env.transition(0, self.observe())
        end = dm_env.truncation if self.timeout else dm_env.termination
        return end(1 if action == self.side else -1, self.observe())

    def get_info(self):
        info = {
            "side": [self.side],
            "prey": [np.arange(self.time % 3) + 0.5],
            "predator": [0 if self.time < 2 else 1.5],
        }
        return info | ({"event": "strike <b>", "a/b": self.time} if self.time == 3 else {})


def text_observations():
    env = Awkward()
    env.observation_space = spaces.Text(5)
    return env


def unbounded_actions():
    env = Awkward()
    env.action_space = spaces.Box(-np.inf, np.inf, (1,))
    return env
