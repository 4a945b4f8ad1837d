"""The collector for Python environments: one compiled, batched action at each step of a loop on the host."""

from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Array

from shoal.contracts.info import AlsoCurrentInfo, Descriptors, FullInfo, InfoRequest
from shoal.contracts.types import Behaviour, Carry, EnvSpec, Policy, TimeStep, Transition, Tree, WholeEpisodes
from shoal.ops import trees
from shoal.training import collector, keys
from shoal.training.collector import PlayedEpisodes, Totals
from shoal.training.compiling import Program
from shoal.training.interventions import Intervention


class Pool(Protocol):
    def run(
        self, calls: Sequence[tuple[str, int, str, Any]], request: InfoRequest | AlsoCurrentInfo = None
    ) -> list[TimeStep]:
        """Carries out each `(group, slot, method, argument)`."""

    def close(self) -> None: ...


def _stack(rows: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.array(leaves), *rows)


def _seeds(key: np.ndarray) -> list[int]:
    return (key[:, 1] & 0x7FFFFFFF).tolist()


class _Batch:
    """A fixed number of environments. One that is not stepped repeats its last time step."""

    def __init__(self, pool: Pool, group: str, policy: Policy, count: int, members: int | None = None) -> None:
        self._pool, self._group = pool, group
        self._fresh = jax.tree.map(np.asarray, trees.repeat(policy.initial_carry(), count))
        self._act = Program(partial(self._act_afresh, policy, members))
        self._carry = self._fresh
        self._rows: list[Any] = [None] * count
        self._batch: TimeStep | None = None
        self._first = np.ones(count, bool)
        self._reader: Intervention | None = None
        self._infos: list[Any] = [{}] * count

    def show_info_to(self, intervention: Intervention | None) -> None:
        self._reader = intervention if intervention and intervention.reads else None

    def _act_afresh(
        self,
        policy: Policy,
        members: int | None,
        behaviour: Behaviour,
        carry: Carry,
        first: Array,
        timestep: TimeStep,
        key: Array,
        times: Array,
    ) -> Any:
        carry = trees.select(first, self._fresh, carry)
        return carry, *collector.act(policy, behaviour, carry, timestep, key, times, members)

    def reset(self, slots: np.ndarray, seeds: Sequence[int | None], request: InfoRequest = None) -> None:
        self._run("reset", slots, seeds, request)
        self._first[slots] = True

    def step(
        self, behaviour: Behaviour, key: np.ndarray, time: int, slots: np.ndarray, request: InfoRequest = None
    ) -> Transition:
        assert self._batch is not None
        before, first, started = self._batch, self._first, perf_counter()
        times = np.full(len(first), time, np.int32)
        seen = before._replace(info=self._reader and self._reader.python_info(self._infos))
        carry, self._carry, action, extras = self._act(behaviour, self._carry, first, seen, key, times)
        action = np.asarray(action)
        if isinstance(request, FullInfo):
            extras["seconds"] = np.full(len(first), (perf_counter() - started) / len(slots))
        self._first = np.zeros_like(first)
        return Transition(before, first, carry, action, extras, self._run("step", slots, action, request))

    def replace_non_finite(
        self, step: Transition, behaviour: Behaviour, key: np.ndarray, time: int, length: int
    ) -> Transition:
        """`step`, just taken at `time` of `length`, with a new episode's first in place of any that met NaN or inf."""
        dropped = np.zeros(len(step.first), np.int32)
        for attempt in range(1, collector.MOST_DROPS + 1):
            pending, carry = collector.gave_non_finite(step, np), self._carry
            if not pending.any():
                break
            self.reset(np.flatnonzero(pending), [None] * len(pending))
            again = self.step(behaviour, key, time + attempt * length, np.flatnonzero(pending))
            step, self._carry = jax.tree.map(np.asarray, trees.select(pending, (again, self._carry), (step, carry)))
            dropped += pending
        return step._replace(extras=step.extras | {collector.DROPPED: dropped})

    def _run(self, method: str, slots: np.ndarray, arguments: Any, request: InfoRequest) -> TimeStep:
        calls = [(self._group, slot, method, arguments[slot]) for slot in slots.tolist()]
        results = self._pool.run(calls, AlsoCurrentInfo(request) if self._reader else request)
        if self._reader:
            current = {slot: timestep.info[1] for slot, timestep in zip(slots, results, strict=True)}
            self._infos = [current.get(slot, {}) for slot in range(len(self._rows))]
            results = [timestep._replace(info=timestep.info[0]) for timestep in results]
        for slot, timestep in zip(slots, results, strict=True):
            self._rows[slot] = timestep
        usable = [row if row and (row.info is None) == (results[0].info is None) else results[0] for row in self._rows]
        self._batch = _stack(usable)
        return self._batch


