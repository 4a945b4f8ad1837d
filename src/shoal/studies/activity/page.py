"""The page that `shoal inspect` writes."""

import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shoal.analysis import pages
from shoal.analysis.pages import Section
from shoal.storage.recording import Recording
from shoal.studies.activity import decoding, encoding, findings, geometry, nulls
from shoal.studies.activity.dynamics import FixedPoints, require_own
from shoal.studies.activity.nulls import LEVEL
from shoal.studies.activity.variables import Activity, Values, VariableLike, read_activity, read_values

_HEAT_MAPS = 4
_TRAJECTORIES = 60
_CURVES = 6
_LISTED_POINTS = 12


def render(
    path: Path,
    out: Path,
    variable: VariableLike,
    event: VariableLike | None,
    screened: Sequence[VariableLike],
    agent: int,
    export: Path | None,
    points: FixedPoints | None,
) -> list[tuple[Path, bytes]]:
    """The page and its exports, as files to write."""
    activity, values = read_activity(path, agent), read_values(path, variable, agent)
    with Recording(path) as recording:
        if points is not None:
            require_own(points, recording, agent)
        settings, attributes, names = recording.settings, recording.attributes, recording.names
        mean_return = (
            f", mean return {recording.read('episode_return').mean():.4g}" if "episode_return" in names else ""
        )
        facts = [
            f"Run {attributes['run']} at step "
            f"{attributes['checkpoint_step']:,}{', replayed open-loop' * int(attributes['open_loop'])}.",
            f"{len(activity.hidden)} episodes, mean length {recording.lengths.mean():.4g}{mean_return}. "
            f"Agent {agent}, {activity.hidden.shape[-1]} units.",
            *_interventions(attributes),
        ]
    events = read_values(path, event or ("reward" if "reward" in names else "action"), agent)
    components = geometry.components_of(activity, 10)
    with pages.style():
        sections = [
            _with_cautions(findings.section, path, activity, values, screened, agent),
            _with_cautions(_tuning, activity, values),
            _with_cautions(_decoding, activity, values),
            _with_cautions(_events, activity, events),
            _components(components, values, bool(export)),
            *([] if points is None else [_fixed_points(points, activity, components, values)]),
            _heat_maps(activity),
        ]
        title = f"{settings.get('label') or settings['algorithm']} on {settings['environment']}"
        return pages.render(out, title, facts, sections, export)[0]


def _interventions(attributes: dict[str, Any]) -> list[str]:
    if "intervention" not in attributes:  # The first release could only silence.
        return [f"Silenced units: {attributes['silenced']}."] * bool(attributes["silenced"])
    return list(map(_in_words, json.loads(attributes["intervention"])))


def _in_words(done: dict[str, Any]) -> str:
    if done["kind"] == "intervene":
        return f"Changed at each step by {done['function']}."
    target = f"units {','.join(map(str, done['units']))}" if "units" in done else "a direction"
    what = {"silence": "Silenced {}", "clamp": "Clamped {} at {:g}", "stimulate": "Stimulated {} by {:g}"}[done["kind"]]
    first, last = done["during"]
    agents, end = ",".join(map(str, done["agents"])), "the end" if last is None else last
    return f"{what.format(target, done['level'])} in agent(s) {agents}, from step {first} to {end}."


def _with_cautions(make: Callable[..., Section], *arguments: Any) -> Section:
    """Makes a section, and adds to its caption what its analysis warns of."""
    with warnings.catch_warnings(record=True, action="always", category=nulls.Caution) as caught:
        section = make(*arguments)
    cautions = dict.fromkeys(str(each.message) for each in caught if each.category is nulls.Caution)
    section.caption = " ".join([section.caption, *cautions])
    return section


def _rows(table: np.ndarray, prefix: str, **labels: Any) -> list[dict[str, Any]]:
    """A CSV row for each finite row of `table`, led by its labels."""
    return [
        {name: column[index] for name, column in labels.items()}
        | {f"{prefix}{at}": value for at, value in enumerate(row)}
        for index, row in enumerate(table)
        if np.isfinite(row).all()
    ]


def _by_episode(table: np.ndarray, prefix: str) -> list[dict[str, Any]]:
    episode, time = np.indices(table.shape[:2]).reshape(2, -1)
    return _rows(table.reshape(len(time), -1), prefix, episode=episode, time=time)


