"""The sections of `shoal report`. A run's score is its last evaluation that all of its method's seeds have reached."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from shoal.analysis import statistics
from shoal.analysis.grouping import Tasks
from shoal.analysis.pages import Section
from shoal.analysis.runs import LoggedRun
from shoal.analysis.statistics import Estimate, bootstrap, interquartile_mean
from shoal.analysis.tables import Best

_MOST_METHODS_PAIRED = 50


class _Row(NamedTuple):
    labels: dict[str, Any]
    estimate: Estimate
    groups: list[list[LoggedRun]]
    """The seeds that the estimate rests on, for each task and method."""


def _is_finished(runs: list[LoggedRun]) -> bool:
    return all(run.summary is not None for run in runs)


def _last_step(runs: list[LoggedRun], metric: str) -> int:
    """The last step at which all of them have a score."""
    return int(min(run.curve(metric)[0][-1] for run in runs))


def _scores(runs: list[LoggedRun], metric: str) -> np.ndarray:
    """Each seed's last score. If one stopped short, all are scored where it did, since leaving it out could flatter."""
    curves = [run.curve(metric) for run in runs]
    if _is_finished(runs) and all(steps[-1] == run.steps[-1] for run, (steps, _) in zip(runs, curves, strict=True)):
        return np.array([values[-1] for _, values in curves])
    step = _last_step(runs, metric)
    return np.array([np.interp(step, *curve) for curve in curves])


def _interval(row: _Row) -> str:
    if min(map(len, row.groups)) < statistics.FEWEST_SEEDS:
        return f"too few seeds (needs {statistics.FEWEST_SEEDS})"
    _, low, high = row.estimate
    return "none: the seeds do not differ" if np.isnan(low) else f"{low:.4g} to {high:.4g}"


def _section(
    name: str, title: str, caption: str, quantity: str, rows: list[_Row], figure: Figure | None = None
) -> Section:
    finished = [all(map(_is_finished, row.groups)) for row in rows]
    numbers, table = [], []
    for row, done in zip(rows, finished, strict=True):
        labels = row.labels | ({} if all(finished) else {"finished": "yes" if done else "no"})
        numbers.append(labels | dict(zip((quantity, "low", "high"), map(float, row.estimate), strict=True)))
        shown = {quantity: f"{row.estimate.value:.4g}", "95% interval": _interval(row)}
        table.append({key: str(value) for key, value in labels.items()} | shown)
    return Section(name, title, caption, figure, numbers, table)


def final_scores(tasks: Tasks, metric: str) -> Section:
    rows = [
        _Row(
            {"task": task, "method": method, "seeds": len(runs), "step": _last_step(runs, metric)},
            bootstrap(interquartile_mean, [_scores(runs, metric)]),
            [runs],
        )
        for task, methods in tasks.items()
        for method, runs in methods.items()
    ]
    caption = (
        f"The interquartile mean (IQM) over seeds of the last {metric} that all of them reached, "
        "with Student's interval from its bootstrap standard error."
    )
    return _section("scores", "Final scores", caption, "IQM", rows)


def _intervals(estimates: dict[str, Estimate], colours: dict[str, str]) -> Figure:
    figure = Figure((8, 0.9 + min(0.4 * len(estimates), 60)))
    axes = figure.subplots()
    for index, (name, (value, low, high)) in enumerate(estimates.items()):
        axes.plot([low, high], [index] * 2, linewidth=9, alpha=0.4, color=colours[name], solid_capstyle="butt")
        axes.plot(value, index, "o", color=colours[name])
    axes.set_yticks(range(len(estimates)), map(_wrapped, estimates))
    axes.set(ylim=(len(estimates) - 0.5, -0.5))
    return figure


