"""The user's files that a run names: where they lay beside it, and what they held. `run.json` keeps both."""

import hashlib
import os
from pathlib import Path
from typing import Any

from shoal.support import imports
from shoal.support.console import say

Record = dict[str, dict[str, str]]
"""For each file's absolute path: its `relative` path from the run folder, and its `sha256`."""


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def record(settings: dict[str, Any], run: Path) -> Record:
    files = [file for file in map(imports.file_in, settings.values()) if file and file.is_file()]
    return {str(file): {"relative": os.path.relpath(file, run.resolve()), "sha256": _digest(file)} for file in files}


def relocated(value: Any, stored: Record, run: Path) -> Any:
    """If the folder was moved or copied together with the file that `value` names, the one beside it is meant."""
    file = str(imports.file_in(value))
    beside = (run.resolve() / stored[file]["relative"]).resolve() if file in stored else None
    return value.replace(file, str(beside)) if beside and beside.is_file() else value


def point_out_changes(stored: Record, run: Path) -> None:
    for name, entry in stored.items():
        file = Path(relocated(f"{name}:", stored, run).removesuffix(":"))
        if file.is_file() and _digest(file) != entry["sha256"]:
            say(f"Note: {file} has changed since {run} was last trained.")
