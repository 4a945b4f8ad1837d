"""Gymnasium. shoal batches single environments itself, so no vector auto-reset can add a false transition."""

from typing import Any

import gymnasium
import numpy as np

from shoal.envs import gym_spaces
from shoal.errors import unknown
from shoal.layout import Layout
from shoal.types import TimeStep


def make_gymnasium(task: str, options: dict[str, Any]) -> gymnasium.Env:
    try:
        return gymnasium.make(task, disable_env_checker=True, **options)
    except gymnasium.error.UnregisteredEnv:
        raise unknown(
            "Gymnasium environment", task, gymnasium.registry, "A package's own is gymnasium/module:Name-v0."
        ) from None


class Gymnasium:
    global_state = None
    seedable = True

    def __init__(self, native: gymnasium.Env, time_limit: int | None, conventions: int) -> None:
        self.env, self.time_limit = native, None
        wrapper: Any = native
        while isinstance(wrapper, gymnasium.Wrapper):
            if isinstance(wrapper, gymnasium.wrappers.TimeLimit):
                self.time_limit = wrapper._max_episode_steps = time_limit or wrapper._max_episode_steps
            wrapper = wrapper.env
        observation, action = gym_spaces.observation(native.observation_space), gym_spaces.action(native.action_space)
        self.layout = Layout("single", ("agent",), (observation,), (action,))

    def reset(self, seed: int | None) -> TimeStep:
        observation, info = self.env.reset(seed=seed)
        return TimeStep(observation, action_mask=self._mask(observation, info), info=info)

    def step(self, action: np.ndarray) -> TimeStep:
        observation, reward, terminated, truncated, info = self.env.step(gym_spaces.cast(action, self.env.action_space))
        return TimeStep(
            observation, reward, terminated, truncated, action_mask=self._mask(observation, info), info=info
        )

    def info(self, timestep: TimeStep) -> Any:
        return timestep.info

    def _mask(self, observation: Any, info: Any) -> Any:
        mask = self.layout.mask_in(observation)
        return self.layout.mask_in(info) if mask is None else mask


adapt = Gymnasium
