"""The JSON of Gorsane et al. 2022: environment, task, algorithm, run, and then each evaluation.

marl-eval takes the algorithms, runs, evaluations and metrics of an environment from its first entry, and looks up the
same names in all the others. It spaces evaluations evenly whatever their steps, and turns every name to lower case.
"""

from typing import Any

import numpy as np

from shoal.analysis.grouping import Tasks, unused
from shoal.analysis.runs import LoggedRun
from shoal.support.errors import UsageError

_SLACK = 0.25
"""How far an evaluation may be from its even place, in intervals. Each waits for an iteration to end."""


def document(tasks: Tasks) -> tuple[dict[str, Any], list[str]]:
    """The file's content, and notes on what was changed or left out to make it fit."""
    suites: dict[str, Tasks] = {}
    for task, methods in tasks.items():
        suite, _, name = task.partition("/")
        suite, name = (suite.lower(), name) if suite.isalnum() and name and ".py:" not in task else ("custom", task)
        named = suites.setdefault(suite, {})
        named[unused(name, named, str.casefold)] = methods
    content, notes = {}, []
    for suite, named in suites.items():
        remarks: list[str] = []
        content[suite] = _environment(suite, named, remarks)
        notes += [f"In the marl-eval file, for {suite}: {remark}" for remark in remarks]
    return content, [*notes, "marl-eval draws the first evaluation at step 0, so its curves are one interval early."]


def _environment(suite: str, tasks: Tasks, notes: list[str]) -> dict[str, Any]:
    names = _algorithm_names(_shared_methods(suite, tasks, notes), notes)
    groups = {(task, method): methods[method] for task, methods in tasks.items() for method in names}
    keys = _run_keys(groups, notes)
    runs = [run for group in groups.values() for run in group]
    grid = _common_steps(runs, notes)
    absolute = _absolute_metrics(runs, notes)
    metrics = _shared_metrics(suite, absolute, notes)

    def entry(run: LoggedRun) -> dict[str, Any]:
        steps = run.steps if grid is None else grid
        values = {name: np.interp(steps, *run.curve(f"eval/{name}")).tolist() for name in metrics}
        evaluations = {
            f"step_{index + 1}": {"step_count": step} | {name: [values[name][index]] for name in metrics}
            for index, step in enumerate(steps.tolist())
        }
        return evaluations | {"absolute_metrics": {name: [absolute[run][name]] for name in metrics}}

    return {
        task: {name: dict(zip(keys, map(entry, methods[method]), strict=True)) for method, name in names.items()}
        for task, methods in tasks.items()
    }


def _shared_methods(suite: str, tasks: Tasks, notes: list[str]) -> list[str]:
    every = dict.fromkeys(method for methods in tasks.values() for method in methods)
    gaps = {
        method: f"'{method}' was not run on {task}"
        for method in every
        for task, methods in tasks.items()
        if method not in methods
    }
    shared = [method for method in every if method not in gaps]
    if gaps and len(shared) < 2:
        raise UsageError(
            f"marl-eval needs the same methods on every task of {suite}, but {next(iter(gaps.values()))}. "
            "Train the missing runs, report on the tasks apart, or leave out --marl-eval."
        )
    notes += [f"{gap}, and is left out." for gap in gaps.values()]
    return shared


def _algorithm_names(methods: list[str], notes: list[str]) -> dict[str, str]:
    """Each method's name for marl-eval, which refuses commas, reserves `extra`, and draws `$...$` as maths."""
    names: dict[str, str] = {}
    for method in methods:
        names[method] = unused(method.replace(",", ";").replace("$", r"\$"), ["extra", *names.values()], str.casefold)
    notes += [f"'{method}' is named '{name}'." for method, name in names.items() if name != method]
    return names


