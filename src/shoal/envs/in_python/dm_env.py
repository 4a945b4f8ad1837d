"""The adapter for dm_env. It has no seeded reset, so an episode with its own seed gets a new environment."""

from collections.abc import Callable
from typing import Any

import dm_env
import dm_env.specs
import numpy as np

from shoal.contracts import spaces
from shoal.contracts.layout import Layout
from shoal.contracts.spaces import ArraySpec, Discrete
from shoal.contracts.types import TimeStep
from shoal.envs import dm_specs, gym_spaces, masks
from shoal.envs.in_python import python_limits, python_wrappers
from shoal.envs.reading import Reading
from shoal.support.errors import UsageError


class DmEnv:
    def __init__(
        self,
        native: dm_env.Environment,
        rebuild: Callable[..., dm_env.Environment] | None,
        reading: Reading,
        time_limit: int | None = None,
    ) -> None:
        self._rebuild, self.seedable = rebuild, rebuild is not None
        self._reading = reading
        self._asked, self._action_spec = time_limit, native.action_spec()
        observation, action = _observation(spaces.plain(native.observation_spec())), dm_specs.action(self._action_spec)
        if any(".action_mask" in path for path, _ in spaces.leaves(observation)):
            masks.refuse_misplaced(reading)
        self._views = views = reading.views(observation)
        self.global_state = views.of_critic(observation)
        self.layout = Layout("single", ("agent",), (views.policy,), (action,), views.inside)
        self._adopt(native)

    def _adopt(self, native: dm_env.Environment) -> None:
        self.env, stack = native, self.layers(native)
        self.time_limit = python_limits.settle(stack, python_limits.dm_control, self._asked)
        self._mask_giver = python_wrappers.mask_giver(stack, _action_spec, self._reading)

    def layers(self, native: dm_env.Environment) -> list[Any]:
        """The layers in which to look for a time limit and a mask."""
        return python_wrappers.layers(native)

    def refuse_hidden_reset(self, step: dm_env.TimeStep) -> None:
        if step.first():
            raise UsageError(
                f"{type(self.env).__name__} began an episode without a last step for the one before, which hides how "
                "that ended. Remove what resets it: shoal resets environments itself."
            )

    def reset(self, seed: int | None) -> TimeStep:
        if seed is not None and self._rebuild:
            fresh = self._rebuild(seed=seed)
            self.env.close()
            self._adopt(fresh)
        observation = self.env.reset().observation
        return TimeStep(observation, action_mask=self._mask(observation, True), global_state=self._state(observation))

    def step(self, action: Any) -> TimeStep:
        step = self.env.step(dm_specs.cast(action, self._action_spec))
        self.refuse_hidden_reset(step)
        terminated = step.last() and not np.any(step.discount)
        reward = 0.0 if step.reward is None else step.reward
        mask, state = self._mask(step.observation, not terminated), self._state(step.observation)
        return TimeStep(step.observation, reward, terminated, step.last(), action_mask=mask, global_state=state)

    def info(self, timestep: TimeStep) -> Any:
        return self.env.get_info() if hasattr(self.env, "get_info") else {}

    def _mask(self, observation: Any, playable: bool) -> Any:
        mask = self.layout.mask_in(observation)
        if mask is None and playable and self._mask_giver is not None:
            return python_wrappers.mask_from(self._mask_giver)
        if mask is None and playable:
            masks.refuse_other_names(self._reading, self.layout.action, observation)
        return mask

    def _state(self, observation: Any) -> Any:
        return self.global_state and self._views.of_critic(spaces.plain(observation))


def _action_spec(layer: Any) -> Any:
    return hasattr(layer, "action_spec") and dm_specs.action(layer.action_spec())


def _is_text(spec: Any) -> bool:
    if isinstance(spec, dict):
        return bool(spec) and all(map(_is_text, spec.values()))
    return isinstance(spec, dm_env.specs.StringArray)


def _observation(spec: Any) -> Any:
    if isinstance(spec, dict):
        parts = spec if _is_text(spec) else gym_spaces.without_text(spec, _is_text)
        return {key: _observation(part) for key, part in parts.items()}
    if isinstance(spec, tuple):
        return tuple(map(_observation, spec))
    if _is_text(spec):
        raise UsageError("No algorithm suits an observation of text. Wrap the environment to give it as numbers.")
    if isinstance(spec, dm_env.specs.DiscreteArray):
        return Discrete(spec.num_values)
    return ArraySpec.of(spec.shape, spec.dtype, getattr(spec, "maximum", 255))


adapt = DmEnv
