"""The user's files that a run names: where they lay beside it, and what they held. `run.json` keeps both."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shoal.support import imports
from shoal.support.console import say

Record = dict[str, dict[str, str]]
"""For each file's absolute path: its `relative` path from the run folder, and its `sha256`."""


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def record(values: Iterable[Any], run: Path) -> Record:
    files = [file for file in map(imports.file_in, values) if file and file.is_file()]
    return {str(file): {"relative": os.path.relpath(file, run.resolve()), "sha256": _digest(file)} for file in files}


def _present(file: Path, stored: Record, run: Path) -> Path:
    """If the folder was moved or copied together with the file, the one beside it is meant."""
    beside = (run.resolve() / stored[str(file)]["relative"]).resolve() if str(file) in stored else file
    return beside if beside.is_file() else file


def relocated(value: Any, stored: Record, run: Path) -> Any:
    """A stored setting, with any file that it names where that now is."""
    file = imports.file_in(value)
    return value.replace(str(file), str(_present(file, stored, run))) if file else value


def point_out_changes(stored: Record, run: Path) -> None:
    for name, entry in stored.items():
        file = _present(Path(name), stored, run)
        if file.is_file() and _digest(file) != entry["sha256"]:
            say(f"Note: {file} has changed since {run} was last trained.")
