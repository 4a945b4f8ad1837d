"""Seeds that share a program: where each starts from, and how those that stand apart come together again."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from shoal.runs.loop import Loop
from shoal.runs.tracking.journal import Journal
from shoal.storage.checkpoints import Damaged
from shoal.storage.run import checkpoint_steps
from shoal.support.console import say
from shoal.support.errors import TrainingError, UsageError
from shoal.training.cycle import State
from shoal.training.machine import cluster
from shoal.training.machine.placement import Placement
from shoal.training.machine.signals import StopRequest
from shoal.training.playing.evaluation import Evaluator
from shoal.training.trainer import Trainer

Failures = dict[Journal, TrainingError]


@dataclass
class Cohorts:
    trainer: Trainer
    evaluator: Evaluator
    stop: StopRequest
    loaded: Callable[[], None]
    """Called when states have been loaded, while the training program compiles."""
    write_folders: Callable[[], None]
    shown: bool

    def train(
        self, cohort: Sequence[Journal], wanted: Collection[Journal], placement: Placement, until: int | None
    ) -> Failures:
        """Trains those `wanted` to the end, or until they have been evaluated and saved at the step `until`.

        Each seed keeps its place in the program, whoever else trains, so that no stop can change how it rounds.
        Seeds that a kill has left behind catch up first.
        """
        failures: Failures = {}
        waiting = [journal for journal in cohort if journal in wanted]
        while waiting:
            with self.stop.at_once():
                group, start, ahead = self._load(cohort, waiting, placement)
            pause = min([*ahead, *filter(None, [until])], default=None)
            failures |= self._run(group, start, pause)
            arrived = group.values() if pause == until else ()
            waiting = [each for each in waiting if not (each in failures or each in arrived or each.finished)]
        return failures

    def _load(
        self, cohort: Sequence[Journal], waiting: Sequence[Journal], placement: Placement
    ) -> tuple[dict[int, Journal], int, list[int]]:
        """Gives the trainer the seeds that are furthest behind. Returns them by place, their step, and the others'."""
        if not any(checkpoint_steps(journal.folder.path) for journal in waiting):
            self.trainer.prepare(placement, 0)
        states = {journal: starting_state(journal, self.trainer) for journal in waiting}
        start, *ahead = sorted({journal.progress.step for journal in waiting})
        group = {place: each for place, each in enumerate(cohort) if each in states and each.progress.step == start}
        stand_in = next(iter(group.values()))
        self.trainer.load(placement, [states[group.get(place, stand_in)] for place in range(placement.seeds)], start)
        return group, start, ahead

    def _run(self, group: dict[int, Journal], start: int, pause: int | None) -> Failures:
        for journal in group.values():
            journal.start_clock()
            if start and self.shown:
                restarting = " A Python environment's state is not saved, so its episodes start again."
                say(f"Resuming {journal.folder.path} from step {start:,}.{restarting * (not self.trainer.compiled)}")
        with self.stop.at_once():
            self.loaded()
        with contextlib.ExitStack() as logging:

            def begin() -> None:
                cluster.wait_for_all()  # Every process has read its checkpoint before any is removed.
                self.write_folders()
                for journal in group.values():
                    logging.enter_context(journal.opened(start))
                cluster.wait_for_all()

            return Loop(self.trainer, self.evaluator, group, self.stop, begin).run(pause, self.shown)


def starting_state(journal: Journal, trainer: Trainer) -> State:
    """That of its newest good checkpoint, or a new one."""
    steps = checkpoint_steps(journal.folder.path)
    if not steps:
        return trainer.fresh(journal.config)
    for step in reversed(steps):
        try:
            return journal.restore(step, trainer.shapes(step), trainer.weights)
        except Damaged as error:
            if step not in journal.damaged:
                say(f"{error} Looking for an earlier one.")
            journal.damaged.add(step)
    raise UsageError(
        f"Every checkpoint of {journal.folder.path} is damaged. "
        "Remove its checkpoints folder to train again from the start."
    )
