"""Robust summaries over seeds and tasks (Agarwal et al. 2021).

Scores come as one array for each task, with seeds along the last axis. Tasks may have different numbers of seeds.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

FEWEST_SEEDS = 3
RESAMPLES = 2000
_MOST_NUMBERS = 2**22


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    """The 95% interval, or NaN where some task has too few seeds for one."""
    high: np.ndarray


def interquartile_mean(*tasks: np.ndarray) -> np.ndarray:
    """The mean of the middle half of all runs."""
    return stats.trim_mean(np.concatenate(tasks, -1), 0.25, axis=-1)


def probability_of_improvement(*tasks: np.ndarray) -> np.ndarray:
    """The chance that a run of one method beats a run of another, ties counting half, averaged over tasks.

    The first half of `tasks` is the one method's, and the second half the other's.
    """
    pairs = zip(tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :], strict=True)
    return np.mean(
        [(np.sign(ours[..., :, None] - theirs[..., None, :]).mean((-1, -2)) + 1) / 2 for ours, theirs in pairs], 0
    )


def bootstrap(statistic: Callable[..., np.ndarray], tasks: Sequence[np.ndarray]) -> Estimate:
    """A percentile interval from a stratified bootstrap: seeds are resampled within each task."""
    value = statistic(*tasks)
    if min(task.shape[-1] for task in tasks) < FEWEST_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    rng = np.random.default_rng(0)
    picks = [rng.integers(task.shape[-1], size=(RESAMPLES, task.shape[-1])) for task in tasks]
    # A few resamples at a time, since a statistic may copy every score, or compare each seed with every other.
    together = max(1, _MOST_NUMBERS // sum(max(task.size, task.shape[-1] ** 2) for task in tasks))
    resampled = [
        statistic(*(task[..., pick[start : start + together]] for task, pick in zip(tasks, picks, strict=True)))
        for start in range(0, RESAMPLES, together)
    ]
    return Estimate(value, *np.percentile(np.concatenate(resampled, -1), [2.5, 97.5], axis=-1))


def on_common_grid(curves: Sequence[tuple[np.ndarray, np.ndarray]], points: int = 60) -> tuple[np.ndarray, np.ndarray]:
    """Curves `(x, y)` interpolated over the range that all of them cover: the grid, and a `point seed` table."""
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.linspace(start, end, points)) if start <= end else np.zeros(0)
    return grid, np.stack([np.interp(grid, x, y) for x, y in curves], -1)
