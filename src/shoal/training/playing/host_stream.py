"""Python environments whose episodes follow one another, for a rollout of `Steps`."""

from time import perf_counter

import numpy as np

from shoal.contracts.types import Behaviour, Transition
from shoal.training.playing import collector
from shoal.training.playing.host_batch import EnvBatch, mixed

_TIMED_STEPS = 9
_MOST_QUEUED_NUMBERS = 2048
"""The most numbers in queued actions. More could fill a worker's pipe while it waits to send its own results."""


class Stream:
    """Python environments whose episodes follow one another. Workers step half of them while the other half acts.

    The policy always acts on the whole batch, so halves change no number. They pay only if stepping takes longer than
    acting, which the first steps show.
    """

    def __init__(self, batch: EnvBatch, count: int, concurrent: bool, drops: bool) -> None:
        self._batch, self._drops = batch, drops
        self._all, self._half = np.ones(count, bool), np.arange(count) < count // 2
        self._may_halve = concurrent and count > 1 and not drops
        self._waiting_over_acting: list[float] = []

    def start(self, seeds: list[int]) -> None:
        """Seeds and resets every environment. Later resets take no seed, so each one's own generator runs on."""
        self._batch.reset(self._all, seeds)

    def play(self, behaviour: Behaviour, key: np.ndarray, times: range, span: int) -> list[Transition]:
        """A step at each of those `times`, which are below `span` for any use of this `key`."""
        steps: list[Transition] = []
        for index, time in enumerate(times):
            if self._halves_pay():
                return steps + self._in_halves(behaviour, key, times[index:])
            step = self._together(behaviour, key, time)
            steps.append(self._without_non_finite(step, behaviour, key, time, span) if self._drops else step)
        return steps

    def _halves_pay(self) -> bool:
        ratios = self._waiting_over_acting
        return self._may_halve and len(ratios) == _TIMED_STEPS and sorted(ratios)[_TIMED_STEPS // 2] > 1

    def _together(self, behaviour: Behaviour, key: np.ndarray, time: int) -> Transition:
        started = perf_counter()
        finish = self._batch.advance(behaviour, key, time, self._all)
        acted = perf_counter()
        step = finish()
        if len(self._waiting_over_acting) < _TIMED_STEPS:
            self._waiting_over_acting.append((perf_counter() - acted) / (acted - started))
            self._may_halve &= step.action.size <= _MOST_QUEUED_NUMBERS and len(self._all) <= 256
        return step

    def _in_halves(self, behaviour: Behaviour, key: np.ndarray, times: range) -> list[Transition]:
        halves, steps = (self._half, ~self._half), []
        pending = [self._batch.advance(behaviour, key, times[0], half) for half in halves]
        for time in times:
            parts = []
            for index, half in enumerate(halves):
                parts.append(pending[index]())
                if time + 1 in times:
                    pending[index] = self._batch.advance(behaviour, key, time + 1, half)
            steps.append(mixed(self._half, *parts))
        return steps

    def _without_non_finite(
        self, step: Transition, behaviour: Behaviour, key: np.ndarray, time: int, span: int
    ) -> Transition:
        """`step`, with a new episode's first in place of any that met NaN or inf."""
        dropped = np.zeros(len(step.first), np.int32)
        for attempt in range(1, collector.MOST_DROPS + 1):
            if not (pending := np.asarray(collector.gave_non_finite(step, np))).any():
                break
            if (unfinished := pending & ~step.after.done).any():
                self._batch.reset(unfinished, [None] * len(pending))
            step = mixed(pending, self._batch.advance(behaviour, key, time + attempt * span, pending)(), step)
            dropped += pending
        return step._replace(extras=step.extras | {collector.DROPPED: dropped})
