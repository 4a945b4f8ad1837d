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
from shoal.storage import files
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
    """Brings the study on disk up to date. It is changed in memory and replaced whole, so no accident can damage it."""
    import optuna

    path, trials = folder / "optuna.db", [_as_optuna(sweep, trial, failed="FAIL") for trial in sweep.trials]
    with _in_memory(path) as (database, storage):
        options: dict[str, Any] = {"storage": storage, "study_name": "sweep"}
        study = optuna.create_study(direction="maximize", load_if_exists=True, **options)
        stored = _outcomes(study.get_trials(deepcopy=False))
        if stored == _outcomes(trials):
            return
        if stored != _outcomes(trials[: len(stored)]):  # A trial was tried again, and Optuna never changes one.
            optuna.delete_study(**options)
            study, stored = optuna.create_study(direction="maximize", **options), []
        study.add_trials(trials[len(stored) :])
        _replace(path, database)


def _outcomes(trials: list[Any]) -> list[tuple[Any, float | None]]:
    return [(trial.state, trial.value) for trial in trials]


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
def _in_memory(path: Path) -> Iterator[tuple[sqlite3.Connection, Any]]:
    """A copy of the database at `path`, and Optuna's view of it. It is empty if that is missing or unreadable."""
    import optuna

    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        if path.exists():
            with contextlib.suppress(sqlite3.DatabaseError), contextlib.closing(sqlite3.connect(path)) as stored:
                stored.backup(database)
        storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": lambda: database})
        try:
            yield database, storage
        finally:
            storage.remove_session()
            storage.engine.dispose()


def _replace(path: Path, database: sqlite3.Connection) -> None:
    partial = path.with_name(f".{path.name}.tmp")
    for leftover in path.parent.glob(f"{partial.name}*"):
        leftover.unlink()
    try:
        with contextlib.closing(sqlite3.connect(partial)) as copy:
            database.backup(copy)
    except sqlite3.OperationalError as error:
        partial.unlink(missing_ok=True)
        raise files.not_saved(path, error) from error
    partial.replace(path)
