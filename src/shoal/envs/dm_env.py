"""dm_env. It has no seeded reset, so an episode that needs its own seed gets a new environment, built with `seed=`."""

from collections.abc import Callable
from typing import Any

import dm_env
import dm_env.specs
import numpy as np

from shoal import spaces
from shoal.envs import dm_specs
from shoal.layout import Layout
from shoal.spaces import ArraySpec, Discrete
from shoal.types import TimeStep


class DmEnv:
    global_state = None
    time_limit = None

    def __init__(
        self, native: dm_env.Environment, rebuild: Callable[..., dm_env.Environment] | None, conventions: int
    ) -> None:
        self.env, self._rebuild, self.seedable = native, rebuild, rebuild is not None
        self._action_type = getattr(native.action_spec(), "dtype", None)
        observation = spaces.map_leaves(_observation, spaces.plain(native.observation_spec()))
        self.layout = Layout("single", ("agent",), (observation,), (dm_specs.action(native.action_spec()),))

    def reset(self, seed: int | None) -> TimeStep:
        if seed is not None and self._rebuild:
            fresh = self._rebuild(seed=seed)
            self.env.close()
            self.env = fresh
        observation = self.env.reset().observation
        return TimeStep(observation, action_mask=self.layout.mask_in(observation))

    def step(self, action: np.ndarray) -> TimeStep:
        step = self.env.step(np.asarray(action, self._action_type)[()])
        terminated = step.last() and not np.any(step.discount)
        reward = 0.0 if step.reward is None else step.reward
        return TimeStep(
            step.observation, reward, terminated, step.last(), action_mask=self.layout.mask_in(step.observation)
        )

    def info(self, timestep: TimeStep) -> Any:
        return self.env.get_info() if hasattr(self.env, "get_info") else {}


def _observation(spec: Any) -> ArraySpec | Discrete:
    return (
        Discrete(spec.num_values)
        if isinstance(spec, dm_env.specs.DiscreteArray)
        else ArraySpec.of(spec.shape, spec.dtype)
    )
