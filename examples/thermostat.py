"""A plain Python environment: hold a room at a target temperature.

shoal train ppo examples/thermostat.py:Thermostat steps=1e5
"""

import gymnasium
import numpy as np


class Thermostat(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-50, 100, (2,), np.float64)
    action_space = gymnasium.spaces.Box(0, 3, (1,))

    def __init__(self, leak=0.1):
        self.leak = leak

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.target, self.time = self.np_random.uniform(5, 25), self.np_random.uniform(15, 22), 0
        return np.array([self.room, self.target]), {}

    def step(self, action):
        self.room += action[0] - self.leak * (self.room - 5)
        self.time += 1
        return np.array([self.room, self.target]), -abs(self.room - self.target), False, self.time == 30, {}
