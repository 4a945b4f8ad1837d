"""Gymnasium's vector environments, EnvPool's among them, as rows that each behave like one ordinary environment.

So every check and limit of a single environment applies. A row never shows an automatic reset as a step. Evaluation
and evolution need a seed for each episode, so they use batches of one. Training steps one batch of `num_envs`, if
single rows of it can be reset.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, utils

from shoal.contracts import spaces
from shoal.envs import gym_spaces
from shoal.envs.in_python import python_wrappers
from shoal.envs.in_python.gymnasium import Gymnasium
from shoal.envs.in_python.pool import Call, InProcess, Pending
from shoal.envs.in_python.python_env import PythonEnv, Request
from shoal.envs.reading import Reading
from shoal.envs.registry import Rebuild
from shoal.support.errors import TrainingError, UsageError, located
from shoal.support.libraries import is_instance

_FINAL = ("final_obs", "final_observation")
"""Where a step that also resets keeps the last observation. The second is from before Gymnasium 1.0."""


def _row_of(values: Any, index: int) -> Any:
    if isinstance(values, Mapping):
        return {key: _row_of(part, index) for key, part in values.items()}
    return tuple(_row_of(part, index) for part in values) if isinstance(values, tuple) else values[index]


def _arrays(observation: Any) -> list[Any]:
    return [leaf for _, leaf in spaces.leaves(spaces.plain(observation))]


def _info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One row's info, out of the whole's, where `_KEY` says which rows have `KEY`."""
    row = {}
    for key, values in info.items():
        is_flag = str(key).startswith("_") and str(key)[1:] in info
        if is_flag or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        by_row = isinstance(values, list) or np.ndim(values) > 0
        row[key] = _info_of(values, index) if isinstance(values, Mapping) else values[index] if by_row else values
    return row


class _Vector:
    """A vector environment that holds each row's latest results until that row takes them."""

    def __init__(self, native: VectorEnv, rebuild: Rebuild, count: int) -> None:
        self.native, self.rebuild, self.count, inner = native, rebuild, count, native.unwrapped
        self._is_envpool = is_instance(inner, "EnvPoolMixin", "envpool")
        self._holds_envs = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        if native.num_envs != count:
            raise UsageError(f"The factory was given num_envs={count}, but made {native.num_envs} environments.")
        if self._is_envpool and (inner.config["batch_size"] not in (0, count) or inner.config["max_num_players"] > 1):
            raise UsageError("Of EnvPool's tasks, shoal takes those of one player, with no batch_size.")
        declared = getattr(inner, "autoreset_mode", None) or native.metadata.get("autoreset_mode")
        if declared is None:  # A reset in the same step would pass for the last observation.
            raise UsageError(
                "The vector environment does not say when it resets. Set its metadata['autoreset_mode'] to "
                "AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED, from gymnasium.vector."
            )
        self._mode = AutoresetMode(declared)
        self._has_masks = hasattr(inner, "action_masks")
        self._envs_have_masks = self._holds_envs and all(inner.call("has_wrapper_attr", "action_masks"))
        self.seedable = not self._is_envpool or rebuild.seeded
        self._observations: Any = None
        self._starts: dict[int, Any] = {}
        self._steps: dict[int, Any] = {}

    @property
    def resets_rows(self) -> bool:
        """Whether one row can be reset without spending a step, which the other rows could not wait for."""
        known = self._is_envpool or self._holds_envs
        return self._mode != AutoresetMode.NEXT_STEP or (known and self.native is self.native.unwrapped)

    @property
    def time_limit(self) -> int | None:
        inner = self.native.unwrapped
        if self._is_envpool:
            return limit if (limit := inner.config["max_episode_steps"]) < 2**31 - 1 else None
        holders = (inner, inner.get_attr("spec")[0] if self._holds_envs else None, inner.spec)
        return next(filter(None, (getattr(each, "max_episode_steps", None) for each in holders)), None)

    def refuse_running_statistics(self, reading: Reading) -> None:
        """Refuses running statistics in a wrapper of the whole, or of each environment that it holds."""
        inner, flag = self.native.unwrapped, "update_running_mean"
        python_wrappers.refuse_running_statistics(python_wrappers.layers(self.native, inner), reading)
        if self._holds_envs and all(inner.call("has_wrapper_attr", flag)) and any(inner.get_attr(flag)):
            python_wrappers.refuse_statistics("Each row's NormalizeObservation or NormalizeReward", reading)

    def _with_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        inner = self.native.unwrapped
        if "action_mask" in info or not (self._has_masks or self._envs_have_masks):
            return info
        return {**info, "action_mask": list(inner.action_masks() if self._has_masks else inner.call("action_masks"))}

    def start(self, row: int, seed: int | None) -> tuple[Any, dict[str, Any]]:
        """A row's first observation and info. With a seed, row 0 resets every row, and so it must come first."""
        if (seed is not None and row == 0) or self._observations is None:
            self._reset_all(seed)
        elif row not in self._starts:
            self._reset_all(None) if self.count == 1 else self._reset_one(row)
        return self._starts.pop(row)

    def _reset_all(self, seed: int | None) -> None:
        if self._is_envpool and seed is not None and self.seedable:  # It takes a seed only as it is made.
            self.native.close()
            self.native = self.rebuild(num_envs=self.count, seed=seed % 2**30)
        self._observations, info = self.native.reset(seed=None if self._is_envpool else seed)
        info = self._with_masks(info)
        self._starts = {row: (_row_of(self._observations, row), _info_of(info, row)) for row in range(self.count)}

    def _reset_one(self, row: int) -> None:
        mask = np.arange(self.count) == row
        observations, info = self.native.reset(options={"reset_mask": mask.copy()})
        index = 0 if self._is_envpool else row  # It gives only the rows that it has reset.
        if not self._is_envpool:
            if not data_equivalence(_row_of(self._observations, ~mask), _row_of(observations, ~mask), exact=True):
                raise UsageError(
                    "The vector environment changed other rows when asked to reset one. It must heed "
                    "options['reset_mask'], or else end every episode itself within env.time_limit."
                )
            self._observations = observations
        self._starts[row] = _row_of(observations, index), _info_of(self._with_masks(info), index)

    def step_all(self, actions: Sequence[Any]) -> None:
        space = self.native.single_action_space
        joined = utils.concatenate(space, actions, utils.create_empty_array(space, self.count))
        self._observations, rewards, terminated, truncated, info = self.native.step(joined)
        if any(np.shape(each)[:1] != (self.count,) for each in (rewards, terminated, truncated)):
            raise UsageError("The vector environment's reward and its two flags must each have the shape (num_envs,).")
        info = self._with_masks(info)
        for row in range(self.count):
            observation, own = _row_of(self._observations, row), _info_of(info, row)
            final = next((key for key in _FINAL if key in own), None)
            if (terminated[row] or truncated[row]) and (final or self._mode == AutoresetMode.SAME_STEP):
                if not final:
                    raise UsageError("The vector environment resets in the same step, but gives no info['final_obs'].")
                last, last_info = own.pop(final), own.pop("final_info", {})
                if any(map(np.shares_memory, *(_arrays(each) for each in (last, observation)))):
                    raise UsageError(f"The vector environment's reset has overwritten its info['{final}']. Copy that.")
                self._starts[row], observation, own = (observation, own), last, last_info
            self._steps[row] = observation, rewards[row], terminated[row], truncated[row], own

    def step(self, row: int, action: Any) -> Any:
        if self.count == 1:
            self.step_all([action])
        return self._steps.pop(row)


