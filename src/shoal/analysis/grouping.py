"""Sorting runs into tasks and methods. Runs are pooled as seeds only if their code and other settings match."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from shoal.analysis.identity import settings_as_text
from shoal.analysis.runs import LoggedRun
from shoal.settings import syntax
from shoal.settings.sections import READING
from shoal.storage.tasks import makes_the_task
from shoal.support.errors import unknown

Item = TypeVar("Item")
Tasks = dict[str, dict[str, list[LoggedRun]]]
"""Runs by task and then by method, one for each seed."""
Condition = dict[str, str]
"""A run's settings as text, which is equal for two runs only if it means the same for both."""
_INCIDENTAL = ("seed", "num_seeds", "devices", "workers", "tuned", "sized_for", "log", "checkpoint", "env.waive")
"""Settings that do not make a different condition."""
_DERIVED = ("eval.every", "eval.absolute_episodes", "algo.decay_steps", "algo.elites", "env.time_limit")
"""Settings that are derived from others, unless they are given."""


def _split(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _named(conditions: dict[LoggedRun, Condition], stems: Sequence[str]) -> dict[str, list[LoggedRun]]:
    """Groups of runs with equal conditions, by name.

    A group is named by the first of `stems` that it has, and by the keys in which it differs from others of that name.
    """

    def stem(run: LoggedRun) -> str:
        return next(conditions[run][key] for key in stems if key in conditions[run])

    named: dict[str, list[LoggedRun]] = {}
    for name, namesakes in _split(conditions, stem).items():
        groups = _split(namesakes, lambda run: frozenset(conditions[run].items()))
        keys = _telling_keys(list(map(dict, groups)), namesakes)
        for group in groups.values():
            first = group[0]
            own = [f"{key}={conditions[first].get(key, 'null')}" for key in keys if key in first.settings]
            named[unused(" ".join([name, *own]), named)] = group
    return named


def _telling_keys(groups: list[Condition], runs: list[LoggedRun]) -> list[str]:
    """The keys in which the groups differ, leaving out settings that are derived from others."""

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


def group(runs: Sequence[LoggedRun]) -> tuple[Tasks, list[str]]:
    """The runs by task and method, with notes on code that differs, and on seeds that are repeated."""
    shown, notes = settings_as_text(runs)

    def part(members: Iterable[LoggedRun], of_task: bool, ignored: Sequence[str] = ()) -> dict[LoggedRun, Condition]:
        kept = {run: syntax.without(shown[run], *_INCIDENTAL, *ignored) for run in members}
        return {run: {key: own[key] for key in own if makes_the_task(key) == of_task} for run, own in kept.items()}

    tasks: Tasks = {}
    for task, members in _named(part(runs, of_task=True), ["environment"]).items():
        read_alike = all(run.spec.observation == members[0].spec.observation for run in members)
        tasks[task] = _named(part(members, of_task=False, ignored=READING * read_alike), ["label", "algorithm"])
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
