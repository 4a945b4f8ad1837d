"""One seed's account of its training: the metrics since the last line, the best policy, and its checkpoints."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from shoal.analysis.curves import save_learning_curve
from shoal.contracts.types import Latest, Weights
from shoal.settings.sections import Config
from shoal.storage import checkpoints, loggers, selection
from shoal.storage.run import RunFolder
from shoal.support.console import say
from shoal.support.errors import Diverged, TrainingError
from shoal.training import keys, snapshot
from shoal.training.collector import STUCK_REMEDY
from shoal.training.cycle import Report, State
from shoal.training.evaluation import Evaluator

Evaluation = dict[str, Any]
"""`step`, the winning `policy` with its `score` and `return`, and every policy's `scores`."""
Outcome = tuple[Evaluation, dict[str, Any]]
"""An evaluation, and its part of a line of metrics."""


@dataclass
class Progress:
    """The host's part of a checkpoint."""

    step: int = 0
    episodes: int = 0
    dropped: int = 0
    seconds: float = 0.0
    logged_step: int = 0
    training_seconds: float = 0.0
    sums: dict[str, list[float]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    latest: Evaluation | None = None
    best: Evaluation | None = None
    policies: list[str] = field(default_factory=list)
    final: Evaluation | None = None
    """A last evaluation that fell between intervals. A resumed run forgets it."""


class Journal:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.folder, self.config = folder, config
        self.progress, self._drops = Progress(), config.non_finite == "drop"
        self._loggers: list[loggers.Logger] = []
        self.damaged: set[int] = set()
        """The steps of checkpoints that could not be read."""
        self._best: Weights = {}
        self._origin = time.perf_counter()

    def restore(self, step: int, shapes: State, weights: Weights) -> State:
        """Takes up the checkpoint at `step`. `shapes` and `weights` say how a state and a policy are laid out."""
        checkpoint = checkpoints.Checkpoint(self.folder.path, step)
        progress = dataclasses.replace(Progress(**checkpoint.notes()), final=None)
        state = snapshot.restore(checkpoint, shapes)
        self._best = (
            checkpoint.restore("policies", dict.fromkeys(progress.policies, weights), "best") if progress.best else {}
        )
        self.progress = progress
        return state

    def start_clock(self) -> None:
        self._origin = time.perf_counter() - self.progress.seconds

    @contextlib.contextmanager
    def opened(self, start: int, listener: loggers.Listener | None) -> Iterator[None]:
        """Discards whatever was written after `start`, the step that training went on from, and opens the loggers."""
        self.folder.rewind(start, self.progress.logged_step, self.damaged)
        with contextlib.ExitStack() as stack:
            wanted = loggers.open_all(self.folder, self.config, self.progress.logged_step, listener)
            self._loggers = [stack.enter_context(contextlib.closing(logger)) for logger in wanted]
            yield

    def absorb(self, reports: Report, seconds: float) -> None:
        progress = self.progress
        self._check(reports)
        progress.step += int(reports.steps.sum(dtype=np.int64))
        progress.episodes += int(reports.episodes.sum(dtype=np.int64))
        if self._drops and reports.dropped.any() and not progress.dropped:
            say("Warning: an episode met NaN or inf, and was dropped. train/dropped_episodes counts them.")
        progress.dropped += int(reports.dropped.sum(dtype=np.int64))
        progress.training_seconds += seconds
        for name, metric in reports.metrics.items():
            if isinstance(metric, Latest):
                progress.values[name] = metric.value[-1].tolist()
            else:
                # Strictly one after another, so that where a chunk ends cannot change the rounding.
                rows = np.vstack([progress.sums.get(name, [0.0, 0.0]), np.column_stack(metric)])
                progress.sums[name] = np.add.accumulate(rows)[-1].tolist()

    def _check(self, reports: Report) -> None:
        """Raises for the earliest thing that went wrong, and within an iteration blames the environment first."""
        if self.config.conventions > 1 and reports.stuck.max() >= 0:
            raise TrainingError(
                f"The action mask of environment {reports.stuck.max()} left an agent no legal action after step "
                f"{self.progress.step:,}. {STUCK_REMEDY}"
            )
        faults = {"": reports.faulty >= 0}
        for name, metric in sorted(reports.metrics.items(), key=lambda item: "loss" not in item[0]):
            if metric[0].ndim == 1:
                faults[name] = ~np.isfinite(metric[0])
        found = [(int(rows.argmax()), name) for name, rows in faults.items() if rows.any()]
        if found:
            row, name = min(found, key=lambda fault: fault[0])
            step = self.progress.step + int(reports.steps[: row + 1].sum(dtype=np.int64))
            if not name:
                raise Diverged(
                    f"Environment {reports.faulty[row]} returned a non-finite observation or reward (NaN "
                    f"or inf) by step {step:,}. To go on without such episodes, set non_finite=drop."
                )
            raise Diverged(
                f"train/{name} became non-finite by step {step:,}. Try a lower learning rate or smaller rewards."
            )

    def check_weights(self, policies: dict[str, Weights]) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policies)):
            raise Diverged(f"The weights became non-finite by step {self.progress.step:,}. Try a lower learning rate.")

    def log(
        self, policies: dict[str, Weights], outcome: Outcome, save: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """Writes the line for an evaluation.

        With `save`, this is a last evaluation between intervals. It changes nothing that a longer run would see:
        `save` writes the checkpoint first, and the line falls after the last one that the checkpoint knows of.
        """
        progress = self.progress
        evaluation, scores = outcome
        means = {name: total / count for name, (total, count) in progress.sums.items() if count}
        trained: dict[str, Any] = means | progress.values
        histograms = {f"train/{name}": trained.pop(name) for name in list(trained) if isinstance(trained[name], list)}
        line = {
            "step": progress.step,
            "seconds": round(time.perf_counter() - self._origin, 3),
            "steps_per_second": round((progress.step - progress.logged_step) / progress.training_seconds, 1),
            **scores,
            "train/episodes": progress.episodes,
            **({"train/dropped_episodes": progress.dropped} if self._drops else {}),
            **{f"train/{name}": trained[name] for name in sorted(trained)},
        }
        if save:
            progress.final = evaluation
            save()
        self.folder.append(line)
        progress.logged_step, progress.latest = progress.step, evaluation
        progress.training_seconds, progress.sums = 0.0, {}
        if selection.improves(evaluation, progress.best):
            progress.best, self._best = evaluation, policies
        for logger in self._loggers:
            logger.write(line, histograms)
        return line

    def evaluate(self, policies: dict[str, Weights], evaluator: Evaluator) -> Outcome:
        seeds = keys.episode_seeds(self.config.seed, self.config.eval.episodes)
        means = {name: evaluator.means(evaluator.scores(weights, seeds)) for name, weights in policies.items()}
        scores = {name: values[str(self.config.eval.metric)] for name, values in means.items()}
        winner = selection.choose_policy(None, list(policies), scores)
        line = {f"eval/{metric}": value for metric, value in means[winner].items()}
        for name in sorted({*policies, *(name.partition(":")[0] for name in policies)}) if len(policies) > 1 else ():
            own = means[selection.choose_policy(name, list(policies), scores)]
            line |= {f"eval/{name}/{metric}": value for metric, value in own.items()}
        outcome = {"policy": winner, "score": scores[winner], "return": means[winner]["return"], "scores": scores}
        return {"step": self.progress.step, **outcome}, line

    def save(self, state: State, policies: dict[str, Weights]) -> None:
        self.progress.seconds, self.progress.policies = time.perf_counter() - self._origin, list(policies)
        items = {
            "state": snapshot.saved(state, self.config.checkpoint.replay),
            "policies": {"last": policies, "best": self._best},
        }
        notes = dataclasses.asdict(self.progress)
        checkpoints.save(self.folder.path, self.progress.step, items, notes, self.config.checkpoint.keep)

    def finish(self, evaluator: Evaluator) -> None:
        latest, best = self.progress.latest, self.progress.best
        assert latest and best
        metric = str(self.config.eval.metric)
        summary: dict[str, Any] = {
            name: {"step": entry["step"], "return": entry["return"], metric: entry["score"], "policy": entry["policy"]}
            for name, entry in (("final", latest), ("best", best))
        }
        summary["final"]["episodes"], summary["absolute"] = self.progress.episodes, None
        if episodes := self.config.eval.absolute_episodes:
            seeds = keys.episode_seeds(self.config.seed, episodes, keys.Purpose.ABSOLUTE)
            scores = evaluator.means(evaluator.scores(self._best[best["policy"]], seeds))
            summary["absolute"] = {"step": best["step"], **scores, "episodes": episodes}
        if self.folder.writes:
            title = f"{self.config.label or self.config.algorithm} on {self.config.environment}"
            save_learning_curve(self.folder.metrics(), title, self.folder.path / "learning_curve.png")
        self.folder.write_summary(summary)
