"""A JAX environment: two agents must each reach the end of a corridor that they were shown at the start.

shoal train rec_ippo examples/corridor.py:Corridor steps=1e5
"""

import jax
import jax.numpy as jnp

import shoal


class Corridor:
    def __init__(self, length=3):
        self.length = length
        self.spec = shoal.EnvSpec(num_agents=2, action=shoal.Discrete(2), time_limit=4 * length)

    def reset(self, key):
        state = {"goal": jax.random.rademacher(key, (2,)), "position": jnp.zeros(2, int)}
        return state, shoal.TimeStep(self.observe(state, cue=state["goal"]), info=state)

    def step(self, state, action, key):
        was_walking = jnp.abs(state["position"]) < self.length
        state = state | {"position": state["position"] + was_walking * (2 * action - 1)}
        walking = jnp.abs(state["position"]) < self.length
        reward = was_walking & (state["position"] == self.length * state["goal"])
        observation = self.observe(state, cue=jnp.zeros(2))
        return state, shoal.TimeStep(observation, reward, terminated=~walking.any(), alive=walking, info=state)

    def observe(self, state, cue):
        return jnp.stack([state["position"] / self.length, cue], axis=-1)