def _heat(axes: Any, table: np.ndarray, start: int, limit: float) -> Any:
    """Draws a heat map of `table`, whose axes are `time unit`."""
    extent = (start - 0.5, start + len(table) - 0.5, table.shape[1] - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return axes.imshow(
        table.T, aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit, extent=extent, interpolation="nearest"
    )


def _heat_maps(activity: Activity) -> Section:
    hidden, valid = activity
    numbers = np.flatnonzero(valid.any(1))[:_HEAT_MAPS]
    shown, figure = hidden[: numbers[-1] + 1], Figure((10, 3.4))
    panels = figure.subplots(1, len(numbers), sharey=True, squeeze=False)[0]
    for index, axes in zip(numbers, panels, strict=True):
        image = _heat(axes, hidden[index, : np.flatnonzero(valid[index])[-1] + 1], 0, np.nanmax(np.abs(shown)) or 1)
        axes.set(title=f"episode {index}", xlabel="step")
    panels[0].set_ylabel("unit")
    figure.colorbar(image, ax=panels, label="activity")
    return Section(
        "activity", "Activity", "Every unit through the first episodes.", figure, _by_episode(shown, "unit_")
    )


def _components(components: geometry.Components, values: Values, export: bool) -> Section:
    figure = Figure((10, 3.8))
    plane, course, spectrum = figure.subplots(1, 3, width_ratios=[3, 3, 1.6])
    played = np.flatnonzero(np.isfinite(components.trajectories[..., 0]).any(1))[:_TRAJECTORIES]
    shown, colours = components.trajectories[played], values.table[played]
    first, second = shown[..., 0], shown[..., min(1, shown.shape[-1] - 1)]
    time = np.broadcast_to(np.arange(shown.shape[1]), first.shape)
    for axes, x, y in ((plane, first, second), (course, time, first)):
        axes.plot(x.T, y.T, color="0.8", linewidth=0.5, zorder=1)
        dots = axes.scatter(x, y, c=colours, s=12, cmap=values.colour_map, zorder=2)
    plane.plot(first[:, 0], second[:, 0], "o", color="black", fillstyle="none", label="start")
    plane.legend()
    plane.set(xlabel="component 1", ylabel="component 2")
    course.set(xlabel="step", ylabel="component 1")
    figure.colorbar(dots, ax=course, label=values.label)
    spectrum.bar(np.arange(len(components.explained_variance)) + 1, components.explained_variance)
    spectrum.set(
        xlabel="component", ylabel="share of variance", xticks=range(1, len(components.explained_variance) + 1, 3)
    )
    caption = f"Fitted to all steps of all episodes. {len(shown)} episodes are drawn, coloured by {values.label}."
    numbers = _by_episode(components.trajectories, "component_") if export else []
    return Section("components", "Principal components", caption, figure, numbers)


def _fixed_points(points: FixedPoints, activity: Activity, components: geometry.Components, values: Values) -> Section:
    if not len(points.speed):
        return Section("dynamics", "Fixed points", "No fixed or slow point was found near the recorded activity.")
    kinds = np.where(points.stable, "stable", np.where(points.fixed, "unstable", "slow"))
    centre, plane = activity.hidden[activity.present].mean(0, float), [0, min(1, len(components.loadings) - 1)]
    placed = (points.hidden - centre) @ components.loadings[plane].T
    played = np.flatnonzero(activity.present.any(1))[:_TRAJECTORIES]
    x, y = np.moveaxis(components.trajectories[played][..., plane], -1, 0)

    figure = Figure((10, 4.2))
    space, spectrum = figure.subplots(1, 2, width_ratios=[3, 2])
    space.plot(x.T, y.T, color="0.85", linewidth=0.5, zorder=1)
    dots = space.scatter(x, y, 8, values.table[played], cmap=values.colour_map, zorder=2)
    figure.colorbar(dots, ax=space, label=values.label)
    angles = np.linspace(0, 2 * np.pi, 200)
    spectrum.plot(np.cos(angles), np.sin(angles), color="0.6", linewidth=1)
    for kind, marker, colour in (("stable", "o", "black"), ("unstable", "X", "C3"), ("slow", "D", "C1")):
        if (chosen := kinds == kind).any():
            space.scatter(*placed[chosen].T, 70, colour, marker=marker, edgecolors="white", label=kind, zorder=3)
            eigenvalues = points.eigenvalues[chosen][:_LISTED_POINTS]
            spectrum.scatter(eigenvalues.real, eigenvalues.imag, 9, colour, marker=marker, alpha=0.6, linewidths=0)
    for number, place in enumerate(placed[:_LISTED_POINTS]):
        space.annotate(str(number), place, (6, 5), textcoords="offset points")
    space.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    space.set(xlabel="component 1", ylabel="component 2")
    spectrum.set(xlabel="real part of eigenvalue", ylabel="imaginary part", aspect="equal")

    largest, growing = np.abs(points.eigenvalues[:, 0]), (np.abs(points.eigenvalues) > 1).sum(1)
    numbers = [
        {"point": at, "kind": kinds[at], "speed": points.speed[at], "largest_eigenvalue": largest[at]}
        | {f"unit_{unit}": value for unit, value in enumerate(points.hidden[at])}
        for at in range(len(kinds))
    ]
    table = [
        {
            "Point": str(at),
            "Kind": str(kinds[at]),
            "Speed": f"{points.speed[at]:.1e}",
            "Largest |eigenvalue|": f"{largest[at]:.3f}",
            "Growing directions": str(growing[at]),
        }
        for at in range(min(len(kinds), _LISTED_POINTS))
    ]
    caption = (
        f"{points.fixed.sum()} fixed and {(~points.fixed).sum()} slow point(s) under a constant input, without noise. "
        "A small push along an eigenvalue outside the circle grows. Points may lie far off this plane."
    )
    return Section("dynamics", "Fixed points", caption, figure, numbers, table)


def _against_null(axes: Any, share: np.ndarray, result: nulls.Tested) -> None:
    """Draws a bar for each unit: the tested effect against its null, or `share` if there is no null."""
    units, found, tested = np.arange(len(share)), result.p_value < LEVEL, np.isfinite(result.null).any()
    axes.bar(units, result.effect if tested else share, color=np.where(found, "C0", "0.75"))
    if tested:
        axes.hlines(np.quantile(result.null, 1 - LEVEL, axis=0), units - 0.5, units + 0.5, "black", linewidth=1)
        axes.set_title(f"{found.sum()} beyond chance, in blue. Black: 95% of the null", fontsize=9)
    axes.set(xlabel="unit", ylabel="share of variance" + (", beyond time" if tested else " explained"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _curves(axes: Any, x: np.ndarray, mean: np.ndarray, strength: np.ndarray, result: nulls.Tested) -> None:
    """Draws the mean activity of the strongest units, taking those beyond chance first."""
    for unit in np.lexsort((-strength, ~(result.p_value < LEVEL)))[:_CURVES]:
        p_value = "" if np.isnan(result.p_value[unit]) else f", p = {result.p_value[unit]:.3f}"
        axes.plot(x, mean[:, unit], ".-", label=f"unit {unit}{p_value}")
    axes.set_ylabel("mean activity")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _events(activity: Activity, event: Values) -> Section:
    average, title = encoding.event_average_of(activity, event), f"Around {event.label}"
    if not average.counts.any():
        return Section("events", title, f"{event.label} never became non-zero. Choose another variable with --event.")
    seen = average.counts > 0
    usual = activity.hidden.mean((0, 1), float, where=activity.present[..., None])
    lags, change = average.lags[seen], average.mean[seen] - usual
    tested = np.isfinite(average.effect).any()
    figure = Figure((10, 5.8 if tested else 3.4))
    axes = figure.subplot_mosaic("hc;nn" if tested else "hc", height_ratios=[3, 2] if tested else None)
    image = _heat(axes["h"], average.mean - usual, average.lags[0], np.abs(change).max() or 1)
    figure.colorbar(image, ax=axes["h"], label="activity minus its mean")
    axes["h"].set(xlabel="steps from the event", ylabel="unit", xlim=(lags[0] - 0.5, lags[-1] + 0.5))
    _curves(axes["c"], lags, average.mean[seen], np.ptp(change, 0), average)
    axes["c"].axvline(0, color="0.6", linestyle=":")
    axes["c"].set_xlabel("steps from the event")
    if tested:
        _against_null(axes["n"], average.effect, average)
    caption = (
        f"The mean over {average.counts.max():,} steps at which {event.label} became non-zero, "
        "and the units that change most."
    )
    return Section(
        "events", title, caption, figure, _rows(average.mean, "unit_", lag=average.lags, events=average.counts)
    )


def _tuning(activity: Activity, values: Values) -> Section:
    tuning, figure = encoding.tuning_of(activity, values), Figure((10, 3.4))
    everything, strongest = figure.subplots(1, 2, width_ratios=[3, 2])
    _against_null(everything, tuning.selectivity, tuning)
    _curves(strongest, tuning.levels, tuning.mean, tuning.selectivity, tuning)
    strongest.set_xlabel(values.label)
    caption = "How much of each unit's variance the variable explains, and the most selective units."
    numbers = _rows(tuning.mean, "unit_", level=tuning.levels)
    return Section("tuning", f"Tuning to {values.label}", caption, figure, numbers)


def _decoding(activity: Activity, values: Values) -> Section:
    result, title = decoding.decoding_of(activity, values), f"Decoding {values.label}"
    if not len(result.times):
        return Section("decoding", title, "There is nothing to decode.")
    figure = Figure((10, 3))
    axes, found = figure.subplots(), result.p_value < LEVEL
    low, high = np.quantile(result.null, [LEVEL, 1 - LEVEL], axis=0)
    axes.plot(result.times, result.score, "o-", markerfacecolor="white", label="held-out episodes")
    axes.plot(result.times[found], result.score[found], "o", color="C0", label="beyond chance")
    spread = np.abs([low - result.shuffled, high - result.shuffled])
    axes.errorbar(result.times, result.shuffled, spread, fmt=".--", color="0.6", label="null, 5% to 95%", zorder=1)
    axes.set(xlabel="step", ylabel=result.metric, ylim=(max(-1, min(0, *result.score, *low)) - 0.03, 1.05))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    caption = (
        "A linear read-out at each step, cross-validated over five folds of episodes. "
        "The null exchanges the variable between episodes, and p is corrected over the steps."
    )
    columns = {"time": result.times, "score": result.score, "shuffled": result.shuffled, "p_value": result.p_value}
    numbers = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return Section("decoding", title, caption, figure, numbers)
