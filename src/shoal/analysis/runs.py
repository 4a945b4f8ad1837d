"""Finding runs under folders, and reading what a report needs of each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shoal.contracts.types import EnvSpec
from shoal.storage import code
from shoal.storage.log import Line
from shoal.storage.run import OPPONENTS, SWEEP_FILE, RunFolder
from shoal.storage.sweeps import RETRAINED
from shoal.support.errors import UsageError

_SIGNS_OF_A_RUN = ("run.json", "metrics.jsonl")


@dataclass(frozen=True, eq=False)
class LoggedRun:
    """What a report reads of one seed of a run: its settings, log and summary."""

    path: Path
    settings: dict[str, Any]
    spec: EnvSpec
    steps: np.ndarray
    """The step of each line of the log."""
    columns: dict[str, np.ndarray]
    """The numbers in the log, with NaN where a line has none."""
    summary: dict[str, Any] | None
    given: frozenset[str]
    """The settings that the user chose."""
    fingerprints: code.History
    digests: dict[str, str]
    """The digests of the code files that the settings name. A run of format 2 has these and no fingerprints."""

    def curve(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        present = ~np.isnan(self.columns[metric])
        return self.steps[present], self.columns[metric][present]


def find_runs(paths: Iterable[str | Path]) -> tuple[list[LoggedRun], list[str]]:
    """Each seed of each run at any depth under `paths`, with notes on whatever is left out or unfinished.

    A run that cannot be read is an error if it is one of `paths`, and otherwise is left out.
    """
    runs: list[LoggedRun] = []
    notes: list[str] = []
    seen: set[Path] = set()
    for root in map(Path, paths):
        candidates = list(_candidates(root, notes))
        if not candidates:
            raise UsageError(f"{root} is not a run folder, and holds none: there is no run.json and config.yaml.")
        for path in candidates:
            try:
                seeds = RunFolder(path).seeds() if path.resolve() not in seen else []
            except (UsageError, OSError):
                seeds = [RunFolder(path)]  # Reading it meets the same fault.
            for folder in seeds:
                if folder.path.resolve() not in seen:
                    seen.add(folder.path.resolve())
                    named = folder.path == root and (folder.exists() or candidates == [root])
                    runs += _read(folder, notes, strict=named)
    if not runs:
        raise UsageError(
            " ".join(["None of these runs has been evaluated, so there is nothing to report.", *notes[:3]])
        )
    return runs, notes


def _candidates(root: Path, notes: list[str]) -> Iterator[Path]:
    """The folders that look like runs. Links are followed, but never twice to one place, nor to above `root`."""
    waiting, visited = [root] if root.is_dir() else [], set(root.resolve().parents)
    while waiting:
        path = waiting.pop()
        if (resolved := path.resolve()) in visited:
            if resolved in root.resolve().parents:
                notes.append(f"{path} links to a folder above {root}, and is left out.")
            continue
        visited.add(resolved)
        try:
            entries = sorted(path.iterdir())
            inner = [entry for entry in entries if entry.is_dir()]
            broken = [entry for entry in entries if not entry.exists()]
        except OSError as error:
            notes.append(f"{path} cannot be searched ({error.strerror}), and is left out.")
            continue
        notes += [f"{entry} is a broken link, and is left out." for entry in broken if entry.is_symlink()]
        if any(entry.name in _SIGNS_OF_A_RUN for entry in entries):
            yield path
            inner = [entry for entry in inner if entry.name not in ("checkpoints", OPPONENTS)]
        if any(entry.name == SWEEP_FILE for entry in entries):
            retrained = [entry for entry in inner if entry.name.startswith(RETRAINED)]
            notes += [f"{entry} is no trial of its sweep, and is left out unless it is named." for entry in retrained]
            inner = [entry for entry in inner if entry not in retrained and entry.name != OPPONENTS]
        waiting += reversed(inner)


def _read(folder: RunFolder, notes: list[str], strict: bool) -> list[LoggedRun]:
    """A list of the folder's run. If that is left out, the list is empty and a note says why."""
    try:
        settings = folder.settings(required=("algorithm", "environment", "seed")) if folder.path.exists() else {}
        if not (lines := folder.metrics()):
            notes.append(f"{folder.path} has no evaluation yet, and is left out.")
            return []
        given = frozenset(folder.description.get("given", settings))
        fingerprints = folder.description.get("fingerprints", {})
        digests = code.stored_digests(settings, folder.description.get("code", {}), folder.path)
        run = LoggedRun(
            folder.path, settings, folder.spec(), *_columns(lines), folder.summary(), given, fingerprints, digests
        )
    except (UsageError, OSError) as error:
        if strict:
            raise
        notes.append(f"{folder.path} is left out: {error}")
        return []
    if run.summary is None:
        notes.append(f"{run.path} is unfinished, at step {run.steps[-1]:,}.")
    return [run]


def _columns(lines: list[Line]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A log's steps and columns as arrays, which take a tenth of the memory that its lines do."""
    columns: dict[str, np.ndarray] = {}
    for index, line in enumerate(lines):
        for key, value in line.items():
            if isinstance(value, int | float):
                if key not in columns:
                    columns[key] = np.full(len(lines), np.nan)
                columns[key][index] = value
    return np.array([line["step"] for line in lines]), columns
