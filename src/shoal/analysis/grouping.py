"""Sorting runs into tasks and methods. Runs are pooled as seeds only if their settings otherwise match."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from shoal import syntax
from shoal.errors import UsageError
from shoal.storage.run import RunFolder

Item = TypeVar("Item")
_INCIDENTAL = ("seed", "num_seeds", "devices", "workers", "tuned", "log", "checkpoint")
"""Settings that do not make a different condition."""


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    summary: dict[str, Any] | None

    def part(self, task: bool) -> dict[str, str]:
        """The settings that make its task, or those that make its method."""
        heads = {key: key.partition(".")[0] for key in self.settings}
        keys = [
            key for key, head in heads.items() if head not in _INCIDENTAL and (head in ("environment", "env")) == task
        ]
        return {key: syntax.show(self.settings[key]) for key in keys if self.settings[key] is not None}


def find_runs(paths: Iterable[str | Path]) -> tuple[list[Run], list[str]]:
    """Each seed of each run, or of the runs in a folder, with notes on those that are left out or unfinished."""
    folders: dict[Path, RunFolder] = {}
    for path in map(Path, paths):
        inside = [] if RunFolder(path).exists() else [found.parent for found in sorted(path.glob("*/run.json"))]
        for folder in map(RunFolder, inside or [path]):
            folders |= {seed.path.resolve(): seed for seed in folder.seeds()}
    runs, notes = [], []
    for folder in folders.values():
        if not (metrics := folder.metrics()):
            notes.append(f"{folder.path} has no evaluation yet, and is left out.")
            continue
        runs.append(Run(folder.path, folder.settings(), metrics, folder.summary()))
        if runs[-1].summary is None:
            notes.append(f"{folder.path} is unfinished. Its score is from step {metrics[-1]['step']:,}.")
    if not runs:
        raise UsageError("None of these runs has been evaluated yet, so there is nothing to report.")
    return runs, notes


def _split(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _named(runs: Sequence[Run], task: bool) -> dict[str, list[Run]]:
    """Groups of equal settings, each named by its stem and by the keys in which it differs from others of that stem."""

    def stem(run: Run) -> str:
        return str(run.settings["environment"] if task else run.settings.get("label") or run.settings["algorithm"])

    named = {}
    for name, namesakes in _split(runs, stem).items():
        groups = _split(namesakes, lambda run: frozenset(run.part(task).items()))
        for settings, group in groups.items():
            differing = sorted(settings - frozenset.intersection(*groups))
            named[" ".join([name, *(f"{key}={value}" for key, value in differing)])] = group
    return named


def group(runs: Sequence[Run]) -> tuple[dict[str, dict[str, list[Run]]], list[str]]:
    """Task, then method, then one run for each seed; and notes on repeated seeds, which would fake precision."""
    tasks, notes = {name: _named(same, task=False) for name, same in _named(runs, task=True).items()}, []
    for methods in tasks.values():
        for name, members in methods.items():
            by_seed = _split(
                sorted(members, key=lambda run: -run.metrics[-1]["step"]), lambda run: run.settings["seed"]
            )
            notes += [
                f"{run.path} repeats the seed of {same[0].path}, and is left out."
                for same in by_seed.values()
                for run in same[1:]
            ]
            methods[name] = [by_seed[seed][0] for seed in sorted(by_seed)]
    return tasks, notes
