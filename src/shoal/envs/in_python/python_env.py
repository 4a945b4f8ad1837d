"""Completes and checks a Python environment, so that the rest of shoal meets only one kind. It does not import JAX."""

import contextlib
import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from shoal.contracts import spaces
from shoal.contracts.info import (
    AlsoCurrentInfo,
    Both,
    Descriptors,
    InfoRequest,
    KeptInfo,
    ScoredInfo,
    descriptor,
    entry,
    flat,
    numbers,
)
from shoal.contracts.layout import Layout, OutsideSpace, encode, encoded_spec, floats_in, notice
from shoal.contracts.types import EnvSpec, TimeStep
from shoal.envs.masks import MaskWatch
from shoal.envs.reading import Reading
from shoal.support.errors import describe

Request = InfoRequest | AlsoCurrentInfo


class Adapter(Protocol):
    """A Python suite's environment, whose time steps are in the suite's own layout but for `reward` and the flags.

    It may also have `teams` and `turns`, for the spec, and `scores`: keys of its info that evaluations always log.
    """

    env: Any
    layout: Layout
    time_limit: int | None
    global_state: Any
    """The space of the global state, or `None`."""
    seedable: bool

    def reset(self, seed: int | None) -> TimeStep: ...

    def step(self, action: Any) -> TimeStep: ...

    def info(self, timestep: TimeStep) -> Any: ...


@dataclass
class Detail:
    """A step's full info and timing, which only a recording needs. It travels in place of `info`."""

    info: Any
    seconds: float
    constants: dict[str, Any] = field(default_factory=dict)


