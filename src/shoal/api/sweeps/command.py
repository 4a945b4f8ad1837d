"""`sweep`: from what the user asked for to a checked sweep, and from a finished one to its result."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shoal.analysis import pages, sweep_page
from shoal.api import requests, results
from shoal.api.results import Result
from shoal.api.sweeps import grid, pbt, search, winner
from shoal.api.sweeps.points import Points
from shoal.api.sweeps.runner import Runner
from shoal.api.trust import named_code, require_trust
from shoal.envs.registry import Source
from shoal.settings import axes, schema, syntax
from shoal.storage.loggers import Listener
from shoal.storage.run import RunFolder
from shoal.storage.sweeps import Sweep, SweepFolder, Trial
from shoal.support import imports
from shoal.support.console import say
from shoal.support.errors import TrainingError, UsageError

_METHODS = {"grid": grid, "search": search, "pbt": pbt}
_MOST_FRESH_SEEDS = 128


@dataclass(frozen=True)
class SweepResult(Result):
    """What `sweep` returns, and `resume` for a sweep.

    Args:
        path: The sweep's folder.
        metrics: Every trial's lines, each with its `trial`.
        summary: Of the winner: its `trial`, its `values`, and its `score`. That is the mean of `fresh_scores`, one for
            each of the `fresh_seeds`, or `None` if one failed. Without any, it is `on_fresh_episodes`, the score of the
            trial's own best policy. `when_chosen` is the score that it won with, which flatters it.
        seeds: Empty.
        trials: The rows of `trials.csv`.

    Example:
        >>> shoal.SweepResult(run, [], {"trial": 0, "score": 1.0}).summary["score"]
        1.0
    """

    trials: list[dict[str, Any]] = field(default_factory=list)


def sweep(
    algorithm: str | type | None = None,
    env: Source | None = None,
    settings: Mapping[str, Any] | None = None,
    vary: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    trials: int | None = None,
    pbt: int | None = None,
    fresh_seeds: int = 3,
    config: str | Path | None = None,
    resume: bool = False,
    on_metrics: Listener | None = None,
    trust: bool = False,
) -> SweepResult:
    """Tries many settings, each in a run folder of its own, and scores the best on fresh seeds.

    Args:
        algorithm: As for `train`.
        env: Likewise.
        settings: Those that every trial has.
        vary: For each dotted key, a list of values, or a range as text: `"0.9..0.99"` or `"log:1e-4..1e-2"`. Without
            `trials` or `pbt`, every combination is trained.
        out: The sweep's folder. By default, a new one under `runs/`.
        trials: Search with this many, and stop poor ones early. It needs the `search` extra.
        pbt: Train a population of this many, whose worst members copy its best at each evaluation.
        fresh_seeds: How many times to train the winner again, for its score.
        config: A YAML file of settings. `settings` and `vary` win over it.
        resume: The same call starts the sweep, continues it, or finds it complete. `trials` may have grown.
        on_metrics: Is given each line of metrics, with its `seed` and `trial`. The winner's fresh seeds have `None`.
        trust: Import the code that `config` names, if that is in a run's or a sweep's folder.

    Returns:
        The folder, each trial's score, and the winner.

    Example:
        >>> settings = {"steps": 1, "eval.episodes": 2}
        >>> result = shoal.sweep("es", "gymnax/CartPole-v1", settings, {"algo.sigma": [0.1, 0.5]}, fresh_seeds=0)
        >>> [trial["algo.sigma"] for trial in result.trials]
        [0.1, 0.5]
    """
    imports.refuse_while_importing()
    imports.forget_edited()
    if resume and out is None:
        raise UsageError("--resume needs --out, to know which sweep to continue.")
    varied = _axes(vary or {}, syntax.flatten(settings or {}))
    given = syntax.without(requests.gather(algorithm, env, settings, config, trust), *varied)
    asked = Sweep(
        *_method(trials, pbt), _count("--fresh-seeds", fresh_seeds, 0, _MOST_FRESH_SEEDS), _anywhere(given), varied
    )
    factory = env if callable(env) and "environment" not in varied else None
    first = Points(asked, factory).first_request()
    for key, axis in varied.items():
        if isinstance(axis, axes.Range) and schema.is_float(first.kind.Settings, key):
            varied[key] = axis.with_fractions()
    path = (
        Path(out) if out is not None else results.new_path(f"sweep-{first.config.algorithm}", first.config.environment)
    )
    folder = SweepFolder(path)
    if resume and folder.exists():
        stored = folder.load()
        changes = _changes(stored, asked, folder)
        return _continue(stored, path, changes, factory, on_metrics)
    folder.check_free()
    points = Points(asked, factory)
    _begin(asked, points)
    return _carry_out(asked, folder, path, points, on_metrics)


def resume_sweep(
    path: Path, changes: dict[str, Any], env: Source | None, on_metrics: Listener | None, trust: bool
) -> SweepResult:
    imports.forget_edited()
    stored = SweepFolder(path).load()
    for key in syntax.without(changes, *results.MAY_CHANGE):
        raise UsageError(
            f"{key} cannot change when a sweep is resumed. To extend a trial: shoal resume {path}/trial-0 steps=N"
        )
    listed = [{key: value} for key, axis in stored.vary.items() for value in axis.extremes]
    taken = [trial.values for trial in stored.trials]
    for settings in (stored.given, stored.resolved, *listed, *taken):
        require_trust(syntax.without(syntax.flatten(settings), *["environment"] * bool(env)), path, trust)
    if isinstance(env, str):
        stored.given |= _anywhere({"environment": env})
        stored.resolved["environment"] = stored.given["environment"]
    return _continue(stored, path, changes, env if callable(env) else None, on_metrics)


def _count(flag: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
        raise UsageError(f"{flag} must be a whole number from {least} to {most:,}, not {value}.")
    return int(value)


def _method(trials: int | None, members: int | None) -> tuple[Any, int]:
    if trials is not None and members is not None:
        raise UsageError("--trials searches, and --pbt trains a population. Give only one.")
    if members is not None:
        return "pbt", _count("--pbt", members, 2, pbt.MOST_MEMBERS)
    return ("grid", 0) if trials is None else ("search", _count("--trials", trials, 1, grid.MOST_TRIALS))


def _axes(vary: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, axes.Axis]:
    if not vary:
        raise UsageError("Say what to vary, as in: --vary algo.lr=[1e-3,3e-3]")
    found = {}
    for key, values in syntax.flatten(vary).items():
        if key in fixed:
            raise UsageError(f"{key} is both set and varied. Keep one.")
        if key in ("devices", "eval.metric"):
            raise UsageError(f"{key} cannot be varied, since it must be the same for all trials.")
        if isinstance(values, Iterable) and not isinstance(values, str):
            values = [requests.storable(key, value) for value in values]
        axis = axes.read(key, values)
        if isinstance(axis, axes.Choices):
            axis = axes.Choices(tuple(_anywhere({key: value})[key] for value in axis.values))
        found[key] = axis
    return found


def _anywhere(settings: dict[str, Any]) -> dict[str, Any]:
    """With paths that hold in any working folder."""
    paths = {key: imports.absolute(reference) for key, reference in named_code(settings).items()}
    parent = {"init.run": str(Path(settings["init.run"]).absolute())} if settings.get("init.run") else {}
    return settings | paths | parent


def _begin(sweep: Sweep, points: Points) -> None:
    """Checks everything that can be checked, and lists the first trials."""
    starting = _METHODS[sweep.method].starting_points(sweep, points)
    plans = [points.plan(values) for values in starting]
    if sweep.method != "grid":
        points.check_limits(starting[0])
    points.check_comparable(plans)
    for key in sweep.vary:
        if any(f"schedule.{key}" in plan.settings for plan in plans) and key.startswith("algo."):
            raise UsageError(f"Varying {key} has no effect, because schedule.{key} replaces it. Keep one.")
    trials = [Trial(number, values) for number, values in enumerate(starting)]
    points.assign_batches(trials, plans)
    if sweep.method == "pbt" and any(trial.batch for trial in trials):
        raise UsageError("The algorithm derives other settings from these, so its members could not copy each other.")
    sweep.resolved, sweep.trials = plans[0].settings, trials


def _changes(stored: Sweep, asked: Sweep, folder: SweepFolder) -> dict[str, Any]:
    """Those that a repeated command may make. Any other is refused."""

    def identity(sweep: Sweep) -> dict[str, str]:
        fixed = syntax.without(sweep.given, *results.MAY_CHANGE)
        flags = {"the method": sweep.method, "--fresh-seeds": sweep.fresh_seeds}
        varied = {f"--vary {key}": str(axis) for key, axis in sweep.vary.items()}
        return {
            key: "a Python object" if imports.is_unnamed(value) else syntax.show(value)
            for key, value in (fixed | flags).items()
        } | varied

    then, now = identity(stored), identity(asked)
    changed = [f"{key} was {then.get(key, 'not given')}" for key in then | now if then.get(key) != now.get(key)]
    if asked.count < stored.count * (asked.method != "grid") or (asked.method == "pbt" and asked.count > stored.count):
        changed.append(f"it has {stored.count} trials")
    if changed:
        raise UsageError(f"{folder.path} was started otherwise: {'; '.join(changed)}. Choose another --out.")
    if asked.count > stored.count:
        search.starting_points(asked, Points(asked, None))
        stored.count, stored.winner = asked.count, None
    return {
        key: value for key, value in asked.given.items() if key not in syntax.without(asked.given, *results.MAY_CHANGE)
    }


def _continue(
    sweep: Sweep, path: Path, changes: dict[str, Any], factory: Source | None, on_metrics: Listener | None
) -> SweepResult:
    folder = SweepFolder(path)
    if sweep.winner and all((folder.path / name).exists() for name in ("best.yaml", "report.html", "trials.csv")):
        say(f"{folder.path} is already complete.")
        return _result(sweep, folder, path)
    sweep.winner = None
    if len(sweep.trials) == sweep.count and all(trial.status == "failed" for trial in sweep.trials):
        sweep.trials = [dataclasses.replace(trial, status="waiting", cause=None) for trial in sweep.trials]
    sweep.given |= changes
    points = Points(sweep, factory)
    points.keep_defaults()
    return _carry_out(sweep, folder, path, points, on_metrics)


def _carry_out(
    sweep: Sweep, folder: SweepFolder, path: Path, points: Points, on_metrics: Listener | None
) -> SweepResult:
    if sweep.method != "grid" and not points.first_request().config.checkpoint.replay:
        raise UsageError("Trials pause in their checkpoints, where checkpoint.replay=false would empty their replay.")
    continuing = folder.exists()
    with RunFolder(folder.path).locked(), contextlib.closing(Runner(sweep, folder, points, on_metrics)) as runner:
        if not continuing:
            folder.check_free()  # Another process may have been quicker.
        say(f"{sweep_page.title(sweep)}, in {folder.path}.")
        with runner.display:
            _METHODS[sweep.method].carry_out(runner)
            best = winner.choose(runner)
            sweep.winner = winner.confirm(runner, best) if best else None
        with pages.style():
            page = folder.path / "report.html"
            drawn, _ = pages.render(page, sweep_page.title(sweep), [], sweep_page.sections(sweep, folder), None)
        folder.write(page.name, drawn[-1][1])
        runner.save()
    if not sweep.winner:
        cause = next((trial.cause for trial in sweep.trials if trial.status == "failed"), "")
        raise TrainingError(f"No trial ended with a score. {folder.path / 'trials.csv'} says why. {cause}")
    return _result(sweep, folder, path)


def _result(sweep: Sweep, folder: SweepFolder, given: Path) -> SweepResult:
    assert sweep.winner
    path = given if given.absolute() == folder.path else folder.path
    runs = {
        trial.number: results.read(RunFolder(folder.path / trial.name), path / trial.name) for trial in sweep.trials
    }
    lines = [{"trial": number} | line for number, result in runs.items() for line in result.metrics]
    values = sweep.values_now(sweep.trials[sweep.winner["trial"]])
    return SweepResult(path, lines, {"metric": sweep.metric, "values": values} | sweep.winner, (), sweep.rows())
