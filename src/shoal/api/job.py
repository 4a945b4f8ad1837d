"""One invocation of training: its environment, devices and folders."""

import contextlib
import functools
import math
import platform
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shoal.api import borrowing, planning, requests
from shoal.api.environments import check_fit, collector_for, start_audit
from shoal.envs import registry
from shoal.envs.registry import Source
from shoal.networks import images
from shoal.networks.architecture import Architecture
from shoal.settings import syntax
from shoal.settings.sections import Config
from shoal.storage import loggers
from shoal.storage.run import RunFolder, checkpoint_steps
from shoal.support import imports
from shoal.support.console import say
from shoal.support.errors import Diverged, TrainingError, UsageError
from shoal.training import cache, cluster, compiling, contract, memory, placement, resuming, snapshot
from shoal.training.audit import Audit
from shoal.training.compiled_collector import CompiledCollector
from shoal.training.devices import find_devices
from shoal.training.evaluation import Evaluator
from shoal.training.journal import Journal
from shoal.training.loop import Loop
from shoal.training.signals import StopRequest
from shoal.training.trainer import Trainer

_PACKAGES = ("shoal-rl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "jumanji")


def is_complete(folder: RunFolder, config: Config) -> bool:
    summary = folder.summary()
    if summary is None:
        return False
    if not isinstance(summary.get("final"), dict) or not {"step", "episodes"} <= summary["final"].keys():
        raise UsageError(f"{folder.path / 'summary.json'} is damaged. Remove it, and resume the run to write another.")
    return summary["final"]["step"] >= config.steps or summary["final"]["episodes"] >= (config.episodes or math.inf)


class Job:
    """Making one checks everything that can be checked, and writes nothing."""

    def __init__(
        self, request: requests.Request, path: Path, continuing: bool = False, factory: Source | None = None
    ) -> None:
        loggers.check(request.config.log)
        self._given = sorted(request.given)
        self._continuing = continuing
        saved = RunFolder(path).settings() if continuing else {}
        available = find_devices(request.config.devices, saved.get("devices"))
        cache.enable_cache()
        self._root = RunFolder(path, writes=cluster.is_primary())
        self._parent = request.config.init.run and RunFolder(request.config.init.run)
        self._source = source = factory or request.config.environment
        self._env = registry.make(source, request.env_settings, request.config.conventions)
        try:
            plan = planning.plan(request, self._env, available, saved, jax.process_count())
            self._algorithm, self.settings, self._together = plan.algorithm, plan.settings, plan.vectorised
            self.config = self._algorithm.config
            if continuing:
                self._check_continuation()
            self._collector = collector_for(self._env, source, self.config, self._algorithm.policy)
        except BaseException:
            self._env.close()
            raise

    def _check_continuation(self) -> None:
        self._root.point_out_changed_code()
        check_fit(self._root.spec(), self._env.spec, self.config.environment, own_units=True)
        # An environment, or a user's own algorithm, may have gained a setting since.
        own = ["env", "workers", *(["algo"] if imports.is_reference(self.config.algorithm) else [])]
        self._root.check_complete(self._root.settings(), syntax.without(self.settings, *own))

    def close(self) -> None:
        self._collector.close()
        self._env.close()

    def run(self, on_metrics: loggers.Listener | None = None) -> None:
        with compiling.numerics(self.config):
            self._run(on_metrics)

    def _run(self, on_metrics: loggers.Listener | None) -> None:
        journals = self._journals()
        pending = [journal for journal in journals if not is_complete(journal.folder, self.config)]
        trainer = Trainer(self._algorithm, self._collector)
        if self._parent and any(not checkpoint_steps(journal.folder.path) for journal in pending):
            trainer.borrowed = borrowing.borrow(
                self._parent, self.config.init.checkpoint, self._env.spec, trainer.weights
            )
        devices, seeds = self.settings["devices"], len(pending) if self._together else 1
        memory.check_experience(self._algorithm, trainer.weights, trainer.compiled, devices, seeds)
        shapes = trainer.shapes()
        memory.check_state(shapes, snapshot.rings(shapes), devices, seeds)

        failures, folders = [], self._folders(journals, pending)
        with contextlib.ExitStack() as stack, StopRequest() as stop:
            cluster.wait_for_all()  # Every process has looked at the folder before any changes it.
            for folder in folders:
                stack.enter_context(folder.locked())
                self._check(folder)
            for journal in () if self._together else pending[1:]:
                resuming.check_resumable(journal, trainer)
            say(
                f"Training {self.config.algorithm} on {self.config.environment} in {self._root.path}, "
                f"on {self.settings['devices']} device(s)."
            )
            for notice in self._notices():
                say(notice)
            write = functools.cache(lambda: self._write(folders))
            # Several processes can stop only where they agree to, which is between chunks.
            poll = stop.check if jax.process_count() == 1 else lambda: None
            random_play = start_audit(self._env, self._source, self.config)
            evaluator = Evaluator.of(
                self._collector, self.config, self._algorithm.rollout, random_play.audit, poll=poll
            )
            untried = self._collector if isinstance(self._collector, CompiledCollector) else None
            for cohort in [pending] if self._together else [[journal] for journal in pending]:
                for group, states in resuming.starting_groups(cohort, trainer):
                    shared = math.gcd(devices, len(group)) if self._together else devices
                    trainer.load(placement.Placement(shared, len(group)), states)
                    states.clear()  # The trainer has its own copy, and a replay buffer is large.
                    for journal in group:
                        journal.start_clock()
                    if untried:  # Meanwhile the training program compiles.
                        random_play.in_jax(untried, evaluator.behaviour(next(iter(trainer.policies()[0].values()))))
                        untried = None
                    self._warn_if_cancelled(random_play.audit)
                    failures += _train_group(trainer, evaluator, group, stop, write, on_metrics)
            if failures:
                raise TrainingError("\n".join(f"{error} {_what_stays(journal.folder)}" for journal, error in failures))
            if len(journals) > 1 and self._root.writes:
                write()
                self._root.write_summary(_pooled([journal.folder.summary() for journal in journals]))
            cluster.wait_for_all()

    def _notices(self) -> Iterator[str]:
        yield from images.notices(Architecture.of(self.config), self._env.spec.observation)
        yield from contract.misspelt_methods(type(self._algorithm))
        if self.config.algo.applies_to(type(self._algorithm)):
            yield from self.config.algo.notices(self.config)

    def _warn_if_cancelled(self, audit: Audit) -> None:
        if "env.team_reward" in self._given and self._env.team_reward and not audit.largest_reward:
            audit.warn(
                "team", "env.team_reward has given only zeros so far. It cancels rewards that oppose each other."
            )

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

    def _folders(self, journals: list[Journal], pending: list[Journal]) -> dict[RunFolder, dict[str, Any]]:
        """Those that will be written to, each with its settings."""
        folders = {self._root: self.settings}
        for journal in pending if len(journals) > 1 else ():
            own = {"seed": journal.config.seed, "num_seeds": 1, "devices": journal.config.devices}
            folders[journal.folder] = self.settings | own
        return folders

    def _check(self, folder: RunFolder) -> None:
        if self._continuing and folder.exists():
            folder.metrics()  # A damaged log is refused.
        elif folder.writes:
            folder.check_free()

    def _write(self, folders: dict[RunFolder, dict[str, Any]]) -> None:
        """Creates the folders, or brings their settings up to date. Nothing is refused after this."""
        provenance = {
            "created": datetime.now(UTC).isoformat(),
            "given": self._given,
            "versions": {"python": platform.python_version()} | {name: metadata.version(name) for name in _PACKAGES},
            "devices": [
                f"{device.platform}:{device.device_kind}" for device in jax.devices()[: self.settings["devices"]]
            ],
        }
        for folder, settings in folders.items():
            if self._continuing and folder.exists():
                folder.reopen()
                folder.write_settings(settings)
            elif folder.writes:
                folder.create(settings, self._env.spec, provenance)


def _train_group(
    trainer: Trainer,
    evaluator: Evaluator,
    group: list[Journal],
    stop: StopRequest,
    write_folders: Callable[[], None],
    on_metrics: loggers.Listener | None,
) -> list[tuple[Journal, Diverged]]:
    """Trains the seeds that `trainer` has loaded, and returns those that failed."""
    start = group[0].progress.step
    for journal in group if start else ():
        restarting = " A Python environment's state is not saved, so its episodes start again."
        say(f"Resuming {journal.folder.path} from step {start:,}.{restarting * (not trainer.compiled)}")
    with contextlib.ExitStack() as logging:

        def begin() -> None:
            cluster.wait_for_all()  # Every process has read its checkpoint before any is removed.
            write_folders()
            for journal in group:
                logging.enter_context(journal.opened(start, on_metrics))
            cluster.wait_for_all()

        return Loop(trainer, evaluator, group, stop, begin).run()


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
