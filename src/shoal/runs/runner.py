"""What it takes to train runs of one structure: their environments, devices and compiled programs."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax

from shoal.analysis import curves
from shoal.contracts.types import Weights
from shoal.envs.registry import Source
from shoal.networks import images
from shoal.networks.architecture import Architecture
from shoal.policies.opponents import Opponents
from shoal.runs import cohorts, planning
from shoal.runs.run import Run
from shoal.runs.staging import Staged
from shoal.runs.tracking import snapshot
from shoal.runs.tracking.journal import Journal
from shoal.settings import rosters, schedules, schema, syntax
from shoal.settings.algo import DECAY_HORIZONS
from shoal.setup import suitability
from shoal.setup.environments import check_fit, collector_for, start_audit
from shoal.setup.random_play import RandomPlay, check_descriptors
from shoal.setup.requests import Request
from shoal.setup.warm_start import Parent
from shoal.storage import loggers
from shoal.storage.run import RunFolder, checkpoint_steps
from shoal.support import imports
from shoal.support.console import say
from shoal.support.errors import TooLarge
from shoal.teams import building
from shoal.training import contract
from shoal.training.machine import cluster, memory
from shoal.training.machine.devices import find_devices
from shoal.training.machine.placement import Placement
from shoal.training.machine.signals import StopRequest
from shoal.training.playing import compiled_collector
from shoal.training.playing.collector import Collector
from shoal.training.playing.compiled_collector import CompiledCollector
from shoal.training.playing.evaluation import Evaluator
from shoal.training.programs import cache, compiling
from shoal.training.trainer import Trainer


class Job:
    """Making one checks everything that can be checked, and writes nothing. Close it afterwards."""

    def __init__(
        self,
        request: Request,
        saved: Mapping[str, Any] = {},
        factory: Source | None = None,
        company: bool = False,
        opponents: Opponents | None = None,
    ) -> None:
        """A resumed run has the settings `saved`. In `company`, runs that differ only in numbers train together."""
        loggers.check(request.config.log)
        available = find_devices(request.config.devices, saved.get("devices"))
        cache.enable_cache()
        self._given, self._source = request.given, factory or request.config.environment
        self._parent: Parent | None = None
        self.stop, self._opponents = StopRequest(), opponents or Opponents()
        self._staged = Staged(request, self._source)
        self._env, self._evaluated = self._staged.plain, self._staged.evaluated.env
        self._circumstances = available, saved, jax.process_count(), company or request.config.num_seeds > 1
        try:
            self.plan = self.plan_for(request)
            self._algorithm, self.config = self.plan.algorithm, self.plan.algorithm.config
            moving = schedules.of_section(self.config.schedule, "algo")
            suitability.check_changeable(self._algorithm, moving.keys() - DECAY_HORIZONS.keys())
            check_descriptors(self._env, self._algorithm.rollout)
            shown = building.shown(self._algorithm)
            self._collector = collector_for(self._evaluated, self._source, schema.for_evaluation(self.config), shown)
            self._stages = self._stage_collectors() or {0: self._training_collector()}
        except BaseException:
            self._env.close()
            raise
        self._most_together = math.inf if self.plan.vectorised else 1
        self._untried = isinstance(self._collector, CompiledCollector)

    def plan_for(self, request: Request) -> planning.Plan:
        """Of any run that differs from the first only in what reaches the program as data."""
        return planning.plan(request, self._staged, *self._circumstances, self._opponents)

    def _training_collector(self) -> Collector:
        if self._algorithm.policy is building.shown(self._algorithm) and self._evaluated is self._env:
            return self._collector
        return collector_for(self._env, self._source, self.config, self._algorithm.policy)

    def _stage_collectors(self) -> dict[int, Collector]:
        collectors = {}
        for step, (config, env) in self._staged.stages.items():
            collectors[step] = collector_for(env, self._source, config, self._algorithm.policy)
            collectors[step].spec = self._algorithm.spec  # Whole episodes are padded to one length in every stage.
        return collectors

    def check_continuation(self, folder: RunFolder) -> None:
        folder.point_out_changed_code()
        check_fit(folder.spec(), self._env.spec, self.config.environment, own_units=True)
        # An environment, or a user's own algorithm, may have gained a setting since.
        own = ["env", "schedule", "workers", *(["algo"] if imports.is_reference(self.config.algorithm) else [])]
        folder.check_complete(folder.settings(), syntax.without(self.plan.settings, *own))

    def close(self) -> None:
        self._close_collectors()
        self._env.close()

    def _close_collectors(self) -> None:
        """Python environments are built again when they are next needed."""
        for collector in {self._collector, *self._stages.values()}:
            collector.close()

    def notices(self) -> Iterator[str]:
        yield from images.notices(Architecture.of(self.config), self._env.spec.observation)
        kind = type(building.learner(self._algorithm))
        yield from [rosters.describe(self.config)] if self._algorithm.spec.teams else ()
        yield from contract.misspelt_methods(kind)
        yield from schedules.notices(self.config.schedule, self._given, self.config.steps)
        yield from self.config.algo.notices(self.config)

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self._algorithm, self._stages)

    @cached_property
    def _random_play(self) -> RandomPlay:
        teams = self._algorithm.spec.teams
        if self._evaluated is not self._env:  # Only for its refusals, since its warnings would be the same.
            start_audit(self._evaluated, self._source, schema.for_evaluation(self.config), teams, lambda _: None)
        return start_audit(self._env, self._source, self.config, teams)

    @cached_property
    def _evaluator(self) -> Evaluator:
        # Several processes can stop only where they agree to, which is between chunks.
        poll = self.stop.check if jax.process_count() == 1 else lambda: None
        return Evaluator.of(
            self._collector,
            self.config,
            self._algorithm.rollout,
            self._random_play.audit,
            poll=poll,
            scoring=building.scoring(self._algorithm),
        )

    @contextlib.contextmanager
    def holding(self, runs: Sequence[Run]) -> Iterator[None]:
        """Locks these runs' folders, and refuses now whatever would be refused when a seed's turn came."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(compiling.numerics(self.config))
            pending, trainer = [journal for run in runs for journal in run.pending()], self._trainer
            if (init := self.config.init).run and not self._parent and not all(map(_has_checkpoint, pending)):
                self._parent = Parent.find(str(init.run), init.checkpoint, init.checksum, runs[0].folder.path)
                trainer.borrowed = self._parent.borrow(self.plan.settings, self._env.spec, trainer.weights)
            self._check_memory(1)
            folders = [folder for run in runs for folder in run.folders()]
            stack.enter_context(self.stop)
            cluster.wait_for_all()  # Every process has looked at the folder before any changes it.
            for folder in folders:
                stack.enter_context(folder.locked())
            for run in runs:
                run.check()
            for journal in () if self.plan.vectorised else filter(_has_checkpoint, pending[1:]):
                cohorts.starting_state(journal, trainer)
            yield

    def _placement(self, seeds: int) -> Placement:
        return Placement.spread(seeds, self.plan.devices) if self.plan.vectorised else Placement(self.plan.devices, 1)

    def _check_memory(self, seeds: int) -> None:
        trainer, placement = self._trainer, self._placement(seeds)
        memory.check_experience(self._algorithm, trainer.weights, trainer.compiled, placement.devices, placement.seeds)
        memory.check_state(trainer.shapes(), snapshot.rings(trainer.shapes()), placement.devices, placement.seeds)

    def train(
        self,
        runs: Sequence[Run],
        until: int | None = None,
        shown: bool = True,
        before_writing: Callable[[], None] = lambda: None,
    ) -> cohorts.Failures:
        """Trains runs that are held, to their end or to the step `until`. As many as fit in memory train together."""

        def write_folders() -> None:
            before_writing()
            for run in runs:
                run.write(self._parent)

        driver = cohorts.Cohorts(self._trainer, self._evaluator, self.stop, self._while_compiling, write_folders, shown)
        waiting = [journal for run in runs for journal in run.journals]
        pending = {journal for run in runs for journal in run.pending()}
        failures: cohorts.Failures = {}
        while waiting:
            cohort = waiting[: int(min(len(waiting), self._most_together))]
            try:
                if len(cohort) > 1:
                    self._check_memory(len(cohort))
                failed = driver.train(cohort, pending, self._placement(len(cohort)), until)
            except TooLarge:
                if len(cohort) == 1:
                    raise
                self._most_together = math.ceil(len(cohort) / 2)
                say(f"{len(cohort)} runs do not fit in memory together, so {self._most_together} train at a time.")
                continue
            if failed:
                self._close_collectors()  # An environment may be broken, or a worker dead.
            failures, waiting = failures | failed, waiting[len(cohort) :]
        for run in runs:
            run.conclude()
        return failures

    def _while_compiling(self) -> None:
        if self._untried:
            assert isinstance(self._collector, CompiledCollector)
            weights: Weights = next(iter(self._trainer.policies()[0].values()))
            self._random_play.in_jax(self._collector, self._evaluator.behaviour(weights))
            self._untried = False
            if compiling.is_busy():
                curves.prepare()
        audit = self._random_play.audit
        if "env.team_reward" in self._given and self._env.team_reward and not audit.largest_reward:
            audit.warn(
                "team", "env.team_reward has given only zeros so far. It cancels rewards that oppose each other."
            )

    def copy_learner(self, source: Journal, target: Journal) -> None:
        """Between their newest checkpoints. The target keeps its own keys and counts, and its episodes restart."""
        learner, own = (cohorts.starting_state(journal, self._trainer) for journal in (source, target))
        environments = own.environments and compiled_collector.restarted(own.environments, own.environments)
        target.replace_state(
            own._replace(algorithm=learner.algorithm, environments=environments), self._trainer.weights
        )


def _has_checkpoint(journal: Journal) -> bool:
    return bool(checkpoint_steps(journal.folder.path))
