"""Sorting runs into tasks and methods. Runs are pooled as seeds only if their settings otherwise match."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from shoal.analysis.runs import Run
from shoal.settings import syntax
from shoal.settings.sections import CONVENTIONS
from shoal.support.errors import unknown

Item = TypeVar("Item")
Tasks = dict[str, dict[str, list[Run]]]
"""Task, then method, then one run for each seed."""
_INCIDENTAL = ("seed", "num_seeds", "devices", "workers", "tuned", "log", "checkpoint", "conventions")
"""Settings that do not make a different condition. `conventions` does if it changes the environment's spec."""
_DERIVED = ("eval.every", "eval.absolute_episodes", "algo.decay_steps", "algo.elites", "env.time_limit")
"""Unless they are given, these follow from other settings."""


def _part(run: Run, task: bool) -> dict[str, str]:
    """The settings that make its task, or those that make its method."""
    heads = {key: key.partition(".")[0] for key in run.settings}
    keys = [key for key, head in heads.items() if head not in _INCIDENTAL and (head in ("environment", "env")) == task]
    return {key: syntax.show(run.settings[key]) for key in keys if run.settings[key] is not None}


def _split(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _named(runs: Sequence[Run], task: bool) -> dict[str, list[Run]]:
    """Groups of equal settings, each named by its stem and by the keys in which it differs from others of that stem."""

    def stem(run: Run) -> str:
        return str(run.settings["environment"] if task else run.settings.get("label") or run.settings["algorithm"])

    named: dict[str, list[Run]] = {}
    for name, namesakes in _split(runs, stem).items():
        groups = _split(namesakes, lambda run: frozenset(_part(run, task).items()))
        keys = _telling_keys(list(map(dict, groups)), namesakes)
        for group in groups.values():
            own = [f"{key}={syntax.show(group[0].settings[key])}" for key in keys if key in group[0].settings]
            named[unused(" ".join([name, *own]), named)] = group
    return named


def _telling_keys(groups: list[dict[str, str]], runs: list[Run]) -> list[str]:
    """Those in which the groups differ, less any that only follow from the others."""

    def values(key: str) -> list[str | None]:
        return [group.get(key) for group in groups]

    def follows(key: str) -> bool:
        if key.startswith("critic."):
            return values(key) == values(f"net.{key.removeprefix('critic.')}")
        applies_to_some = len(set(values(key)) - {None}) == 1 and any(key not in run.settings for run in runs)
        return key not in given and (key in _DERIVED or applies_to_some)

    given = frozenset().union(*(run.given for run in runs))
    differing = [key for key in sorted({key for group in groups for key in group}) if len(set(values(key))) > 1]
    telling = [key for key in differing if not follows(key)]
    return telling if len({tuple(map(group.get, telling)) for group in groups}) == len(groups) else differing


def unused(name: str, taken: Iterable[str], fold: Callable[[str], str] = str) -> str:
    """`name`, numbered if that is needed to tell it from the names `taken`, once each has been through `fold`."""
    folded = set(map(fold, taken))
    candidates = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if fold(candidate) not in folded)


def _by_conventions(task: str, runs: list[Run]) -> tuple[dict[str, list[Run]], list[str]]:
    """Runs that read their environment by different conventions share a task only if their specs are equal."""
    groups = dict(sorted(_split(runs, lambda run: run.settings.get("conventions", CONVENTIONS)).items()))
    if len(groups) == 1:
        return {task: runs}, []
    mixed = f"{task} has runs with " + " and ".join(f"conventions={number}" for number in groups)
    if all(run.spec == runs[0].spec for run in runs):
        return {task: runs}, [f"{mixed}. Their stored specs are equal, so they are pooled where all else matches."]
    apart = {f"{task} conventions={number}": group for number, group in groups.items()}
    return apart, [f"{mixed}. Their stored specs differ, so they are kept apart."]


def group(runs: Sequence[Run]) -> tuple[Tasks, list[str]]:
    """Also gives notes on mixed conventions, and on repeated seeds, which would fake precision."""
    tasks: Tasks = {}
    notes = []
    for task, namesakes in _named(runs, task=True).items():
        groups, remarks = _by_conventions(task, namesakes)
        tasks |= {name: _named(same, task=False) for name, same in groups.items()}
        notes += remarks
    for methods in tasks.values():
        for name, members in methods.items():
            by_seed = _split(sorted(members, key=lambda run: -run.steps[-1]), lambda run: run.settings["seed"])
            notes += [
                f"{run.path} repeats the seed of {same[0].path}, and is left out."
                for same in by_seed.values()
                for run in same[1:]
            ]
            methods[name] = [by_seed[seed][0] for seed in sorted(by_seed)]
    return tasks, notes


def method_called(name: str | Path, tasks: Tasks) -> str:
    """The method with that name, or the only one with runs in that folder."""
    methods = list(dict.fromkeys(method for found in tasks.values() for method in found))
    if str(name) in methods:
        return str(name)
    inside = {
        method
        for found in tasks.values()
        for method, runs in found.items()
        if str(name) and any(run.path.resolve().is_relative_to(os.path.realpath(name)) for run in runs)
    }
    if len(inside) != 1:
        names = ", ".join(map(repr, methods[:20]))
        remedy = f"Give a folder with one method's runs among those reported, or a name: {names}."
        raise unknown("baseline", name, methods, remedy)
    return inside.pop()