class PythonEnv:
    """A Python environment with a time limit and a team reward, whose time steps are NumPy arrays."""

    drawn_as = ".gif"
    waits_by_acting = False
    self_play = False

    def __init__(self, adapter: Adapter, time_limit: int | None, team_reward: bool, reading: Reading) -> None:
        self.inner, self.team_reward, self.reading, self._time = adapter, team_reward, reading, 0
        layout, self._closed = adapter.layout, False
        limit = time_limit or adapter.time_limit or EnvSpec.time_limit
        self.limit_is_default = not (time_limit or adapter.time_limit)
        self._asked_limit = limit if limit != (adapter.time_limit or EnvSpec.time_limit) else 0
        self.masks = MaskWatch(reading, layout.action)
        self._raw = TimeStep(None)
        self._last_info: dict[str, Any] = {}
        self.spec = EnvSpec(
            len(layout.agents),
            layout.action,
            limit,
            observation=layout.observation,
            global_state=adapter.global_state and spaces.map_leaves(encoded_spec, adapter.global_state),
            layout=layout,
            teams=getattr(adapter, "teams", None),
            turns=getattr(adapter, "turns", False),
        )
        self._everyone, self._full_mask = np.ones(self.spec.num_agents, bool), self.spec.full_mask

    @property
    def is_vector(self) -> bool:
        """Whether it is one row of a vector environment."""
        return hasattr(self.inner, "resets_rows")

    @property
    def resets_rows(self) -> bool:
        """Whether it is a row of a vector environment that can reset one row while the others go on."""
        return getattr(self.inner, "resets_rows", False)

    @property
    def gives_mask(self) -> bool:
        """Whether the environment has given an action mask so far."""
        return self.masks.has_given

    def reset(self, seed: int | None = None, info: bool = True) -> TimeStep:
        self._time = 0
        return self._completed(self.inner.reset(seed), info)

    def step(self, action: np.ndarray, info: bool = True) -> TimeStep:
        self._time += 1
        return self._completed(self.inner.step(self.inner.layout.unpack_action(np.array(action))), info)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                self.inner.env.close()
            except (Exception, SystemExit) as error:
                notice(f"Warning: the environment's `close` failed with {describe(error)}")

    def call(self, method: str, argument: Any, request: Request) -> TimeStep:
        """Calls `reset` or `step` for a collector. For a `FullInfo`, `info` is a `Detail`."""
        started = time.perf_counter()
        timestep = getattr(self, method)(argument)
        return timestep._replace(info=self._answer(request, timestep, method, started))

    def _answer(self, request: Request, timestep: TimeStep, method: str, started: float) -> Any:
        if request is None:
            return None
        if isinstance(request, AlsoCurrentInfo):
            answer = self._answer(request.request, timestep, method, started)
            return answer, copy.deepcopy(dict(self.inner.info(timestep) or {}))
        if isinstance(request, Both):
            return tuple(self._answer(each, timestep, method, started) for each in (request.first, request.second))
        if isinstance(request, ScoredInfo):
            current = flat(self.inner.info(timestep))
            self._last_info = current if method == "reset" else self._last_info | current
            return {
                name: self._info_value(self._last_info if reduction == "last" else current, key)
                for name, (key, reduction) in request.scores.items()
            }
        if isinstance(request, KeptInfo):
            current = flat(self.inner.info(timestep))
            return {key: self._kept(current, key, shape) for key, shape in request.shapes.items()}
        if isinstance(request, Descriptors):
            return self._descriptors(request.keys, timestep)
        seconds = time.perf_counter() - started
        detail = Detail(dict(self.inner.info(timestep) or {}), seconds)
        if hasattr(request.observer, "step"):
            detail.info |= request.observer.step(self.inner.env)
        if hasattr(request.observer, "episode") and method == "reset":
            detail.constants = request.observer.episode(self.inner.env)
        return copy.deepcopy(detail)  # The environment may go on to change these in place.

    def _descriptors(self, keys: tuple[str, ...], timestep: TimeStep) -> dict[str, Any]:
        if not timestep.done:
            return dict.fromkeys(keys, np.full(self.spec.num_agents, np.nan, np.float32))
        arrays = {}
        for name, value in flat(self.inner.info(timestep)).items():
            with contextlib.suppress(TypeError, ValueError):
                arrays[name] = np.asarray(value, np.float32)
        return {key: descriptor(arrays, key, self.spec.num_agents) for key in keys}

    def unrounded(self) -> Iterator[tuple[str, Any]]:
        """By name, the arrays of the latest observation and global state, before they were made float32."""
        yield from self.inner.layout.numbers_in(self._raw.observation)
        if self._raw.global_state is not None:
            yield from floats_in(self.inner.global_state, self._raw.global_state, "global state")

    def info_keys(self) -> list[str]:
        """The info keys that `ScoredInfo` has met in this episode."""
        return list(self._last_info)

    def has_given(self, key: str) -> bool:
        return bool(self._given(self._last_info, key))

    def _given(self, info: dict[str, Any], key: str) -> list[Any]:
        keys = [key] if entry(info, key) is not None else [f"{agent}.{key}" for agent in self.inner.layout.agents]
        return [value for each in keys if (value := entry(info, each)) is not None]

    def _kept(self, info: dict[str, Any], key: str, shape: tuple[int, ...]) -> np.ndarray:
        values = numbers(info, key, self.inner.layout.agents)
        if values is not None and values.shape != shape:
            raise OutsideSpace(f"the info's '{key}' had shape {shape} at first, and now has {values.shape}")
        return np.zeros(shape, np.float32) if values is None else values

    def _info_value(self, info: dict[str, Any], key: str) -> float:
        """The key's value, or where each agent has its own info, the mean over those that give it."""
        values = self._given(info, key)
        try:
            return float(np.mean([np.asarray(value, float).mean() for value in values])) if values else np.nan
        except (TypeError, ValueError):
            raise OutsideSpace(f"eval.info needs numbers, but '{key}' is {values[0]!r}") from None

    def _completed(self, raw: TimeStep, info: bool) -> TimeStep:
        layout, agents = self.inner.layout, self.spec.num_agents
        if raw.observation is None:
            raise ValueError("its observation is None")
        reward = np.asarray(raw.reward, np.float32)
        if reward.size != agents and self._time:
            raise ValueError(f"its reward has shape {reward.shape}, but should be one number for each agent")
        terminated, pooled = bool(raw.terminated), self.team_reward and agents > 1
        if raw.truncated and not terminated and self._time < self._asked_limit:
            notice(f"The environment truncates episodes itself before env.time_limit={self._asked_limit}.")
        truncated = not terminated and (raw.truncated or self._time >= self.spec.time_limit)
        self._raw = raw
        timestep = TimeStep(
            layout.pack_observation(raw.observation, terminal=terminated),
            reward.flatten() if reward.size == agents and not pooled else np.full(agents, reward.sum(), np.float32),
            np.True_ if terminated else np.False_,
            np.True_ if truncated else np.False_,
            self._everyone if raw.alive is None else raw.alive,
            self._full_mask if raw.action_mask is None else layout.pack_mask(raw.action_mask),
            None if raw.global_state is None else self._packed_state(raw.global_state),
            raw.info if info else None,
            raw.acting,
        )
        if raw.action_mask is not None or self.masks.has_given:
            masks = list(raw.action_mask.values()) if layout.kind == "named" else [raw.action_mask]
            self.masks.see(masks, first=not self._time, last=terminated or truncated)
        return timestep

    def _packed_state(self, state: Any) -> Any:
        try:
            return spaces.map_leaves(lambda space, part: encode(space, part, np, False), self.inner.global_state, state)
        except ValueError as error:
            raise ValueError(f"its state does not keep the form {self.inner.global_state}") from error


adapt = PythonEnv
