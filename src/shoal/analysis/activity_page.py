"""The page that `shoal inspect` writes."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shoal.analysis import activity, pages
from shoal.analysis.pages import Section
from shoal.storage.recording import Recording

_HEAT_MAPS = 4
_TRAJECTORIES = 60
_CURVES = 6


def render(
    path: Path, out: Path, variable: str, event: str | None, agent: int, export: Path | None
) -> list[tuple[Path, bytes]]:
    """The page and its exports, as files to write."""
    hidden, values = activity.read_hidden(path, agent), activity.read_values(path, variable, agent)
    with Recording(path) as recording:
        settings, attributes, names = recording.settings, recording.attributes, recording.names
        mean_return = (
            f", mean return {recording.read('episode_return').mean():.4g}" if "episode_return" in names else ""
        )
        facts = [
            f"Run {attributes['run']} at step "
            f"{attributes['checkpoint_step']:,}{', replayed open-loop' * int(attributes['open_loop'])}.",
            f"{len(hidden)} episodes, mean length {recording.lengths.mean():.4g}{mean_return}. "
            f"Agent {agent}, {hidden.shape[-1]} units.",
            *([f"Silenced units: {attributes['silenced']}."] if attributes["silenced"] else []),
        ]
    with pages.style():
        sections = [
            _heat_maps(hidden),
            _components(activity.principal_components(path, 10, agent=agent), values),
            _events(path, event or ("reward" if "reward" in names else "action"), hidden, agent),
            _tuning(activity.tuning(path, variable, agent=agent), values.label),
            _decoding(activity.decode(path, variable, agent=agent), values.label),
        ]
        title = f"{settings.get('label') or settings['algorithm']} on {settings['environment']}"
        return pages.render(out, title, facts, sections, export)[0]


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
    """`table` is `time unit`."""
    extent = (start - 0.5, start + len(table) - 0.5, table.shape[1] - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return axes.imshow(
        table.T, aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit, extent=extent, interpolation="nearest"
    )


def _heat_maps(hidden: np.ndarray) -> Section:
    real = np.isfinite(hidden).all(-1)
    numbers = np.flatnonzero(real.any(1))[:_HEAT_MAPS]
    shown, figure = hidden[: numbers[-1] + 1], Figure((10, 3.4))
    panels = figure.subplots(1, len(numbers), sharey=True, squeeze=False)[0]
    for index, axes in zip(numbers, panels, strict=True):
        image = _heat(axes, hidden[index, : np.flatnonzero(real[index])[-1] + 1], 0, np.nanmax(np.abs(shown)) or 1)
        axes.set(title=f"episode {index}", xlabel="step")
    panels[0].set_ylabel("unit")
    figure.colorbar(image, ax=panels, label="activity")
    return Section(
        "activity", "Activity", "Every unit through the first episodes.", figure, _by_episode(shown, "unit_")
    )


def _components(components: activity.Components, values: activity.Values) -> Section:
    figure = Figure((10, 3.8))
    plane, course, spectrum = figure.subplots(1, 3, width_ratios=[3, 3, 1.6])
    shown, colours = components.trajectories[:_TRAJECTORIES], values.table[:_TRAJECTORIES]
    first, second = shown[..., 0], shown[..., min(1, shown.shape[-1] - 1)]
    time = np.broadcast_to(np.arange(shown.shape[1]), first.shape)
    for axes, x, y in ((plane, first, second), (course, time, first)):
        axes.plot(x.T, y.T, color="0.8", linewidth=0.5, zorder=1)
        dots = axes.scatter(x, y, c=colours, s=12, cmap="viridis", zorder=2)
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
    return Section(
        "components", "Principal components", caption, figure, _by_episode(components.trajectories, "component_")
    )


def _events(path: Path, event: str, hidden: np.ndarray, agent: int) -> Section:
    average, title = activity.event_average(path, event, agent=agent), f"Around {event}"
    if not average.counts.any():
        return Section("events", title, f"{event} never became non-zero. Choose another variable with --event.")
    seen = average.counts > 0
    lags, change = average.lags[seen], average.mean[seen] - np.nanmean(hidden, (0, 1))
    figure = Figure((10, 3.4))
    everything, strongest = figure.subplots(1, 2)
    figure.colorbar(
        _heat(everything, change, lags[0], np.abs(change).max() or 1), ax=everything, label="activity minus its mean"
    )
    everything.set(xlabel="steps from the event", ylabel="unit")
    for unit in np.argsort(-np.ptp(change, 0))[:_CURVES]:
        strongest.plot(lags, average.mean[seen, unit], ".-", label=f"unit {unit}")
    strongest.axvline(0, color="0.6", linestyle=":")
    strongest.set(xlabel="steps from the event", ylabel="mean activity")
    strongest.legend(loc="upper left", bbox_to_anchor=(1, 1))
    caption = (
        f"The mean over {average.counts[average.lags == 0][0]:,} steps at which {event} became non-zero, "
        "and the units that change most."
    )
    return Section(
        "events", title, caption, figure, _rows(average.mean, "unit_", lag=average.lags, events=average.counts)
    )


def _tuning(tuning: activity.Tuning, label: str) -> Section:
    figure = Figure((10, 3.4))
    everything, strongest = figure.subplots(1, 2)
    everything.bar(np.arange(len(tuning.selectivity)), tuning.selectivity)
    everything.set(xlabel="unit", ylabel="share of variance explained")
    for unit in np.argsort(-tuning.selectivity)[:_CURVES]:
        strongest.plot(tuning.levels, tuning.mean[:, unit], "o-", label=f"unit {unit}")
    strongest.set(xlabel=label, ylabel="mean activity")
    strongest.legend(loc="upper left", bbox_to_anchor=(1, 1))
    caption = "How much of each unit's variance the variable explains, over all steps, and the most selective units."
    return Section("tuning", f"Tuning to {label}", caption, figure, _rows(tuning.mean, "unit_", level=tuning.levels))


def _decoding(decoding: activity.Decoding, label: str) -> Section:
    title = f"Decoding {label}"
    if not len(decoding.times):
        return Section(
            "decoding",
            title,
            f"At no step does it vary across at least {activity.FEWEST_EPISODES} episodes. Record more of them.",
        )
    figure = Figure((10, 3))
    axes = figure.subplots()
    axes.plot(decoding.times, decoding.score, "o-", label="held-out episodes")
    axes.plot(decoding.times, decoding.shuffled, ".--", color="0.5", label="shuffled control")
    axes.set(
        xlabel="step", ylabel=decoding.metric, ylim=(max(-1, min(0, *decoding.score, *decoding.shuffled)) - 0.03, 1.05)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    caption = (
        "A linear read-out at each step, cross-validated over five folds of episodes. "
        "The control permutes the variable across episodes."
    )
    numbers = [
        {"time": t, "score": score, "shuffled": control} for t, score, control in zip(*decoding[:3], strict=True)
    ]
    return Section("decoding", title, caption, figure, numbers)
