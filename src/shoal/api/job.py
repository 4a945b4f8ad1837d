"""One invocation of training: its environment, devices and folders, and where each seed starts from."""

import contextlib
import math
import platform
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shoal.api import borrowing
from shoal.api.environments import collector_for
from shoal.config import resolve
from shoal.console import say
from shoal.envs import registry
from shoal.envs.registry import Source
from shoal.errors import TrainingError, UsageError
from shoal.settings import Config
from shoal.storage import loggers
from shoal.storage.checkpoints import Damaged
from shoal.storage.run import RunFolder, checkpoint_steps
from shoal.training import cluster, compiling, placement, snapshot
from shoal.training.cycle import State
from shoal.training.evaluation import Evaluator, is_strict
from shoal.training.journal import Journal
from shoal.training.loop import Loop
from shoal.training.signals import StopRequest
from shoal.training.trainer import Trainer

_PACKAGES = ("shoal-rl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "jumanji")


def is_complete(folder: RunFolder, config: Config) -> bool:
    summary = folder.summary()
    if summary is None:
        return False
    return summary["final"]["step"] >= config.steps or summary["final"]["episodes"] >= (config.episodes or math.inf)


class Job:
    """Making one checks everything that can be checked, and writes nothing."""

    def __init__(self, request: resolve.Request, path: Path, factory: Source | None = None) -> None:
        loggers.check(request.config.log)
        self._continuing = RunFolder(path).exists()
        earlier = RunFolder(path).settings().get("devices") if self._continuing else None
        available = placement.find_devices(request.config.devices, earlier)
        compiling.enable_cache()
        self._root = RunFolder(path, writes=cluster.is_primary())
        source = factory or request.config.environment
        self._env = registry.make(source, request.env_settings)
        try:
            self._algorithm, self.settings = resolve.settle(request, self._env, available, earlier, jax.process_count())
            self.config = self._algorithm.config
            self._collector = collector_for(self._env, source, self.config, self._algorithm.policy)
        except BaseException:
            self._env.close()
            raise
        self._together = resolve.vectorises(self._algorithm, self._env)

    def close(self) -> None:
        self._collector.close()

    def run(self, on_metrics: Callable[[dict[str, Any]], Any] | None = None) -> None:
        journals = self._journals()
        pending = [journal for journal in journals if not is_complete(journal.folder, self.config)]
        trainer = Trainer(self._algorithm, self._collector)
        if self.config.init.run and any(not checkpoint_steps(journal.folder.path) for journal in pending):
            trainer.borrowed = borrowing.borrow(self.config.init, trainer.weights)
        shapes = trainer.shapes()
        placement.check_memory(
            shapes, snapshot.rings(shapes), self.settings["devices"], len(pending) if self._together else 1
        )

        failures = []
        with contextlib.ExitStack() as stack, StopRequest() as stop:
            self._open(stack, journals, pending)
            # Several processes can stop only where they agree to, which is between chunks.
            poll = stop.check if jax.process_count() == 1 else lambda: None
            evaluator = Evaluator(
                self._collector, self.config.eval.greedy, strict=is_strict(self._algorithm.rollout), poll=poll
            )
            for cohort in [pending] if self._together else [[journal] for journal in pending]:
                for group, states in self._restore(cohort, trainer, shapes):
                    devices = self.settings["devices"]
                    shared = math.gcd(devices, len(group)) if self._together else devices
                    trainer.load(placement.Placement(shared, len(group)), states)
                    states.clear()  # The trainer has its own copy, and a replay buffer is large.
                    with contextlib.ExitStack() as open_loggers:
                        for journal in group:
                            journal.begin(
                                [
                                    open_loggers.enter_context(contextlib.closing(one))
                                    for one in _loggers(journal, on_metrics)
                                ]
                            )
                        loop = Loop(trainer, evaluator, group, stop)
                        loop.run()
                    failures += loop.failures
            if failures:
                raise TrainingError("\n".join(f"{error} {_what_stays(journal.folder)}" for journal, error in failures))
            if len(journals) > 1 and self._root.writes:
                self._root.write_summary(_pooled([journal.folder.summary() for journal in journals]))
            cluster.wait_for_all()

    def _journals(self) -> list[Journal]:
        config = self.config
        if config.num_seeds == 1:
            return [Journal(self._root, config)]
        return [
            Journal(
                RunFolder(self._root.path / f"seed-{seed}"), config.model_copy(update={"seed": seed, "num_seeds": 1})
            )
            for seed in range(config.seed, config.seed + config.num_seeds)
        ]

    def _open(self, stack: contextlib.ExitStack, journals: list[Journal], pending: list[Journal]) -> None:
        """Locks the folders, and creates them or brings their settings up to date."""
        folders = {self._root: self.settings}
        for journal in pending if len(journals) > 1 else ():
            own = {"seed": journal.config.seed, "num_seeds": 1, "devices": journal.config.devices}
            folders[journal.folder] = self.settings | own
        provenance = {
            "created": datetime.now(UTC).isoformat(),
            "versions": {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES},
            "devices": [
                f"{device.platform}:{device.device_kind}" for device in jax.devices()[: self.settings["devices"]]
            ],
        }
        cluster.wait_for_all()  # Every process has looked at the folder before any changes it.
        for folder, settings in folders.items():
            stack.enter_context(folder.locked())
            if self._continuing and folder.exists():
                folder.reopen()
                folder.write_settings(settings)
            elif folder.writes:
                folder.check_free()
                folder.create(settings, self._env.spec, provenance)
        say(
            f"Training {self.config.algorithm} on {self.config.environment} in {self._root.path}, "
            f"on {self.settings['devices']} device(s)."
        )

    def _restore(
        self, cohort: list[Journal], trainer: Trainer, shapes: State
    ) -> list[tuple[list[Journal], list[State]]]:
        """Each seed's starting state, in groups that stand at the same point.

        A kill can fall between two seeds' checkpoints. Those that are ahead step back if they can, to stay together.
        """
        saved = [checkpoint_steps(journal.folder.path) for journal in cohort]
        common = set.intersection(*({*steps} if len(steps) > 1 else {0, *steps} for steps in saved)) if saved else set()
        behind = min((max(steps, default=0) for steps in saved), default=0)
        groups: dict[Any, tuple[list[Journal], list[State]]] = defaultdict(lambda: ([], []))
        for journal, steps in zip(cohort, saved, strict=True):
            usable = [step for step in steps if step <= behind or behind not in common]
            state = (
                _newest_good(journal, usable, shapes, trainer.weights) if usable else trainer.fresh(journal.config.seed)
            )
            journals, states = groups[journal.progress.step, journal.progress.logged_step]
            journals.append(journal)
            states.append(state)
        if any(saved) and not self._collector.compiled:
            say("A Python environment's state is not in the checkpoint, so its episodes start again.")
        cluster.wait_for_all()  # Every process has read its checkpoint before any is removed.
        return list(groups.values())


def _loggers(journal: Journal, on_metrics: Callable[[dict[str, Any]], Any] | None) -> list[loggers.Logger]:
    if not journal.folder.writes:
        return []
    callbacks = [loggers.Callback(on_metrics, journal.config.seed)] if on_metrics else []
    return [*loggers.open_all(journal.folder, journal.config.log, journal.progress.logged_step), *callbacks]


def _newest_good(journal: Journal, steps: list[int], shapes: State, weights: Any) -> State:
    for step in reversed(steps):
        try:
            state = journal.restore(step, shapes, weights)
        except Damaged as error:
            say(f"{error} Looking for an earlier one.")
            continue
        say(f"Resuming {journal.folder.path} from step {step:,}.")
        if (
            journal.config.algo.model_dump().get("lr_decay")
            and journal.config.steps > journal.config.algo.model_dump()["decay_steps"]
        ):
            say(
                "The learning rate reaches zero at algo.decay_steps, before this budget ends. "
                "To train on, use init.run."
            )
        return state
    raise UsageError(
        f"Every checkpoint of {journal.folder.path} is damaged. "
        "Remove its checkpoints folder to train again from the start."
    )


def _what_stays(folder: RunFolder) -> str:
    steps = checkpoint_steps(folder.path)
    return (
        f"{folder.path} keeps its checkpoint from step {steps[-1]:,}." if steps else f"{folder.path} has no checkpoint."
    )


def _pooled(summaries: list[Any]) -> dict[str, Any]:
    """The mean return over seeds, at the step that all of them reached."""

    def pool(entries: list[Any]) -> dict[str, Any] | None:
        if None in entries:
            return None
        returns = [entry["return"] for entry in entries]
        mean = None if None in returns else float(np.mean(returns))
        reached = {key: min(entry[key] for entry in entries) for key in ("step", "episodes") if key in entries[0]}
        return {**reached, "return": mean, "returns": returns}

    return {name: pool([summary[name] for summary in summaries]) for name in ("final", "best", "absolute")}
