"""A user's own task in each JAX suite. Each shows its count of steps, and terminates at `falls`."""

from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp


def brax_counter(falls=99):
    from brax.envs import Env, State

    class Counter(Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return State(jnp.zeros(1), jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            count = state.obs + 1
            return state.replace(pipeline_state=count, obs=count, reward=jnp.ones(()), done=1.0 * (count[0] >= falls))

    return Counter()


def playground_counter(falls=99, **config):
    from ml_collections import config_dict
    from mujoco_playground import MjxEnv, State

    class Counter(MjxEnv):
        action_size, xml_path, mj_model, mjx_model = 1, "", None, None

        def reset(self, rng):
            return State(jnp.zeros(1), jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {}, {})

        def step(self, state, action):
            count = state.obs + 1
            return state.replace(data=count, obs=count, reward=jnp.ones(()), done=1.0 * (count[0] >= falls))

    return Counter(config_dict.create(ctrl_dt=1.0, sim_dt=1.0, **config))


class Count(NamedTuple):
    time: jax.Array
    key: jax.Array


def jumanji_counter(falls=99):
    from jumanji import Environment, specs, types

    class Counter(Environment):
        time_limit = 3
        observation_spec = cached_property(lambda self: specs.BoundedArray((1,), jnp.uint8, 0, 9))
        action_spec = cached_property(lambda self: specs.DiscreteArray(2))

        def reset(self, key):
            return Count(jnp.int32(0), key), types.restart(jnp.zeros(1, jnp.uint8))

        def step(self, state, action):
            time = state.time + 1
            over, seen = (time >= self.time_limit) | (time >= falls), time[None].astype(jnp.uint8)
            return state._replace(time=time), jax.lax.cond(over, types.termination, types.transition, 1.0, seen)

    return Counter()


def gymnax_counter(falls=99):
    from gymnax.environments import environment, spaces

    class Counter(environment.Environment):
        default_params = environment.EnvParams(3)

        def reset_env(self, key, params):
            return jnp.zeros(1, jnp.uint8), environment.EnvState(jnp.int32(0))

        def step_env(self, key, state, action, params):
            time = state.time + 1
            info = {"square": time**2, "discount": 1.0, "action_mask": jnp.arange(2) == time % 2}
            return time[None].astype(jnp.uint8), environment.EnvState(time), 1.0, time >= falls, info

        def action_space(self, params):
            return spaces.Discrete(2)

        def observation_space(self, params):
            return spaces.Box(0, 9, (1,), jnp.uint8)

    return Counter()


def jaxmarl_counter(falls=99):
    from jaxmarl.environments import MultiAgentEnv, State, spaces

    class Counter(MultiAgentEnv):
        def __init__(self):
            super().__init__(2)
            self.max_steps = 3
            self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))
            self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 9, (1,), jnp.uint8))

        def reset(self, key):
            return dict.fromkeys(self.agents, jnp.zeros(1, jnp.uint8)), State(jnp.bool(False), jnp.int32(0))

        def step_env(self, key, state, actions):
            time = state.step + 1
            done = (time >= self.max_steps) | (time >= falls)
            seen, rewards = (dict.fromkeys(self.agents, x) for x in (time[None].astype(jnp.uint8), jnp.ones(())))
            return seen, State(done, time), rewards, dict.fromkeys([*self.agents, "__all__"], done), {"square": time**2}

        def get_avail_actions(self, state):
            return dict.fromkeys(self.agents, jnp.arange(2) == state.step % 2)

    return Counter()