def aggregate(tasks: Tasks, metric: str, colours: dict[str, str]) -> Section:
    title, everywhere = "Across tasks", [name for name in colours if all(name in methods for methods in tasks.values())]
    if len(everywhere) < 2:
        return Section(
            "aggregate", title, "Fewer than two methods were run on every task, so none can be ranked across them."
        )
    normalised: dict[str, list[np.ndarray]] = {name: [] for name in everywhere}
    for methods in tasks.values():
        every = np.concatenate([_scores(runs, metric) for runs in methods.values()])
        for name in everywhere:
            normalised[name].append((_scores(methods[name], metric) - every.min()) / (np.ptp(every) or 1))
    rows = [
        _Row(
            {"method": name, "runs": sum(map(len, scores))},
            bootstrap(interquartile_mean, scores),
            [methods[name] for methods in tasks.values()],
        )
        for name, scores in normalised.items()
    ]
    figure = _intervals({row.labels["method"]: row.estimate for row in rows}, colours)
    figure.axes[0].set(xlabel="normalised IQM")
    caption = (
        "Normalisation: on each task, the lowest final score of any run in this report is 0 and the highest is 1. "
        "The bootstrap is stratified by task. Only methods that were run on every task are included."
    )
    return _section("aggregate", title, caption, "normalised IQM", rows, figure)


def _chance(tasks: Tasks, metric: str, method: str, other: str) -> _Row | None:
    """The probability that `method` improves on `other`, on the tasks that both were run on, if there are any."""
    shared = [found for found in tasks.values() if method in found and other in found]
    if not shared:
        return None
    ours, theirs = ([_scores(found[name], metric) for found in shared] for name in (method, other))
    return _Row(
        {"method": method, "against": other, "tasks": len(shared)},
        statistics.improvement_with_interval(ours, theirs),
        [found[name] for found in shared for name in (method, other)],
    )


def improvement(tasks: Tasks, metric: str, colours: dict[str, str], baseline: str | None) -> Section:
    pairs, limit = list(itertools.combinations(colours, 2)), ""
    if baseline:
        pairs = [(name, baseline) for name in colours if name != baseline]
    elif len(colours) > _MOST_METHODS_PAIRED:
        leaders = {_leader(found, metric) for found in tasks.values()}
        pairs = [pair for pair in pairs if leaders.intersection(pair)]
        limit = f" With over {_MOST_METHODS_PAIRED} methods, only pairs that include the best of a task are listed."
    rows = [row for method, other in pairs if (row := _chance(tasks, metric, method, other))]
    figure = None
    if baseline and rows:
        figure = _intervals({row.labels["method"]: row.estimate for row in rows}, colours)
        figure.axes[0].set(xlabel=_wrapped(f"probability of improving on {baseline}"), xlim=(-0.02, 1.02))
        figure.axes[0].axvline(0.5, color="grey", linewidth=0.8, linestyle=":")
    caption = (
        "The chance that a run of the method scores higher than a run of the other, "
        "averaged over the tasks that both were run on."
    )
    caption = caption + limit if rows else "No two methods share a task."
    return _section("improvement", "Probability of improvement", caption, "probability", rows, figure)


def _leader(methods: dict[str, list[LoggedRun]], metric: str) -> str:
    return max(methods, key=lambda name: float(interquartile_mean(_scores(methods[name], metric))))