class _Row(gymnasium.Env):
    def __init__(self, vector: _Vector, index: int) -> None:
        self.vector, self._index = vector, index
        self.observation_space = vector.native.single_observation_space
        self.action_space = vector.native.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.vector.start(self._index, seed)

    def step(self, action: Any) -> Any:
        return self.vector.step(self._index, action)

    def render(self) -> Any:
        frames = self.vector.native.render()
        return None if frames is None else frames[self._index]

    def close(self) -> None:
        if self._index == 0:
            self.vector.native.close()


class VectorRow(Gymnasium):
    env: _Row

    def __init__(self, vector: _Vector, index: int, reading: Reading) -> None:
        super().__init__(_Row(vector, index), None, reading)
        self.time_limit, self.seedable, self.resets_rows = vector.time_limit, vector.seedable, vector.resets_rows


def adapt(native: VectorEnv, rebuild: Rebuild, reading: Reading, row: type[VectorRow] = VectorRow) -> VectorRow:
    vector = _Vector(native, rebuild, 1)
    vector.refuse_running_statistics(reading)
    return row(vector, 0, reading)


class Together(InProcess):
    """A pool whose environments are the rows of one vector environment. All must step at once."""

    def start(self, calls: Sequence[Call], request: Request = None) -> Pending:
        group, _, method, _ = calls[0]
        try:
            if not self._envs:
                self._envs = {(group, slot): env for slot, env in enumerate(_rows(self._build, len(calls)))}
            if method == "advance":
                row = self._envs[group, 0].inner
                actions = (row.layout.unpack_action(np.array(action)) for *_, action in calls)
                row.env.vector.step_all([gym_spaces.cast(action, row.env.action_space) for action in actions])
        except (Exception, SystemExit) as error:
            raise TrainingError(f"The vector environment failed with {located(error)}") from error
        return super().start(calls, request)


def _rows(build: Callable[[], PythonEnv], count: int) -> list[PythonEnv]:
    single = build()
    single.close()
    rebuild, reading = single.inner.env.vector.rebuild, single.reading
    vector = _Vector(rebuild(num_envs=count), rebuild, count)
    row: Any = type(single.inner)
    limit, team_reward = single.spec.time_limit, single.team_reward
    return [type(single)(row(vector, index, reading), limit, team_reward, reading) for index in range(count)]
