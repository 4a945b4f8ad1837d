"""The one run loop: train a chunk, then log, evaluate and save as they fall due."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shoal.contracts.types import Weights
from shoal.support.console import say
from shoal.support.errors import Diverged, Interrupted
from shoal.training import cluster, divergence, scoring
from shoal.training.compiling import Program
from shoal.training.cycle import MOST_ITERATIONS
from shoal.training.display import Display
from shoal.training.evaluation import Evaluator
from shoal.training.journal import Journal
from shoal.training.progress import Progress
from shoal.training.reports import Report
from shoal.training.signals import StopRequest
from shoal.training.trainer import Trainer

_CHUNK_SECONDS = 0.5


def _next_multiple(step: int, interval: int | None) -> int:
    assert interval
    return (step // interval + 1) * interval


class Loop:
    """Trains seeds that advance together, each with its journal. A seed that diverges is left behind."""

    def __init__(
        self,
        trainer: Trainer,
        evaluator: Evaluator,
        journals: Sequence[Journal],
        stop: StopRequest,
        begin: Callable[[], None],
    ) -> None:
        """`begin` prepares the folders. It waits for the first iteration, so that a failure until then changes none."""
        self._begin = functools.cache(begin)
        self._trainer, self._evaluator, self._stop = trainer, evaluator, stop
        self._live = dict(enumerate(journals))
        self._config = journals[0].config
        self._progress: Progress = journals[0].progress
        self._unsaved, self._saved_step, self._saved_at = False, self._progress.step, time.monotonic()
        self._failures: list[tuple[Journal, Diverged]] = []

    def run(self) -> list[tuple[Journal, Diverged]]:
        """Trains to the budget, and returns the seeds that did not get there."""
        config, most = self._config, 1
        with Display(config.steps, self._progress.step) as display:
            try:
                while self._live:
                    step, left = self._progress.step, self._generations_left()
                    finished = step >= config.steps or left <= 0
                    due = step >= _next_multiple(self._progress.logged_step, config.eval.every)
                    if finished or due or self._unsaved:
                        self._begin()
                    if due:
                        self._evaluate(display)
                    elif finished and step > self._progress.logged_step:
                        self._evaluate(display, between_intervals=True)
                    # Processes must take the same turns, so anything that depends on a clock or a signal is agreed.
                    overdue = time.monotonic() - self._saved_at > 60 * config.checkpoint.minutes
                    signal, overdue_anywhere, most = cluster.largest(self._stop.signal, overdue, most)
                    if (
                        finished
                        or overdue_anywhere
                        or step >= _next_multiple(self._saved_step, config.checkpoint.every)
                    ):
                        self._save()
                    if finished or not self._live:
                        break
                    if signal:
                        raise Interrupted(signal)
                    most = self._train(min(most, left), display)
            except Interrupted:
                self._save()
                raise
        self._each(lambda index, journal: self._finish(journal))
        return self._failures

    def _generations_left(self) -> int:
        """Under a budget in episodes."""
        if self._config.episodes is None:
            return MOST_ITERATIONS
        return -((self._progress.episodes - self._config.episodes) // self._trainer.episodes_per_iteration)

    def _train(self, most: int, display: Display) -> int:
        """Runs one chunk, and returns how many iterations the next should have."""
        config, step = self._config, self._progress.step
        until = min(
            config.steps, _next_multiple(step, config.eval.every), _next_multiple(step, config.checkpoint.every)
        )
        started = Program.working_clock()
        reports = self._trainer.advance(step, until, most)
        seconds = Program.working_clock() - started
        self._unsaved = True
        self._each(lambda index, journal: self._count(journal.progress, reports[index], seconds))
        display.advanced(self._progress.step, (self._progress.step - step) / seconds)
        return int(np.clip(len(reports[0].steps) * _CHUNK_SECONDS / seconds, 1, MOST_ITERATIONS))

    def _count(self, progress: Progress, reports: Report, seconds: float) -> None:
        if self._config.conventions > 1:
            divergence.check_masks(reports, progress.step)
        drops = self._config.non_finite == "drop"
        divergence.check_reports(reports, progress.step, drops)
        if drops and reports.dropped.any() and not progress.dropped:
            say("Warning: an episode met NaN or inf, and was dropped. train/dropped_episodes counts them.")
        progress.add(reports, seconds)

    def _evaluate(self, display: Display, between_intervals: bool = False) -> None:
        policies, states, lines = self._policies(), functools.cache(self._trainer.states), []
        # All are scored before any is logged, so that a stop in between leaves the seeds at the same point.
        outcomes: dict[int, scoring.Outcome] = {}

        def score(index: int, journal: Journal) -> None:
            outcomes[index] = scoring.evaluate(policies[index], self._evaluator, journal.config, journal.progress.step)

        def log(index: int, journal: Journal) -> None:
            save = (lambda: journal.save(states()[index], policies[index])) if between_intervals else None
            lines.append(journal.log(policies[index], outcomes[index], save))

        self._each(score)
        self._each(log)
        self._unsaved = not between_intervals
        if lines:
            mean = np.array([line["eval/return"] for line in lines], float).mean()
            display.evaluated(lines[0]["step"], float(mean), lines[0]["steps_per_second"])

    def _save(self) -> None:
        if self._unsaved:
            policies, states = self._policies(), self._trainer.states()
            self._each(lambda index, journal: journal.save(states[index], policies[index]))
            self._unsaved, self._saved_step, self._saved_at = False, self._progress.step, time.monotonic()

    def _finish(self, journal: Journal) -> None:
        journal.finish(scoring.summarise(journal.progress, journal.best_policies, self._evaluator, journal.config))

    def _policies(self) -> list[dict[str, Weights]]:
        policies = self._trainer.policies()
        self._each(lambda index, journal: divergence.check_weights(policies[index], journal.progress.step))
        return policies

    def _each(self, action: Callable[[int, Journal], Any]) -> None:
        for index, journal in list(self._live.items()):
            try:
                action(index, journal)
            except Diverged as error:
                self._failures.append((self._live.pop(index), error))
        if self._live:
            self._progress = next(iter(self._live.values())).progress