def paper_table(tasks: Tasks, metric: str, methods: list[str], baseline: str | None) -> Section:
    """A table of methods by tasks. With a baseline, it has a column for the chance of improving on that."""
    columns = {
        task: {name: bootstrap(interquartile_mean, [_scores(runs, metric)]) for name, runs in found.items()}
        for task, found in tasks.items()
    }
    highest = {task: max(estimate.value for estimate in column.values()) for task, column in columns.items()}
    if baseline:
        chances = {name: _chance(tasks, metric, name, baseline) for name in methods if name != baseline}
        columns["P(improvement)"] = {name: row.estimate for name, row in chances.items() if row}
    table, numbers = [], []
    for name in methods:
        cells: dict[str, str] = {"method": f"{name} (baseline)" if name == baseline else name}
        values: dict[str, Any] = {"method": name}
        for heading, column in columns.items():
            parts = map(float, column[name]) if name in column else (None,) * 3
            values |= dict(zip((heading, f"{heading} low", f"{heading} high"), parts, strict=True))
            text = _with_interval(column[name], column) if name in column else ""
            text += " (unfinished)" * (not _is_finished(tasks.get(heading, {}).get(name, [])))
            cells[heading] = Best(text) if name in column and column[name].value == highest.get(heading) else text
        table.append(cells)
        numbers.append(values)
    caption = f"IQM of the last {metric} over seeds, [95% interval]. The highest of each task is bold."
    return Section("table", "Table", caption, None, numbers, table, shown=False)


def _with_interval(estimate: Estimate, column: dict[str, Estimate]) -> str:
    """An estimate and its interval as text, with the decimals that give its column's largest number three figures."""
    largest = np.nanmax(np.abs(list(column.values())))
    decimals = int(np.clip(2 - np.floor(np.log10(largest)), 0, 8)) if largest >= 1 or 0 < largest < 0.1 else 2
    value, low, high = (f"{number:.{decimals}f}" for number in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def learning_curves(
    index: int, task: str, methods: dict[str, list[LoggedRun]], metric: str, colours: dict[str, str]
) -> Section:
    figure, numbers, handles = Figure((10, 3.5 + 0.2 * len(methods))), [], []
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for method, runs in methods.items():
        grid, table = statistics.on_common_grid([run.curve(metric) for run in runs])
        estimate = bootstrap(interquartile_mean, [table]) if len(grid) else Estimate(grid, grid, grid)
        # Seeds' own times may not overlap at all, since only the first compiles. Their steps do.
        seconds = np.mean([np.interp(grid, *run.curve("seconds")) for run in runs], 0)
        for axes, x in ((by_steps, grid), (by_time, seconds)):
            (line,) = axes.plot(x, estimate.value, color=colours[method], marker="o" * (len(grid) == 1))
            axes.fill_between(x, estimate.low, estimate.high, color=colours[method], alpha=0.2, linewidth=0)
        handles.append(line)
        columns = ("step", "seconds", "IQM", "low", "high")
        numbers += [
            {"method": method, **dict(zip(columns, row, strict=True))}
            for row in zip(grid, seconds, *estimate, strict=True)
        ]
    budgets = [run.steps[-1] for runs in methods.values() for run in runs]
    by_steps.set(
        xlabel="environment steps", ylabel=metric, xscale="log" if max(budgets) > 30 * min(budgets) else "linear"
    )
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel="seconds", xlim=(0, None))
    labels = [_wrapped(f"{method} (n={len(runs)})") for method, runs in methods.items()]
    figure.legend(handles, labels, loc="outside lower center", ncols=2)
    caption = (
        "The IQM over seeds and its 95% interval at each step, on a grid of the steps that all of a method's "
        "seeds cover. Time is their mean to reach each step, compiling included."
    )
    return Section(f"curves-{index}", task, caption, figure, numbers)


def _wrapped(name: str) -> str:
    return textwrap.fill(name, 60, max_lines=3)


def sections(tasks: Tasks, metric: str, baseline: str | None, exported: bool) -> Iterator[Section]:
    methods = list(dict.fromkeys(name for found in tasks.values() for name in found))
    colours = {name: f"C{index}" for index, name in enumerate(methods)}
    yield final_scores(tasks, metric)
    if len(tasks) > 1:
        yield aggregate(tasks, metric, colours)
    for index, (task, found) in enumerate(tasks.items(), 1):
        yield learning_curves(index, task, found, metric, colours)
    if len(methods) > 1:
        yield improvement(tasks, metric, colours, baseline)
    if exported:
        yield paper_table(tasks, metric, methods, baseline)
