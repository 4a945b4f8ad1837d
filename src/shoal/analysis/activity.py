"""Analyses of a recording's `hidden` units, for one agent. Steps at which it is dead or waiting are left out.

A variable is named as in the recording. `NAME[i]` or `NAME[i,j]` picks a component, by default the first.
"""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import KFold, cross_val_predict

from shoal.storage.recording import Recording
from shoal.support.errors import UsageError

FEWEST_EPISODES = 10
"""To decode at a step, this many episodes must have reached it."""
_MOST_CLASSES = 12
_MOST_TIMES = 30
_SHUFFLES = 3
_PENALTIES = np.logspace(-3, 3, 7)


class Components(NamedTuple):
    trajectories: np.ndarray
    """`episode time component`."""
    explained_variance: np.ndarray
    """Each component's share."""
    loadings: np.ndarray
    """`component unit`."""


class EventAverage(NamedTuple):
    lags: np.ndarray
    mean: np.ndarray
    """`lag unit`."""
    counts: np.ndarray
    """Events that contribute at each lag."""


class Tuning(NamedTuple):
    levels: np.ndarray
    """The variable's values, or its mean in each of equally filled bins."""
    mean: np.ndarray
    """`level unit`."""
    selectivity: np.ndarray
    """The share of each unit's variance that the level explains."""


class Decoding(NamedTuple):
    times: np.ndarray
    score: np.ndarray
    shuffled: np.ndarray
    """The score with the variable permuted across episodes."""
    metric: str
    weights: np.ndarray
    """`time unit`: the size of each unit's weight in a decoder fitted to all episodes."""


class Values(NamedTuple):
    label: str
    table: np.ndarray
    """`episode time`, with NaN where the variable is absent. Text is numbered from 1."""
    names: np.ndarray | None


def read_hidden(path: str | Path, agent: int = 0) -> np.ndarray:
    """`episode time unit`."""
    with Recording(path) as recording:
        recording.axes("hidden")
        if not 0 <= agent < recording.shape("hidden")[2]:
            raise UsageError(
                f"There is no agent {agent}. This recording has agents 0-{recording.shape('hidden')[2] - 1}."
            )
        hidden = recording.read("hidden", np.s_[:, :, agent])
        for flag in {"alive", "acting"} & set(recording.names):
            hidden[recording.read(flag, np.s_[:, :, agent]) != 1] = np.nan
    if np.isnan(hidden).all():
        raise UsageError(f"Agent {agent} has no activity in this recording. Choose one that a network played.")
    return hidden[..., ~np.isnan(hidden).all((0, 1))]  # Another team's network may be wider.


def read_values(path: str | Path, variable: str, agent: int = 0) -> Values:
    with Recording(path) as recording:
        match = None if variable in recording.names else re.fullmatch(r"(.*)\[(\d+(?:, ?\d+)*)\]", variable)
        name, picked = (match[1], [int(part) for part in match[2].split(",")]) if match else (variable, [])
        axes = recording.axes(name)
        sizes = [
            size
            for axis, size in zip(axes, recording.shape(name), strict=True)
            if axis not in ("episode", "time", "agent")
        ]
        picked += [0] * (len(sizes) - len(picked))
        if len(picked) > len(sizes) or any(index >= size for index, size in zip(picked, sizes, strict=True)):
            raise UsageError(f"'{variable}' is out of range: {name} has components of shape {sizes}.")
        rest, fixed = iter(picked), {"episode": slice(None), "time": slice(None), "agent": agent}
        table, names = recording.read(name, tuple(fixed[axis] if axis in fixed else next(rest) for axis in axes)), None
        steps = recording.shape("hidden")[1]
    if table.dtype == object:
        names = np.unique(table[table != ""])
        table = np.where(table == "", np.nan, np.searchsorted(names, table) + 1)
    table = np.broadcast_to(table.reshape(len(table), -1), (len(table), steps))
    return Values(f"{name}{picked}" if np.prod(sizes) > 1 else name, table.astype(float), names)


def _is_categorical(values: Values) -> bool:
    levels = np.unique(values.table[np.isfinite(values.table)])
    return (
        values.names is not None or len(levels) <= 2 or (len(levels) <= _MOST_CLASSES and bool(np.all(levels % 1 == 0)))
    )


def principal_components(recording: str | Path, count: int = 3, *, agent: int = 0) -> Components:
    """One set of components, fitted to every step of every episode.

    Args:
        recording: What `record` wrote.
        count: How many components.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.

    Returns:
        `trajectories` with axes `episode time component`, each component's `explained_variance`, and its `loadings`.

    Example:
        >>> shoal.principal_components(recording, 2).explained_variance.shape
        (2,)
    """
    hidden = read_hidden(recording, agent)
    real = np.isfinite(hidden).all(-1)
    with warnings.catch_warnings(category=RuntimeWarning, action="ignore"):  # Silenced units have no variance.
        pca = PCA(min(count, *hidden[real].shape), svd_solver="full").fit(hidden[real].astype(float))
    return Components(
        (hidden - pca.mean_) @ pca.components_.T, np.nan_to_num(pca.explained_variance_ratio_), pca.components_
    )


