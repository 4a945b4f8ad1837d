"""Writes one seed's account of its training to its folder, and reads it back."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from shoal.contracts.types import Weights
from shoal.runs.tracking import snapshot
from shoal.runs.tracking.health import Health
from shoal.runs.tracking.progress import Progress
from shoal.runs.tracking.scoring import Scored
from shoal.settings.sections import Config
from shoal.storage import checkpoints, loggers, selection
from shoal.storage.run import RunFolder, checkpoint_steps
from shoal.training.coefficients import coefficients_of
from shoal.training.cycle import State


class Journal:
    """One seed's progress and best policies, and the log and checkpoints that hold them."""

    def __init__(self, folder: RunFolder, config: Config, listener: loggers.Listener | None = None) -> None:
        self.folder, self.config, self._listener = folder, config, listener
        self.progress = Progress()
        self._loggers: list[loggers.Logger] = []
        self.damaged: set[int] = set()
        """The steps of checkpoints that could not be read."""
        self.best_policies: Weights = {}
        self._origin, self.health = time.perf_counter(), Health(config)

    def restore(self, step: int, shapes: State, weights: Weights) -> State:
        """Takes up the checkpoint at `step`. `shapes` and `weights` say how a state and a policy are laid out."""
        checkpoint = checkpoints.Checkpoint(self.folder.path, step)
        progress = dataclasses.replace(Progress(**checkpoint.notes()), final=None)
        state = snapshot.restore(checkpoint, shapes, coefficients_of(self.config.algo, self.config.schedule))
        self.best_policies = (
            checkpoint.restore("policies", dict.fromkeys(progress.policies, weights), "best") if progress.best else {}
        )
        self.progress = progress
        return state

    def has_checkpoint(self) -> bool:
        return bool(checkpoint_steps(self.folder.path))

    def start_clock(self) -> None:
        self._origin = time.perf_counter() - self.progress.seconds

    @contextlib.contextmanager
    def opened(self, start: int) -> Iterator[None]:
        """Discards whatever was written after `start`, the step that training went on from, and opens the loggers."""
        self.folder.rewind(start, self.progress.logged_step, self.damaged)
        self.health = Health(self.config)
        for line in self.folder.metrics() if self.folder.writes else ():
            self.health.see(line)
        with contextlib.ExitStack() as stack:
            wanted = loggers.open_all(self.folder, self.config, self.progress.logged_step)
            self._loggers = [stack.enter_context(contextlib.closing(logger)) for logger in wanted]
            yield

    def log(self, policies: dict[str, Weights], scored: Scored, final_state: State | None = None) -> dict[str, Any]:
        """Writes the line for an evaluation, and returns it.

        With a `final_state`, this is a last evaluation between intervals. It changes nothing that a longer run would
        see: the state is saved first, and the line falls after the last one that the checkpoint knows of.
        """
        progress = self.progress
        trained, histograms = progress.metrics()
        line = {
            "step": progress.step,
            "seconds": round(time.perf_counter() - self._origin, 3),
            "steps_per_second": round(progress.steps_per_second, 1),
            **scored.line,
            "train/episodes": progress.episodes,
            **({"train/dropped_episodes": progress.dropped} if self.config.non_finite == "drop" else {}),
            **trained,
        }
        if final_state is not None:
            progress.final = scored.evaluation
            self.save(final_state, policies)
        self.folder.append(line)
        progress.start_line(scored.evaluation)
        if selection.improves(scored.evaluation, progress.best):
            progress.best, self.best_policies = scored.evaluation, policies
        for logger in self._loggers:
            logger.write(line, histograms)
        return line

    def tell_listener(self, line: dict[str, Any]) -> None:
        """Gives `on_metrics` a line that has been logged."""
        if self._listener and self.folder.writes:
            self._listener({"seed": self.config.seed} | line)

    def save(self, state: State, policies: dict[str, Weights]) -> None:
        self.progress.seconds, self.progress.policies = time.perf_counter() - self._origin, list(policies)
        items = {
            "state": snapshot.saved(state, self.config.checkpoint.replay),
            "policies": {"last": policies, "best": self.best_policies},
        }
        notes = dataclasses.asdict(self.progress)
        checkpoints.save(self.folder.path, self.progress.step, items, notes, self.config.checkpoint.keep)

    def save_untrained(self, policies: dict[str, Weights]) -> None:
        """Saves the policies at step 0, as a control for analyses. The state is left out, since the seed gives it."""
        notes = dataclasses.asdict(Progress(policies=list(policies)))
        checkpoints.save(self.folder.path, 0, {"policies": {"last": policies}}, notes, self.config.checkpoint.keep)

    def replace_state(self, state: State, weights: Weights) -> None:
        """Training will go on from `state`. The checkpoint's policies stay those that earned its logged score."""
        checkpoint = checkpoints.Checkpoint(self.folder.path, self.progress.step)
        self.start_clock()
        self.save(state, checkpoint.restore("policies", dict.fromkeys(self.progress.policies, weights), "last"))
