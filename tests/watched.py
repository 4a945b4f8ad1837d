"""Small environments and networks for recordings."""

import os

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import shoal


class Eyes:
    """Two agents, each with two eyes of three receptors. An episode lasts `length` steps, or a few more."""

    def __init__(self, length=4):
        self.spec, self.length = shoal.EnvSpec(2, shoal.Discrete(2), length + 3), length

    def reset(self, key):
        return (0, jax.random.randint(key, (), 0, 4)), shoal.TimeStep(jax.random.normal(key, (2, 2, 3)))

    def step(self, state, action, key):
        time, extra = state[0] + 1, state[1]
        return (time, extra), shoal.TimeStep(jax.random.normal(key, (2, 2, 3)), action, time >= self.length + extra)


class Retina(nn.Module):
    @nn.compact
    def __call__(self, eyes):
        retina = nn.Dense(5, name="retina")
        for eye in eyes:
            self.sow("intermediates", "light", eye.sum())
        self.sow("intermediates", "total", eyes.sum(0), reduce_fn=jnp.add, init_fn=lambda: 0.0)
        return jnp.concatenate([retina(eyes[0]), retina(eyes[1])])


class Static(gymnasium.Env):
    """Frames of noise, which cannot be compressed. It may wander off to `folder`, or break."""

    metadata = {"render_modes": ["rgb_array"]}
    observation_space = gymnasium.spaces.Box(0, 255, (40, 40), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, folder=None, broken=False, length=10, render_mode=None):
        self.folder, self.broken, self.length = folder, broken, length

    def render(self):
        return self.np_random.integers(256, size=(40, 40), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        if self.folder:
            os.chdir(self.folder)
        return self.render(), {}

    def step(self, action):
        assert not self.broken
        self.time += 1
        return self.render(), 1.0, self.time == self.length, False, {}
