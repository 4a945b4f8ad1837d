"""The one run loop: train a chunk, then log, evaluate and save as they fall due."""

import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from shoal.contracts.types import Weights
from shoal.ops.archive import Archive, archives_in
from shoal.runs.tracking import divergence, scoring
from shoal.runs.tracking.display import Display
from shoal.runs.tracking.journal import Journal
from shoal.runs.tracking.progress import Progress
from shoal.storage.log import Line
from shoal.support.console import say
from shoal.support.errors import Interrupted, TrainingError
from shoal.training.cycle import MOST_ITERATIONS
from shoal.training.machine import cluster
from shoal.training.machine.devices import cores
from shoal.training.machine.signals import StopRequest
from shoal.training.playing.elites import qd_metric
from shoal.training.playing.evaluation import Evaluator
from shoal.training.programs.compiling import Program
from shoal.training.reports import Report
from shoal.training.trainer import Trainer

_CHUNK_SECONDS = 0.5
Outcome = TypeVar("Outcome")
Seeds = Mapping[int, Journal]
"""By their places in the trainer."""


def next_multiple(step: int, interval: int | None) -> int:
    assert interval
    return (step // interval + 1) * interval


def _at_once(action: Callable[[int, Journal], Outcome], seeds: Seeds) -> dict[int, Outcome]:
    """On a thread for each core. Every seed runs the program that it would run alone, and so gets the same numbers."""
    if len(seeds) < 2:
        return {place: action(place, journal) for place, journal in seeds.items()}
    with ThreadPoolExecutor(cores()) as threads:
        return dict(zip(seeds, threads.map(action, seeds, seeds.values()), strict=True))


class Loop:
    """Trains seeds that advance together, each with its journal. A seed that fails is left behind."""

    def __init__(
        self, trainer: Trainer, evaluator: Evaluator, seeds: Seeds, stop: StopRequest, begin: Callable[[], None]
    ) -> None:
        """`begin` prepares the folders. It waits for the first iteration, so that a failure until then changes none."""
        self._prepare_folders, self._begun = begin, False
        self._trainer, self._evaluator, self._stop = trainer, evaluator, stop
        self._live = dict(seeds)
        first = next(iter(seeds.values()))
        self._config = first.config
        self._progress: Progress = first.progress
        self._unsaved, self._saved_step, self._saved_at = False, self._progress.step, time.monotonic()
        self._failures: dict[Journal, TrainingError] = {}
        self._listener_error: BaseException | None = None
        self._untrained = None if self._progress.step else trainer.policies()
        self._has_archives = bool(archives_in(trainer.shapes().algorithm))

    def run(self, pause: int | None, shown: bool) -> dict[Journal, TrainingError]:
        """Trains to the budget, or saves and returns at the step `pause`. Gives the seeds that failed."""
        config, most, finished = self._config, 1, False
        end = min(config.steps, pause or config.steps)
        with Display(config, self._progress, shown) as display:
            try:
                while self._live:
                    step, left = self._progress.step, self._generations_to(config.episodes)
                    finished = step >= config.steps or left <= 0
                    by_episodes = self._ends_an_interval_of_episodes()
                    due = self._logged_before(step if by_episodes else step - step % (config.eval.every or 1))
                    if finished or due or self._unsaved:
                        self._begin()
                    self._evaluate(due, display)
                    if finished:
                        self._evaluate(self._logged_before(step), display, between_intervals=True)
                    # Processes must take the same turns, so anything that depends on a clock or a signal is agreed.
                    overdue = time.monotonic() - self._saved_at > 60 * config.checkpoint.minutes
                    signal, raised, overdue_anywhere, most = cluster.largest(
                        self._stop.signal, self._listener_error is not None, overdue, most
                    )
                    over = finished or step >= end
                    checkpoint_due = by_episodes or step >= next_multiple(self._saved_step, config.checkpoint.every)
                    if over or raised or overdue_anywhere or checkpoint_due:
                        self._save()
                    if raised:
                        raise self._listener_error or TrainingError("on_metrics raised an exception in process 0.")
                    if over or not self._live:
                        break
                    if signal:
                        raise Interrupted(signal)
                    most = self._train(end, min(most, left, self._generations_to_evaluation()), display)
            except Interrupted:
                self._save()
                raise
        if finished:
            self._finish(display)
        return self._failures

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._prepare_folders()
            if untrained := self._untrained:
                _at_once(lambda place, journal: journal.save_untrained(untrained[place]), self._live)

    def _logged_before(self, step: int) -> Seeds:
        return {place: journal for place, journal in self._live.items() if journal.progress.logged_step < step}

    def _generations_to(self, episodes: int | None) -> int:
        """How many more bring the count of episodes to that."""
        if episodes is None:
            return MOST_ITERATIONS
        return -((self._progress.episodes - episodes) // self._trainer.episodes_per_iteration)

    def _generations_to_evaluation(self) -> int:
        every = self._config.eval.every_episodes
        return self._generations_to(every and next_multiple(self._progress.episodes, every))

    def _ends_an_interval_of_episodes(self) -> bool:
        """Whether the last generation reached a multiple of `eval.every_episodes`."""
        every, played = self._config.eval.every_episodes, self._progress.episodes
        return bool(every and played >= every and played % every < self._trainer.episodes_per_iteration)

    def _train(self, end: int, most: int, display: Display) -> int:
        """Runs one chunk, and returns how many iterations the next should have."""
        config, step = self._config, self._progress.step
        until = min(end, next_multiple(step, config.eval.every), next_multiple(step, config.checkpoint.every))
        with self._stop.at_once():
            self._trainer.wait_for_compiler(step)
        started = Program.working_clock()
        try:
            with self._stop.at_once(safe=not self._begun):  # With a Python environment, the first iteration compiles.
                reports = self._trainer.advance(step, until, most)
        except TrainingError as error:
            self._leave_behind(dict.fromkeys(self._live, error))
            return most
        seconds = Program.working_clock() - started
        self._unsaved = True
        self._each(lambda place, journal: self._count(journal.progress, reports[place], seconds), self._live)
        display.advanced(self._progress, (self._progress.step - step) / seconds)
        return int(np.clip(len(reports[0].steps) * _CHUNK_SECONDS / seconds, 1, MOST_ITERATIONS))

    def _count(self, progress: Progress, reports: Report, seconds: float) -> None:
        divergence.check_scripts(reports)
        if self._config.conventions > 1:
            divergence.check_masks(reports, progress.step)
        drops = self._config.non_finite == "drop"
        divergence.check_reports(reports, progress.step, drops)
        if drops and reports.dropped.any() and not progress.dropped:
            say("Warning: an episode met NaN or inf, and was dropped. train/dropped_episodes counts them.")
        progress.add(reports, seconds)
        progress.met_mask |= self._trainer.met_mask

    def _evaluate(self, seeds: Seeds, display: Display, between_intervals: bool = False) -> None:
        if not seeds:
            return
        policies, states, lines = self._policies(), functools.cache(self._trainer.states), []
        archives = self._scored_archives(seeds)

        def score(place: int, journal: Journal) -> scoring.Outcome:
            outcome = scoring.evaluate(policies[place], self._evaluator, journal.config, journal.progress.step)
            return outcome._replace(line=outcome.line | qd_metric(archives.get(place, []), journal.config))

        def save(place: int) -> None:
            seeds[place].save(states()[place], policies[place])

        # All are scored before any is logged, so that a stop in between leaves the seeds at the same point.
        for place, outcome in self._each(score, seeds).items():
            first = functools.partial(save, place) if between_intervals else None
            lines.append(seeds[place].log(policies[place], outcome, first))
            self._warn(seeds[place], seeds[place].health.see(lines[-1]), display)
            self._tell_listener(seeds[place], lines[-1])
        self._unsaved = not between_intervals
        if lines:
            mean = np.array([line["eval/return"] for line in lines], float).mean()
            display.evaluated(lines[0]["step"], float(mean), lines[0]["steps_per_second"])

    def _scored_archives(self, seeds: Seeds, at_the_end: bool = False) -> dict[int, list[Archive]]:
        """Each seed's archives, with the fitness of fresh episodes. At the end, elites play more of those."""
        if not self._has_archives:
            return {}
        states, policies = self._trainer.states(), self._trainer.policies()

        def scored(place: int, journal: Journal) -> list[Archive]:
            policy, step = next(iter(policies[place].values())), journal.progress.step
            trained_episodes = journal.progress.episodes if at_the_end else 0
            return [
                self._evaluator.elites.scored(archive, policy, journal.config, step, trained_episodes)
                for archive in archives_in(states[place].algorithm)
            ]

        return self._each(scored, seeds)

    def _tell_listener(self, journal: Journal, line: Line) -> None:
        """Calls `on_metrics`. What it raises waits until every seed has logged this step, and has been saved."""
        if self._listener_error is None:
            try:
                journal.tell_listener(line)
            except BaseException as error:
                self._listener_error = error

    def _save(self) -> None:
        if self._unsaved and self._live:
            policies, states = self._policies(), self._trainer.states()
            _at_once(lambda place, journal: journal.save(states[place], policies[place]), self._live)
            self._unsaved, self._saved_step, self._saved_at = False, self._progress.step, time.monotonic()

    def _finish(self, display: Display) -> None:
        archives = self._scored_archives(self._live, at_the_end=True)

        def finish(place: int, journal: Journal) -> None:
            summary = scoring.summarise(journal.progress, journal.best_policies, self._evaluator, journal.config)
            journal.finish(summary, archives.get(place, []))

        self._each(finish, self._live)
        for journal in self._live.values():
            assert journal.progress.latest and journal.progress.best
            self._warn(journal, journal.health.at_the_end(journal.progress.latest, journal.progress.best), display)

    def _warn(self, journal: Journal, warnings: dict[str, str], display: Display) -> None:
        display.warn(warnings, journal.config.seed if journal.folder.path.name.startswith("seed-") else None)

    def _policies(self) -> list[dict[str, Weights]]:
        policies = self._trainer.policies()
        self._each(lambda place, journal: divergence.check_weights(policies[place], journal.progress.step), self._live)
        return policies

    def _each(self, action: Callable[[int, Journal], Outcome], seeds: Seeds) -> dict[int, Outcome]:
        """The outcome for each of these seeds that is live, and stays so."""

        def attempt(place: int, journal: Journal) -> Outcome | TrainingError:
            try:
                return action(place, journal)
            except TrainingError as error:
                return error

        outcomes = _at_once(attempt, {place: seeds[place] for place in seeds if place in self._live})
        self._leave_behind({place: each for place, each in outcomes.items() if isinstance(each, TrainingError)})
        return {place: each for place, each in outcomes.items() if not isinstance(each, TrainingError)}

    def _leave_behind(self, errors: Mapping[int, TrainingError]) -> None:
        self._failures |= {self._live.pop(place): error for place, error in errors.items()}
        if self._live:
            self._progress = next(iter(self._live.values())).progress
