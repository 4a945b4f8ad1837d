"""Where each seed starts from: its newest good checkpoint, or the beginning."""

from collections import defaultdict

from shoal.storage.checkpoints import Damaged
from shoal.storage.run import checkpoint_steps
from shoal.support.console import say
from shoal.support.errors import UsageError
from shoal.training.cycle import State
from shoal.training.journal import Journal
from shoal.training.trainer import Trainer

Group = tuple[list[Journal], list[State]]


def starting_groups(cohort: list[Journal], trainer: Trainer) -> list[Group]:
    """Each seed's starting state, in groups that stand at the same point and so can advance together."""
    groups: dict[tuple[int, int], Group] = defaultdict(lambda: ([], []))
    saved = [checkpoint_steps(journal.folder.path) for journal in cohort]
    for journal, steps in zip(cohort, _in_step(saved), strict=True):
        state = _newest_good(journal, steps, trainer) if steps else trainer.fresh(journal.config.seed)
        journals, states = groups[journal.progress.step, journal.progress.logged_step]
        journals.append(journal)
        states.append(state)
    return list(groups.values())


def check_resumable(journal: Journal, trainer: Trainer) -> None:
    """Refuses now what would be refused when this seed's turn came."""
    if steps := checkpoint_steps(journal.folder.path):
        _newest_good(journal, steps, trainer)


def _in_step(saved: list[list[int]]) -> list[list[int]]:
    """A kill can fall between two seeds' checkpoints. Those that are ahead step back by one, if all then agree.

    A seed with no checkpoint starts again alone.
    """
    behind = min((steps[-1] for steps in saved if steps), default=0)
    reachable = all(behind in steps[-2:] for steps in saved if steps)
    return [[step for step in steps if step <= behind] for steps in saved] if reachable else saved


def _newest_good(journal: Journal, steps: list[int], trainer: Trainer) -> State:
    for step in reversed(steps):
        try:
            return journal.restore(step, trainer.shapes(), trainer.weights, trainer.coefficients)
        except Damaged as error:
            if step not in journal.damaged:
                say(f"{error} Looking for an earlier one.")
            journal.damaged.add(step)
    raise UsageError(
        f"Every checkpoint of {journal.folder.path} is damaged. "
        "Remove its checkpoints folder to train again from the start."
    )