def _run_keys(groups: dict[tuple[str, str], list[LoggedRun]], notes: list[str]) -> list[str]:
    seeds = {pair: [run.settings["seed"] for run in runs] for pair, runs in groups.items()}
    (first, wanted), *others = seeds.items()
    for (task, method), found in others:
        if len(found) != len(wanted):
            raise UsageError(
                f"marl-eval needs the same number of seeds everywhere, but '{first[1]}' has {len(wanted)} on "
                f"{first[0]} and '{method}' has {len(found)} on {task}. "
                "Train the missing seeds, name equally many, or leave out --marl-eval."
            )
    if all(found == wanted for _, found in others):
        return [f"seed_{seed}" for seed in wanted]
    notes.append("the seeds differ, so runs are named run_0 and up, in the order of their seeds.")
    return [f"run_{index}" for index in range(len(wanted))]


def _common_steps(runs: list[LoggedRun], notes: list[str]) -> np.ndarray | None:
    """Evenly spaced steps that every run covers, or `None` if the runs' own evaluations are such steps already."""
    if len({len(run.steps) for run in runs}) == 1:
        steps = np.array([run.steps for run in runs])
        interval = steps[:, -1].mean() / steps.shape[1]
        if (abs(steps / interval - np.arange(1, steps.shape[1] + 1)) <= _SLACK).all():
            return None
    widths = {run: int(max(run.steps[0], np.median(np.diff(run.steps, prepend=0)))) for run in runs}
    sparsest, shortest = max(runs, key=widths.__getitem__), min(runs, key=lambda run: run.steps[-1])
    grid = np.arange(widths[sparsest], shortest.steps[-1] + 1, widths[sparsest])
    if not len(grid):
        raise UsageError(
            f"marl-eval needs evaluations at the same steps, but {shortest.path} ends at step {shortest.steps[-1]:,}, "
            f"and {sparsest.path} was evaluated only every {widths[sparsest]:,}. Leave out one, or --marl-eval."
        )
    notes.append(
        f"the runs were not evaluated at the same even steps, so they are interpolated "
        f"every {grid[0]:,} steps, up to {grid[-1]:,}."
    )
    return grid


def _evaluated(run: LoggedRun) -> dict[str, np.ndarray]:
    """The run's evaluation metrics, without those of each of several policies."""
    return {key[5:]: values for key, values in run.columns.items() if key.startswith("eval/") and "/" not in key[5:]}


def _absolute_metrics(runs: list[LoggedRun], notes: list[str]) -> dict[LoggedRun, dict[str, Any]]:
    """Each run's absolute metrics, or if any run lacks them, each one's last evaluation.

    marl-eval's plots across tasks cannot do without them, and they must mean the same for every run.
    """
    found = {run: (run.summary or {}).get("absolute") or {} for run in runs}
    if lacking := [run for run in runs if not found[run]]:
        notes.append(f"{lacking[0].path} has no absolute metrics, so every run's last evaluation stands in for them.")
        return {run: {name: float(values[-1]) for name, values in _evaluated(run).items()} for run in runs}
    return found


def _shared_metrics(suite: str, absolute: dict[LoggedRun, dict[str, Any]], notes: list[str]) -> list[str]:
    evaluated = {run: _evaluated(run) for run in absolute}
    shared: list[str] = []
    for name in dict.fromkeys(name for columns in evaluated.values() for name in columns):
        lacking = [
            run
            for run, columns in evaluated.items()
            if np.isnan(columns.get(name, np.nan)).any() or absolute[run].get(name) is None
        ]
        if lacking:
            notes.append(f"{lacking[0].path} lacks {name} in some or all evaluations, so that metric is left out.")
        elif "step_count" in name.lower() or name.lower() in map(str.lower, shared):
            notes.append(f"the metric {name} would be taken for another, and is left out.")
        else:
            shared.append(name)
    if not shared:
        raise UsageError(
            f"marl-eval needs the same metrics in every evaluation, but the runs on {suite} have none in common. "
            "Report on them apart, or leave out --marl-eval."
        )
    return shared
