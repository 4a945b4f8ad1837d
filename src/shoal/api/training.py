"""`train` and `resume`: from what the user asked for to a job, and from a finished job to its result."""

import contextlib
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shoal.api import resolve
from shoal.api.environments import name_of
from shoal.api.job import Job, is_complete
from shoal.api.trust import require_trust
from shoal.envs.registry import Source
from shoal.settings import schema, syntax
from shoal.settings.sections import Config
from shoal.storage.loggers import Listener
from shoal.storage.run import RunFolder
from shoal.support import imports
from shoal.support.console import say
from shoal.support.errors import UsageError
from shoal.training.cluster import Cluster

# They change how a run is carried out, not what it is.
_MAY_CHANGE = ("devices", "workers", "checkpoint", "log", "non_finite")


@dataclass(frozen=True)
class Result:
    path: Path
    metrics: list[dict[str, Any]]
    """The lines of `metrics.jsonl`."""
    summary: dict[str, Any]
    """`summary.json`."""
    seeds: tuple["Result", ...] = ()
    """With `num_seeds`, each seed's result. `metrics` then holds all their lines, each with a `seed`."""


def _storable(key: str, value: Any) -> Any:
    """A path, a class or function, or an array, as a settings file would give it. An environment's own stay whole."""
    if key.startswith("env."):
        return value if not hasattr(value, "tolist") else np.asarray(value) if np.ndim(value) else value.tolist()
    if callable(value):
        return name_of(value) if key == "environment" else imports.remembered(value)
    return syntax.plain(value)


def gather(
    algorithm: Any, env: Source | None, settings: Mapping[str, Any] | None, config: str | Path | None, trust: bool
) -> dict[str, Any]:
    """Everything that the user gave, flat, with later sources winning."""
    typed = syntax.flatten(settings or {})
    typed |= {key: value for key, value in (("algorithm", algorithm), ("environment", env)) if value is not None}
    typed = {key: _storable(key, value) for key, value in typed.items()}
    from_file = syntax.read_file(Path(config)) if config else {}
    if config and (Path(config).parent / "run.json").exists():
        from_file = RunFolder(Path(config).parent).completed(from_file)
        require_trust(syntax.without(from_file, *typed), Path(config), trust)
    return from_file | typed