def event_average(recording: str | Path, event: str = "reward", window: int = 10, *, agent: int = 0) -> EventAverage:
    """Mean activity around each step at which a variable becomes non-zero.

    Args:
        recording: What `record` wrote.
        event: The variable.
        window: Steps before and after.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.

    Returns:
        The `lags`, the `mean` with axes `lag unit`, and the `counts` of events at each lag.

    Example:
        >>> shoal.event_average(recording, "reward", window=1).lags.tolist()
        [-1, 0, 1]
    """
    hidden = np.pad(read_hidden(recording, agent), [(0, 0), (window, window), (0, 0)], constant_values=np.nan)
    active = np.nan_to_num(read_values(recording, event, agent).table) != 0
    episode, time = np.nonzero(np.diff(active.astype(int), prepend=0) == 1)
    means, counts = [], []
    for offset in range(2 * window + 1):
        rows = hidden[episode, time + offset]
        rows = rows[np.isfinite(rows).all(-1)]
        means.append(rows.mean(0) if len(rows) else np.full(hidden.shape[-1], np.nan))
        counts.append(len(rows))
    return EventAverage(np.arange(-window, window + 1), np.array(means), np.array(counts))


def tuning(recording: str | Path, variable: str, bins: int = 8, *, agent: int = 0) -> Tuning:
    """Each unit's mean activity at each level of a variable.

    Args:
        recording: What `record` wrote.
        variable: Its name in the recording. `NAME[i]` or `NAME[i,j]` picks a component, by default the first.
        bins: How many equally filled levels a continuous variable is cut into.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.

    Returns:
        The `levels`, the `mean` with axes `level unit`, and each unit's `selectivity`: the share of its variance
        that the level explains.

    Example:
        >>> shoal.tuning(recording, "observation[2]", bins=3).levels.shape
        (3,)
    """
    hidden, values = read_hidden(recording, agent), read_values(recording, variable, agent)
    real = np.isfinite(hidden).all(-1) & np.isfinite(values.table)
    rows, seen = hidden[real].astype(float), values.table[real]
    if not len(seen):
        raise UsageError(f"'{variable}' has no value at any recorded step.")
    binned = (
        seen if _is_categorical(values) else np.digitize(seen, np.quantile(seen, np.linspace(0, 1, bins + 1)[1:-1]))
    )
    _, group, sizes = np.unique(binned, return_inverse=True, return_counts=True)
    mean = np.array([rows[group == index].mean(0) for index in range(len(sizes))])
    levels = np.bincount(group, seen) / sizes
    selectivity = sizes @ (mean - rows.mean(0)) ** 2 / len(rows) / np.maximum(rows.var(0), 1e-12)
    return Tuning(levels if values.names is None else values.names[levels.astype(int) - 1], mean, selectivity)


def decode(recording: str | Path, variable: str, *, agent: int = 0) -> Decoding:
    """How well a linear read-out recovers a variable at each of up to 30 times, on episodes that it was not fitted to.

    A variable with few whole values is classified, and any other is regressed, both with a ridge penalty.

    Args:
        recording: What `record` wrote.
        variable: Its name in the recording. `NAME[i]` or `NAME[i,j]` picks a component, by default the first.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.

    Returns:
        The `times` that ten episodes reached, and at each the `score`, the `shuffled` score and the units' `weights`.
        `metric` says what the scores are.

    Example:
        >>> shoal.decode(recording, "observation[2]").metric
        'R²'
    """
    hidden, values = read_hidden(recording, agent), read_values(recording, variable, agent)
    real, classify = np.isfinite(hidden).all(-1) & np.isfinite(values.table), _is_categorical(values)
    model, measure = (
        (RidgeClassifierCV(_PENALTIES), balanced_accuracy_score) if classify else (RidgeCV(_PENALTIES), r2_score)
    )
    usable = [
        time for time in np.flatnonzero(real.sum(0) >= FEWEST_EPISODES) if np.ptp(values.table[real[:, time], time]) > 0
    ]
    times = np.array(usable, int)[np.linspace(0, len(usable) - 1, min(len(usable), _MOST_TIMES)).astype(int)]
    rng, scores, weights = np.random.default_rng(0), [], []
    for time in times:
        # One row for each episode, so no episode is on both sides of a split.
        rows, target = hidden[real[:, time], time].astype(float), values.table[real[:, time], time]
        target = np.unique(target, return_inverse=True)[1] if classify else target
        targets = [target, *(rng.permutation(target) for _ in range(_SHUFFLES))]
        with warnings.catch_warnings(action="ignore"):  # A rare class can be missing from a fold.
            scores.append(
                [
                    measure(y, cross_val_predict(model, rows, y, cv=KFold(5, shuffle=True, random_state=0)))
                    for y in targets
                ]
            )
            weights.append(np.linalg.norm(np.atleast_2d(model.fit(rows, target).coef_), axis=0))
    table = np.reshape(scores, (len(times), 1 + _SHUFFLES))
    metric = "balanced accuracy" if classify else "R²"
    return Decoding(
        times, table[:, 0], table[:, 1:].mean(1), metric, np.reshape(weights, (len(times), hidden.shape[-1]))
    )
