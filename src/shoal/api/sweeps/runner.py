"""Trains a sweep's trials a batch at a time, and keeps the account of them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax

from shoal.analysis import sweep_page
from shoal.api.jobs.job import Job
from shoal.api.jobs.runs import Run
from shoal.api.requests import Request
from shoal.api.sweeps.display import SweepDisplay
from shoal.api.sweeps.points import Points
from shoal.storage.log import Line
from shoal.storage.loggers import Listener
from shoal.storage.run import RunFolder
from shoal.storage.sweeps import Curve, Sweep, SweepFolder, Trial, mean_score
from shoal.support.console import say
from shoal.support.errors import NotSaved, TrainingError, UsageError, describe
from shoal.training.playing.evaluation import as_json


class Runner:
    """Close it afterwards. Nothing is written until a trial has run its first iteration."""

    def __init__(self, sweep: Sweep, folder: SweepFolder, points: Points, on_metrics: Listener | None) -> None:
        self.sweep, self.folder, self.points, self._on_metrics = sweep, folder, points, on_metrics
        self.display = SweepDisplay(sweep)
        self._job: Job | None = None
        self._job_suits: Any = None
        self._noticed: set[str] = set()

    def close(self) -> None:
        if self._job:
            self._job.close()
            self._job = None

    def save(self) -> None:
        self.folder.save(self.sweep)
        for name, content in sweep_page.spreadsheets(self.sweep).items():
            self.folder.write(name, content)

    def create(self) -> None:
        if not self.folder.exists():
            self.save()

    def curves(self, trial: Trial) -> list[Curve]:
        return self.folder.curves(trial.name, self.sweep.metric)

    def request(self, trial: Trial) -> Request:
        values, shared = self.sweep.values_now(trial), self.sweep.resolved
        if self.sweep.method == "pbt":  # Members copy each other, so no report may pool them as independent seeds.
            label = f"{shared['label'] or shared['algorithm']} (member {trial.number} of a population)"
            values = values | {"seed": shared["seed"] + trial.number, "label": label}
        return self.points.request(values)

    def job(self, request: Request, name: str, company: bool) -> Job:
        """One that can train the run called `name`. If the last one can, nothing is traced or compiled again."""
        plan, folder = self.points.plan_of(request, company), RunFolder(self.folder.path / name)
        saved = {"devices": folder.settings()["devices"]} if folder.exists() and not plan.vectorised else {}
        suits = self.points.kind(plan), plan.vectorised, saved.get("devices", plan.devices)
        if self._job is None or suits != self._job_suits:
            self.close()
            self._job, self._job_suits = Job(request, saved, self.points.factory, company, self.points.opponents), suits
            for notice in set(self._job.notices()) - self._noticed:
                self._noticed.add(notice)
                say(notice)
        if folder.exists():
            self._job.check_continuation(folder)
        return self._job

    def run(self, job: Job, request: Request, name: str, trial: int | None) -> Run:
        plan = job.plan_for(request)

        def listener(line: Line) -> None:
            self.display.evaluated(trial, plan.algorithm.config, line)
            if self._on_metrics:
                self._on_metrics({"trial": trial} | line)

        return Run(plan, request.given, self.folder.path / name, True, listener)

    def batches(self) -> Iterator[list[Trial]]:
        """Those with a trial that is still to train."""
        for number in sorted({trial.batch for trial in self.sweep.waiting()}):
            yield [trial for trial in self.sweep.trials if trial.batch == number]

    @contextlib.contextmanager
    def guarding(self, trials: list[Trial]) -> Iterator[None]:
        """A fault that only these trials have ends them, and the sweep goes on."""
        try:
            yield
        except NotSaved:
            raise
        except (UsageError, TrainingError, jax.errors.JaxRuntimeError) as error:
            # A mistake before any training, or in a folder that holds work, is the user's to mend first.
            begun = any(RunFolder(self.folder.path / trial.name).exists() for trial in trials)
            if isinstance(error, UsageError) and (begun or not self.folder.exists()):
                raise
            self.close()
            for trial in (trial for trial in trials if trial.status == "waiting"):
                self.fail(trial, describe(error) if isinstance(error, jax.errors.JaxRuntimeError) else str(error))
            self.save()

    def fail(self, trial: Trial, cause: str) -> None:
        trial.status, trial.cause, trial.score = "failed", cause, None
        say(f"{trial.name} failed: {cause}")


class Batch:
    """Trials that share a program. Train them inside `holding`, which locks their folders."""

    def __init__(self, runner: Runner, trials: list[Trial]) -> None:
        self._runner, self._trials = runner, trials
        first = self.waiting()[0]
        self.job = runner.job(runner.request(first), first.name, company=len(trials) > 1)
        self.runs: dict[int, Run] = {}
        self.renew(self.waiting())

    def waiting(self) -> list[Trial]:
        return [trial for trial in self._trials if trial.status == "waiting"]

    def renew(self, trials: list[Trial]) -> None:
        """Takes up their present values."""
        for trial in trials:
            self.runs[trial.number] = self._runner.run(self.job, self._runner.request(trial), trial.name, trial.number)

    def holding(self) -> contextlib.AbstractContextManager[None]:
        return self.job.holding(list(self.runs.values()))

    def train(self, until: int | None = None) -> None:
        """Those that are waiting. Follow it with `commit`, after whatever is decided from the scores."""
        runner, trials = self._runner, self.waiting()
        runs = [self.runs[trial.number] for trial in trials]
        failures = self.job.train(runs, until, shown=False, before_writing=runner.create)
        runner.create()
        for trial, run in zip(trials, runs, strict=True):
            run.write()
            curves = runner.curves(trial)
            trial.step = min(curve[-1][0] for curve in curves) if all(curves) else None
            trial.score = as_json(mean_score(curves, until or math.inf))
            if failed := [journal for journal in run.journals if journal in failures]:
                seed = f"Seed {failed[0].config.seed}: " * (len(run.journals) > 1)
                runner.fail(trial, f"{seed}{failures[failed[0]]}")
            elif not run.pending():
                trial.status, trial.score = "done", as_json(mean_score(curves))

    def commit(self) -> None:
        self._runner.save()
        self._runner.display.show()
        self.job.stop.check()
