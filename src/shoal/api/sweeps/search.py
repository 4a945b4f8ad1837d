"""A search: points spread evenly, and then those that Optuna's TPE proposes (Bergstra et al. 2011).

Trials no better than the median stop early (Golovin et al. 2017). The sweep's own record is the truth, and the study
is made from it, so a kill can neither lose a trial nor repeat one.
"""

import contextlib
import importlib.util
import itertools
import math
import sqlite3
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shoal.api.sweeps import points as spaces
from shoal.api.sweeps.points import Points
from shoal.api.sweeps.runner import Batch, Runner
from shoal.settings import syntax
from shoal.settings.axes import Axis, Choices
from shoal.settings.sections import Config
from shoal.storage.sweeps import Sweep, Trial, Values, mean_score
from shoal.support.errors import UsageError
from shoal.training.loop import next_multiple

AT_ONCE = 8
_FEWEST_SPREAD = 16
_FEWEST_TO_JUDGE = 4
_RUNGS = (0.25, 0.5)
"""The shares of the budget at which trials are judged."""


def starting_points(sweep: Sweep, points: Points) -> list[Values]:
    if not importlib.util.find_spec("optuna"):
        raise UsageError("--trials needs the package 'optuna'. In shoal's checkout, run: pip install '.[search]'")
    if (size := math.prod(map(len, sweep.vary.values()))) < sweep.count:
        raise UsageError(f"These values make only {size} points. Leave out --trials {sweep.count} to try them all.")
    return _new(sweep, _evenly(sweep, points.first_request().config.seed))


def _evenly(sweep: Sweep, seed: int) -> Iterator[Values]:
    yield from spaces.spread(sweep, 2048, seed)
    rng = np.random.default_rng(seed)
    while True:  # A list's last few combinations may not be among those.
        yield spaces.at(sweep, rng.random(len(sweep.vary)))


def _new(sweep: Sweep, candidates: Iterator[Values]) -> list[Values]:
    """The next few that have not been tried."""
    tried, found = {syntax.as_words(trial.values) for trial in sweep.trials}, list[Values]()
    while len(found) < min(AT_ONCE, sweep.count - len(sweep.trials)):
        if syntax.as_words(values := next(candidates)) not in tried:
            tried.add(syntax.as_words(values))
            found.append(values)
    return found


def carry_out(runner: Runner) -> None:
    while True:
        for trials in runner.batches():
            with runner.guarding(trials):
                _train(runner, Batch(runner, trials))
        with _quiet_optuna():
            _store(runner)
            if len(runner.sweep.trials) >= runner.sweep.count:
                return
            _add_trials(runner)


def _train(runner: Runner, batch: Batch) -> None:
    with batch.holding():
        for step in [*_rungs(batch.job.config), None]:
            if batch.waiting():
                batch.train(step)
                if step:
                    _stop_the_poor(runner, batch.waiting(), step)
                batch.commit()


def _rungs(config: Config) -> list[int]:
    """Steps at which there is an evaluation."""
    steps = {next_multiple(math.ceil(share * config.steps) - 1, config.eval.every) for share in _RUNGS}
    return sorted(step for step in steps if step < config.steps)


def _stop_the_poor(runner: Runner, trials: list[Trial], step: int) -> None:
    """Those no better than the median of all that have come this far. One that ties with the best goes on."""
    arrived = [trial for trial in runner.sweep.trials if trial.status != "failed" and (trial.step or 0) >= step]
    scores = {trial.number: mean_score(runner.curves(trial), step) for trial in arrived}
    if len(scores) >= _FEWEST_TO_JUDGE:
        median, best = statistics.median(scores.values()), max(scores.values())
        for trial in trials:
            if scores[trial.number] <= median and scores[trial.number] < best:
                trial.status, trial.cause = "stopped", f"No better than the median, {median:.4g}, at step {step:,}."


def _add_trials(runner: Runner) -> None:
    sweep, seed = runner.sweep, runner.sweep.resolved["seed"]
    informed = len(sweep.trials) >= max(_FEWEST_SPREAD, sweep.count // 3)
    proposed = itertools.islice(_proposals(sweep, seed), 8 * AT_ONCE * informed)
    new = _new(sweep, itertools.chain(proposed, _evenly(sweep, seed)))
    trials, valid, plans = [Trial(number, values) for number, values in enumerate(new, len(sweep.trials))], [], []
    for trial in trials:
        try:
            plans.append(runner.points.plan(trial.values))
            valid.append(trial)
        except UsageError as error:
            runner.fail(trial, str(error))
    runner.points.assign_batches(valid, plans)
    sweep.trials += trials
    runner.save()


def _proposals(sweep: Sweep, seed: int) -> Iterator[Values]:
    import optuna

    # The constant liar counts a proposal as poor while it waits, so that a batch does not crowd one spot.
    own_seed = int(np.random.SeedSequence([seed, len(sweep.trials)]).generate_state(1)[0])
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, constant_liar=True, seed=own_seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials([_as_optuna(sweep, trial, failed="PRUNED") for trial in sweep.trials])  # It ignores failures.
    while True:
        proposed = study.ask(_distributions(sweep)).params
        yield {key: _from_optuna(axis, proposed[key]) for key, axis in sweep.vary.items()}


def _distributions(sweep: Sweep) -> dict[str, Any]:
    from optuna import distributions

    def of(axis: Axis) -> Any:
        if isinstance(axis, Choices):
            return distributions.CategoricalDistribution(list(map(syntax.show, axis.values)))
        kind: Any = distributions.IntDistribution if axis.whole else distributions.FloatDistribution
        return kind(axis.low, axis.high, log=axis.log)

    return {key: of(axis) for key, axis in sweep.vary.items()}


def _from_optuna(axis: Axis, value: Any) -> Any:
    if isinstance(axis, Choices):
        return next(choice for choice in axis.values if syntax.show(choice) == value)
    return axis.nearest(value)


def _as_optuna(sweep: Sweep, trial: Trial, failed: str) -> Any:
    import optuna

    state = failed if trial.score is None else "COMPLETE" if trial.status == "done" else "PRUNED"
    listed = {key: syntax.show(trial.values[key]) for key, axis in sweep.vary.items() if isinstance(axis, Choices)}
    return optuna.trial.create_trial(
        state=optuna.trial.TrialState[state],
        value=trial.score,
        params=trial.values | listed,
        distributions=_distributions(sweep),
        intermediate_values={} if trial.score is None else {trial.step or 0: trial.score},
        user_attrs={"cause": trial.cause} if trial.cause else {},
    )


def _store(runner: Runner) -> None:
    """Adds the trials that have ended to the study on disk, for Optuna's own tools."""
    path = runner.folder.path / "optuna.db"
    if not path.exists():  # A database that a kill left half made could never be opened.
        partial = path.with_name(".optuna.db.tmp")
        for leftover in path.parent.glob(f"{partial.name}*"):
            leftover.unlink()
        with _study_in(partial):
            pass
        partial.rename(path)
    with _study_in(path) as study:
        stored = len(study.get_trials(deepcopy=False))
        study.add_trials([_as_optuna(runner.sweep, trial, failed="FAIL") for trial in runner.sweep.trials[stored:]])


@contextlib.contextmanager
def _study_in(path: Path) -> Iterator[Any]:
    import optuna

    # Not every path can be written in a URL.
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": lambda: sqlite3.connect(path)})
    try:
        yield optuna.create_study(storage=storage, study_name="sweep", direction="maximize", load_if_exists=True)
    finally:
        storage.remove_session()
        storage.engine.dispose()


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
