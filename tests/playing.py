"""Plays one episode of a JAX environment."""

import jax
import numpy as np

import shoal
from shoal.training.programs.compiling import Program


def play(env, choose=None):
    """Its time steps, from the reset on. `choose(time)` gives the action of step 1, 2, ..., which is otherwise 0."""
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(0), env.spec.time_limit + 1))
    dtype = np.float32 if isinstance(env.spec.action, shoal.Box) else np.int32
    nothing, step = np.zeros((env.spec.num_agents, *env.spec.action.action_shape)), Program(env.step)
    state, timestep = Program(env.reset)(keys[0])
    episode = [jax.device_get(timestep)]
    while not episode[-1].done:
        time = len(episode)
        state, timestep = step(state, (choose(time) if choose else nothing).astype(dtype), keys[time])
        episode.append(jax.device_get(timestep))
    return episode


def ending(episode):
    return len(episode) - 1, "terminated" if episode[-1].terminated else "truncated"
