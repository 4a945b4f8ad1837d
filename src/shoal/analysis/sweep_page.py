"""A sweep's page and spreadsheets."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter

from shoal.analysis.pages import Section, shortened
from shoal.analysis.tables import as_csv
from shoal.settings import syntax
from shoal.settings.axes import Axis, Range
from shoal.storage.sweeps import Sweep, Trial

_MARKS: dict[str, dict[str, Any]] = {
    "done": {"marker": "o", "color": "C0", "alpha": 0.8},
    "stopped": {"marker": "o", "color": "C0", "markerfacecolor": "none"},
    "waiting": {"marker": ".", "color": "grey"},
    "failed": {"marker": "x", "color": "C3"},
    "best": {"marker": "*", "color": "C1", "markersize": 15},
}
_COLUMNS = 3


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _cell(value: Any) -> Any:
    return value if _is_number(value) or isinstance(value, str) else syntax.show(value)


def _short(value: Any) -> str:
    return shortened(str(_cell(value)), 40)


def _trial_rows(sweep: Sweep) -> list[dict[str, Any]]:
    return [{key: _cell(value) if key in sweep.vary else value for key, value in row.items()} for row in sweep.rows()]


def _copy_rows(sweep: Sweep) -> list[dict[str, Any]]:
    return [{"step": copy.step, "trial": copy.trial, "copied": copy.source, **copy.values} for copy in sweep.copies]


def spreadsheets(sweep: Sweep) -> dict[str, bytes]:
    return {"trials.csv": as_csv(_trial_rows(sweep))} | (
        {"copies.csv": as_csv(_copy_rows(sweep))} if sweep.copies else {}
    )


def title(sweep: Sweep) -> str:
    method = {"grid": "A grid of {} points", "search": "A search of {} trials", "pbt": "A population of {}"}
    names = ["several" if key in sweep.vary else _short(sweep.resolved[key]) for key in ("algorithm", "environment")]
    return f"{method[sweep.method].format(sweep.count)}: {names[0]} on {names[1]}"


def sections(sweep: Sweep) -> Iterator[Section]:
    best = sweep.trials[sweep.winner["trial"]] if sweep.winner else None
    if best:
        yield _winner(sweep, best)
    yield _against_each(sweep, best)
    if sweep.method == "grid" and len(sweep.vary) == 2 and any(trial.score is not None for trial in sweep.trials):
        yield _both(sweep)
    if sweep.method == "pbt":
        yield _paths(sweep, best)
    yield _curves(sweep, best)
    rows = _trial_rows(sweep)
    ranked = sorted(
        rows, key=lambda row: (row["status"] != "done", math.inf if row["score"] is None else -row["score"])
    )
    ranked.sort(key=lambda row: not best or row["trial"] != best.number)
    caption = f"A score is the last {sweep.metric}, as the mean over the trial's seeds."
    yield Section("trials", "Trials", caption, None, rows, [_shown(row) for row in ranked])
    if sweep.copies:
        caption = "Each took the other's networks, optimisers and replay, and went on with these values."
        yield Section(
            "copies", "Who copied whom", caption, None, _copy_rows(sweep), list(map(_shown, _copy_rows(sweep)))
        )


def _shown(row: dict[str, Any]) -> dict[str, str]:
    texts = {key: "" if value is None else str(value) for key, value in row.items()}
    return texts | ({"score": f"{row['score']:.4g}"} if row.get("score") is not None else {})


def _winner(sweep: Sweep, best: Trial) -> Section:
    assert sweep.winner
    winner, rows = sweep.winner, []

    def add(basis: str, score: float | None) -> None:
        rows.append({sweep.metric: "failed" if score is None else f"{score:.4g}", "measured on": basis})

    if winner["fresh_seeds"]:
        each = ", ".join("failed" if score is None else f"{score:.4g}" for score in winner["fresh_scores"])
        add(f"Fresh seeds, trained with best.yaml, which scored {each}", winner["score"])
    if winner["on_fresh_episodes"] is not None:
        add("Fresh episodes, played by this trial's best policy", winner["on_fresh_episodes"])
    add("The episodes that chose it, which flatter it", winner["when_chosen"])
    ending = ", at the end of the path that best.yaml holds as a schedule" * bool(sweep.lineage(best)[1])
    return Section("winner", f"The best: {best.name}", f"{syntax.as_words(sweep.values_now(best))}{ending}", table=rows)


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    rows, columns = math.ceil(count / _COLUMNS), min(count, _COLUMNS)
    figure = Figure((max(7, 3.6 * columns), 0.4 + 3.2 * rows))
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _scale(axis: Axis) -> str | None:
    """The scale to draw a setting on, `log` or `linear`, or `None` if its values are not all numbers."""
    if not all(map(_is_number, axis.extremes)):
        return None
    low, high = min(axis.extremes), max(axis.extremes)
    return "log" if (axis.log if isinstance(axis, Range) else low > 0 and high >= 10 * low) else "linear"


def _plain_numbers(ticks: Any) -> None:
    """Labels a logarithmic axis with plain numbers. Its own would be mathematics, which pages leave as text."""
    if ticks.get_scale() == "log":
        ticks.set_major_formatter("{x:g}")
        ticks.set_minor_formatter(LogFormatter())


def _index_on(axis: Axis, value: Any) -> int:
    return list(map(syntax.show, axis.extremes)).index(syntax.show(value))


def _against_each(sweep: Sweep, best: Trial | None) -> Section:
    figure, panels = _panels(len(sweep.vary))
    kinds = {trial.number: "best" if trial is best else trial.status for trial in sweep.trials}
    drawn = [trial for trial in sweep.trials if trial.score is not None or trial.status == "failed"]
    for axes, (key, axis) in zip(panels, sweep.vary.items(), strict=True):
        scale = _scale(axis)
        axes.set(xlabel=key, ylabel=sweep.metric, xscale=scale or "linear")
        _plain_numbers(axes.xaxis)
        if not scale:
            axes.set_xticks(range(len(axis)), map(_short, axis.extremes), rotation=20, ha="right")
            axes.set_xlim(-0.5, len(axis) - 0.5)
        for trial in sorted(drawn, key=lambda trial: trial is best):
            value = sweep.values_now(trial)[key]
            x, marks = value if scale else _index_on(axis, value), _MARKS[kinds[trial.number]]
            if trial.score is None:
                axes.plot(x, 0, transform=axes.get_xaxis_transform(), clip_on=False, **marks)
            else:
                axes.plot(x, trial.score, **marks)
    present = [kind for kind in _MARKS if any(kinds[trial.number] == kind for trial in drawn)]
    handles = [Line2D([], [], linestyle="", **_MARKS[kind]) for kind in present]
    figure.legend(handles, present, loc="outside lower center", ncols=len(_MARKS))
    caption = "Each trial's last score. One that was stopped early is shown where it stood then."
    if sweep.method == "pbt":
        caption = "Each member's last score, against the values that it ended with."
    return Section("settings", "The score against each setting", caption, figure)


def _both(sweep: Sweep) -> Section:
    (down, rows), (across, columns) = sweep.vary.items()
    table = np.array([trial.score for trial in sweep.trials], float).reshape(len(rows), len(columns))
    figure = Figure((min(14, 3.5 + 0.8 * len(columns)), min(12, 1.3 + 0.5 * len(rows))))
    axes = figure.subplots()
    image = axes.imshow(table, aspect="auto", origin="lower")
    figure.colorbar(image, label=sweep.metric)
    axes.set_xticks(range(len(columns)), map(_short, columns.extremes), rotation=20, ha="right")
    axes.set_yticks(range(len(rows)), map(_short, rows.extremes))
    axes.set(xlabel=across, ylabel=down)
    for (row, column), score in np.ndenumerate(table) if max(table.shape) <= 12 else ():
        colour = "white" if score < (np.nanmin(table) + np.nanmax(table)) / 2 or not np.ptp(table) else "black"
        axes.text(column, row, "none" if np.isnan(score) else f"{score:.4g}", ha="center", va="center", color=colour)
    return Section("grid", "Both settings", "The last score at each point of the grid.", figure)


def _paths(sweep: Sweep, best: Trial | None) -> Section:
    figure, panels = _panels(len(sweep.vary))
    paths = [(trial, [copy for copy in sweep.copies if copy.trial == trial.number], trial) for trial in sweep.trials]
    styles: list[dict[str, Any]] = [{"color": "C0", "alpha": 0.45, "linewidth": 1}] * len(paths)
    if best:
        paths.append((*sweep.lineage(best), best))
        styles.append({"color": "C1", "linewidth": 2.5})
    for axes, (key, axis) in zip(panels, sweep.vary.items(), strict=True):
        for (first, copies, last), style in zip(paths, styles, strict=True):
            steps, values = (
                [0, *(copy.step for copy in copies)],
                [first.values[key], *(copy.values[key] for copy in copies)],
            )
            axes.step([*steps, max(last.step or 0, steps[-1])], [*values, values[-1]], where="post", **style)
        axes.set(xlabel="environment steps", ylabel=key, yscale=_scale(axis), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        _plain_numbers(axes.yaxis)
    caption = "Each member's value, which jumps when it copies another. The thick line follows the winner's ancestors."
    return Section("paths", "Each setting's path", caption, figure)


def _curves(sweep: Sweep, best: Trial | None) -> Section:
    figure, (axes,) = _panels(1)
    for trial in sorted(sweep.trials, key=lambda trial: trial is best):
        style: Any = (
            {"color": "C1", "linewidth": 2} if trial is best else {"color": "C0", "alpha": 0.35, "linewidth": 1}
        )
        for curve in filter(None, trial.curves):
            axes.plot(*zip(*curve, strict=True), marker="o" * (len(curve) == 1), **style)
    axes.set(xlabel="environment steps", ylabel=sweep.metric, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return Section("trial-curves", "Learning curves", "Every seed of every trial. The winner's are thick.", figure)
