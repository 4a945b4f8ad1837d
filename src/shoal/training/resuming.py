"""Where each seed starts from: its newest good checkpoint, or the beginning."""

from collections import defaultdict

from shoal.console import say
from shoal.errors import UsageError
from shoal.storage.checkpoints import Damaged
from shoal.storage.run import checkpoint_steps
from shoal.training import cluster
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
    cluster.wait_for_all()  # Every process has read its checkpoint before any is removed.
    return list(groups.values())


def _in_step(saved: list[list[int]]) -> list[list[int]]:
    """A kill can fall between two seeds' checkpoints. Those that are ahead step back to the last one, if all can."""
    behind = min((max(steps, default=0) for steps in saved), default=0)
    reachable = all(behind in steps or (behind == 0 and len(steps) <= 1) for steps in saved)
    return [[step for step in steps if step <= behind] for steps in saved] if reachable else saved


def _newest_good(journal: Journal, steps: list[int], trainer: Trainer) -> State:
    for step in reversed(steps):
        try:
            state = journal.restore(step, trainer.shapes(), trainer.weights)
        except Damaged as error:
            say(f"{error} Looking for an earlier one.")
        else:
            restarting = " A Python environment's state is not saved, so its episodes start again."
            say(f"Resuming {journal.folder.path} from step {step:,}.{restarting * (not trainer.compiled)}")
            return state
    raise UsageError(
        f"Every checkpoint of {journal.folder.path} is damaged. "
        "Remove its checkpoints folder to train again from the start."
    )
