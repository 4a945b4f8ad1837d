"""A search as an Optuna study: in memory to propose points, and on disk for Optuna's own tools."""

import contextlib
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shoal.settings import syntax
from shoal.settings.axes import Axis, Choices
from shoal.storage.sweeps import Sweep, Trial, Values


def proposals(sweep: Sweep, seed: int) -> Iterator[Values]:
    import optuna

    # The constant liar counts a proposal as poor while it waits, so that a batch does not crowd one spot.
    own_seed = int(np.random.SeedSequence([seed, len(sweep.trials)]).generate_state(1)[0])
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, constant_liar=True, seed=own_seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials([_as_optuna(sweep, trial, failed="PRUNED") for trial in sweep.trials])  # It ignores failures.
    while True:
        proposed = study.ask(_distributions(sweep)).params
        yield {key: _from_optuna(axis, proposed[key]) for key, axis in sweep.vary.items()}


def store(sweep: Sweep, folder: Path) -> None:
    """Adds the trials that have ended to the study on disk."""
    path = folder / "optuna.db"
    if not path.exists():  # A database that a kill left half made could never be opened.
        partial = path.with_name(".optuna.db.tmp")
        for leftover in path.parent.glob(f"{partial.name}*"):
            leftover.unlink()
        with _study_in(partial):
            pass
        partial.rename(path)
    with _study_in(path) as study:
        stored = len(study.get_trials(deepcopy=False))
        study.add_trials([_as_optuna(sweep, trial, failed="FAIL") for trial in sweep.trials[stored:]])


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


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
