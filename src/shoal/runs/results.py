"""Where a command's work goes, and what it gives back."""

import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.storage.run import RunFolder

# They change how a run is carried out, not what it is.
MAY_CHANGE = ("devices", "workers", "checkpoint", "log", "non_finite")


@dataclass(frozen=True)
class Result:
    """What `train` and `resume` return.

    Args:
        path: The run folder.
        metrics: The lines of `metrics.jsonl`.
        summary: `summary.json`.
        seeds: With `num_seeds`, each seed's result. `metrics` then holds all their lines, each with a `seed`.

    Example:
        >>> sorted(shoal.resume(run).summary)
        ['absolute', 'best', 'final']
    """

    path: Path
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]
    seeds: tuple["Result", ...] = ()


def new_path(algorithm: str, environment: str) -> Path:
    names = [name.rpartition(":")[2].rpartition("/")[2] for name in (algorithm, environment)]
    # The random ending keeps apart runs that start in the same second.
    stem = "-".join([*names, time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)])
    return Path("runs") / re.sub(r"[^\w-]", "_", stem)


def read(folder: RunFolder, given: Path) -> Result:
    path = given if given.absolute() == folder.path else folder.path
    if not folder.exists() or folder.seeds() == [folder]:
        return Result(path, folder.metrics(), folder.summary() or {})
    seeds = {seed.settings()["seed"]: read(seed, path / seed.path.name) for seed in folder.seeds()}
    lines = [{"seed": seed} | line for seed, result in seeds.items() for line in result.metrics]
    return Result(path, lines, folder.summary() or {}, tuple(seeds.values()))
