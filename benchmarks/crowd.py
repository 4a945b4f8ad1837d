"""A team of any size in an environment that costs almost nothing."""

import jax
import jax.numpy as jnp

import shoal


class Crowd:
    """Each agent is paid for naming its cue."""

    def __init__(self, agents):
        self.spec = shoal.EnvSpec(agents, shoal.Discrete(5), time_limit=16)

    def reset(self, key):
        cue = jax.random.randint(key, (self.spec.num_agents,), 0, 5)
        return cue, shoal.TimeStep(jax.nn.one_hot(cue, 16))

    def step(self, cue, action, key):
        following, timestep = self.reset(key)
        return following, timestep._replace(reward=jnp.float32(action == cue))
