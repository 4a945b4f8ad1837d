"""A run's own copies of its frozen opponents. Each is a run folder in small: settings, a spec and one policy."""

import os
import shutil
import zlib
from pathlib import Path
from typing import Any

from shoal.contracts.types import EnvSpec, Weights
from shoal.storage import checkpoints
from shoal.storage.run import OPPONENTS, RunFolder


def place(home: Path, named: str) -> Path:
    """The folder under `home` for the copy of the run that a setting has `named`."""
    return home / OPPONENTS / f"{Path(named).name[:40]}-{zlib.crc32(os.fsencode(named)):08x}"


def save(path: Path, settings: dict[str, Any], spec: EnvSpec, step: int, name: str, weights: Weights) -> None:
    """Writes the copy of an opponent, which appears whole or not at all."""
    partial = path.with_name(f"{path.name}.tmp")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    RunFolder(partial).create(settings, spec, {"given": []})
    notes = {"policies": [name], "final": None, "latest": None, "best": None}
    checkpoints.save(partial, step, {"policies": {"last": {name: weights}}}, notes, keep=1)
    partial.rename(path)
