"""Environments with large observations. An episode is 1,000 frames of 70 kB."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import shoal

SHAPE, LENGTH = (153, 153, 3), 1000


class Frames:
    spec = shoal.EnvSpec(1, shoal.Discrete(2), LENGTH)

    def show(self, key):
        row = jax.random.bits(key, SHAPE[1:], jnp.uint8)
        return (), shoal.TimeStep(jnp.broadcast_to(row, (1, *SHAPE)), 1.0)

    def reset(self, key):
        return self.show(key)

    def step(self, state, action, key):
        return self.show(key)


class PythonFrames(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def show(self):
        return np.tile(self.np_random.integers(256, size=SHAPE[1:], dtype=np.uint8), (SHAPE[0], 1, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        return self.show(), 1.0, False, self.time == LENGTH, {}


class Wide:
    """A continuous task whose observation is 2,500 floats, so that 50,000 transitions in replay take 1 GB."""

    spec = shoal.EnvSpec(1, shoal.Box([-1.0], [1.0]), 50)

    def reset(self, key):
        return (), shoal.TimeStep(jax.random.uniform(key, (1, 2500)))

    def step(self, state, action, key):
        return (), shoal.TimeStep(jax.random.uniform(key, (1, 2500)), action[0, 0])