def train(
    algorithm: str | type | None = None,
    env: Source | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | Path | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    on_metrics: Listener | None = None,
    trust: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> Result:
    """Trains `algorithm` on `env`, an id or a factory, in the folder `out`.

    `settings` is a dictionary with dotted or nested keys, and wins over the file `config`. With `resume`, the same
    call starts the run, continues it, or finds it complete. `on_metrics` is given each line of metrics, with its
    `seed`. The last three arguments join several processes into one run.
    """
    imports.refuse_while_importing()
    if resume and out is None:
        raise UsageError("--resume needs --out, to know which run to continue.")
    continuing = resume and out is not None and RunFolder(out).exists()
    if out is not None and not continuing:
        RunFolder(out).check_free()
    given = gather(algorithm, env, settings, config, trust)
    if out is not None and continuing:  # The command that started it may be older than these settings.
        given = RunFolder(out).implied_settings() | given
    request = resolve.request(given)
    if cluster := Cluster.find(coordinator, num_processes, process_id):
        _join(cluster, request.config, out)
    path = Path(out) if out is not None else _new_path(request.config.algorithm, request.config.environment)
    folder = RunFolder(path)
    with contextlib.closing(Job(request, folder.path, continuing, env if callable(env) else None)) as job:
        if continuing:
            _refuse_changes(folder, job.settings)
        if request.tuned:
            values = " ".join(
                f"{key}={syntax.show(value)}" for key, value in request.tuned.items() if key in job.settings
            )
            say(f"Tuned for this environment (tuned=false skips them): {values}")
        if not _says_complete(folder, job.config):
            job.run(on_metrics)
    return _result(folder, path)


def resume(
    run: str | Path,
    settings: Mapping[str, Any] | None = None,
    *,
    env: Source | None = None,
    on_metrics: Listener | None = None,
    trust: bool = False,
) -> Result:
    """Continues a stopped run, or with `{"steps": N}` extends a finished one to N steps in all.

    Pass `env` if the run's environment has moved, or was a factory that has no importable name.
    """
    folder, changes = RunFolder(run), syntax.flatten(settings or {})
    saved = folder.settings()
    for key in syntax.without(changes, "steps", "episodes", *_MAY_CHANGE):
        raise UsageError(
            f"{key} cannot change when a run is resumed. To build on its weights, train with init.run={run}."
        )
    if changes.keys() & {"steps", "episodes"} and saved.get("episodes"):
        # A new budget replaces the old one, whichever unit that was in.
        changes = {"steps": changes.get("episodes", 0) * saved["env.time_limit"], "episodes": None} | changes
    require_trust(syntax.without(saved, "environment") if env else saved, folder.path, trust)
    moved = {"environment": env} if isinstance(env, str) else {}
    request = resolve.request(syntax.without(saved, "devices") | changes | moved, tune=False)
    if not _says_complete(folder, request.config):
        with contextlib.closing(Job(request, folder.path, True, env if callable(env) else None)) as job:
            job.run(on_metrics)
    return _result(folder, Path(run))


def explain(
    algorithm: str | None, env: str | None, settings: Mapping[str, Any], config: str | None, trust: bool
) -> str:
    """The settings that `train` would use, as a settings file with comments."""
    request = resolve.request(gather(algorithm, env, settings, config, trust))
    with contextlib.closing(Job(request, Path())) as job:
        return schema.explain(job.settings, request.kind.Settings)


def _join(cluster: Cluster, config: Config, out: str | Path | None) -> None:
    remedy = "To run separate trainings in one Slurm step, pass --num-processes 1."
    if config.num_seeds > 1:
        raise UsageError(f"Several processes train one seed together, not num_seeds={config.num_seeds}. {remedy}")
    if out is None:
        raise UsageError(f"Several processes need the same --out, on a file system that they share. {remedy}")
    cluster.join(config.devices)


def _new_path(algorithm: str, environment: str) -> Path:
    names = [name.rpartition(":")[2].rpartition("/")[2] for name in (algorithm, environment)]
    # The random ending keeps apart runs that start in the same second.
    stem = "-".join([*names, time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)])
    return Path("runs") / re.sub(r"[^\w-]", "_", stem)


def _refuse_changes(folder: RunFolder, settings: dict[str, Any]) -> None:
    saved = syntax.without(folder.settings(), *_MAY_CHANGE)
    # A setting that the folder lacks was added by a later release, or belongs to the environment.
    keys = [*saved, *(key for key in settings if key.startswith("env.") and key not in saved)]
    changed = [
        f"{key}={syntax.show(saved.get(key))}, not {syntax.show(settings.get(key))}"
        for key in keys
        if not _same(saved.get(key), settings.get(key))
    ]
    if changed:
        raise UsageError(
            f"{folder.path} was started with other settings: {'; '.join(changed)}. "
            f"Choose another --out, or extend it with: shoal resume {folder.path} steps=N"
        )


def _same(saved: Any, given: Any) -> bool:
    """An object with no importable name cannot be recognised, so it is taken on trust."""
    both_unnamed = imports.is_unnamed(saved) and imports.is_unnamed(given)
    return both_unnamed or syntax.plain(saved) == syntax.plain(given) or syntax.show(saved) == syntax.show(given)


def _says_complete(folder: RunFolder, config: Config) -> bool:
    if complete := is_complete(folder, config):
        say(f"{folder.path} is already complete. To extend it: shoal resume {folder.path} steps=N")
    return complete


def _result(folder: RunFolder, given: Path) -> Result:
    path = given if given.absolute() == folder.path else folder.path
    if not folder.exists() or folder.seeds() == [folder]:
        return Result(path, folder.metrics(), folder.summary() or {})
    seeds = {seed.settings()["seed"]: _result(seed, path / seed.path.name) for seed in folder.seeds()}
    lines = [{"seed": seed} | line for seed, result in seeds.items() for line in result.metrics]
    return Result(path, lines, folder.summary() or {}, tuple(seeds.values()))