class HostCollector:
    """The environments' state cannot be checkpointed, so after a resume their episodes start again."""

    compiled = False
    width = 16

    def __init__(self, pool: Pool, spec: EnvSpec, policy: Policy, drops: bool = False) -> None:
        """If it `drops`, `steps` abandons an episode that meets a non-finite number."""
        self.spec, self._pool, self._policy, self._drops = spec, pool, policy, drops
        self._evaluating = _Batch(pool, "Evaluation environment", policy, self.width)
        self._training: _Batch | None = None
        self._ended: np.ndarray | None = None
        self._add = Program(Totals.add)
        self._count = 0

    def init(self, key: Array, count: int) -> None:
        """Nothing can be checkpointed."""

    def restart(self, count: int) -> None:
        self._count, self._ended = count, None

    def steps(self, state: None, behaviour: Behaviour, key: Array, length: int) -> tuple[None, Transition]:
        self._training = batch = self._training or _Batch(self._pool, "Environment", self._policy, self._count)
        slots, transitions = np.arange(self._count), []
        each = np.asarray(_each_key(key, slots))
        if self._ended is None:
            batch.reset(slots, _seeds(each))  # Later resets take no seed: each environment's own generator runs on.
        for time in range(length):
            if self._ended is not None and self._ended.any():
                batch.reset(slots[self._ended], [None] * self._count)
            step = batch.step(behaviour, each, time, slots)
            transitions.append(batch.replace_non_finite(step, behaviour, each, time, length) if self._drops else step)
            self._ended = transitions[-1].after.done
        return None, _stack(transitions)

    def episodes(self, behaviour: Behaviour, key: Array, rollout: WholeEpisodes) -> PlayedEpisodes:
        count = rollout.members * rollout.each
        self._training = batch = self._training or _Batch(
            self._pool, "Environment", self._policy, count, rollout.members
        )
        each = np.asarray(_each_key(key, collector.starts(behaviour, rollout)))
        totals, kept = Totals.start(self.spec, count, rollout), []
        request = Descriptors(rollout.descriptors) if rollout.descriptors else None
        for transition in self._play(batch, behaviour, each, np.ones(count, bool), request):
            totals = self._add(totals, transition.without_info(), transition.after.info or {})
            kept += [transition.without_info()] if rollout.transitions else []

        def padded(rows: np.ndarray) -> np.ndarray:
            return np.pad(rows, [(0, self.spec.time_limit - len(rows))] + [(0, 0)] * (rows.ndim - 1))

        return totals.outcome(self.spec, jax.tree.map(padded, _stack(kept)) if kept else None)

    def play(
        self, behaviour: Behaviour, seeds: np.ndarray, wanted: np.ndarray, request: InfoRequest
    ) -> Iterator[Transition]:
        self._evaluating.show_info_to(behaviour.control.intervene)
        for transition in self._play(self._evaluating, behaviour, keys.from_seeds(seeds), wanted, request):
            yield jax.tree.map(lambda leaf: np.asarray(leaf)[None], transition)

    def _play(
        self, batch: _Batch, behaviour: Behaviour, key: np.ndarray, running: np.ndarray, request: InfoRequest
    ) -> Iterator[Transition]:
        batch.reset(np.flatnonzero(running), _seeds(key), request)
        for time in range(self.spec.time_limit):
            transition = batch.step(behaviour, key, time, np.flatnonzero(running), request)
            yield transition
            running = running & ~transition.after.done & collector.is_finite(transition, np)
            if not running.any():
                return

    def close(self) -> None:
        self._pool.close()


_each_key = jax.jit(keys.each)
