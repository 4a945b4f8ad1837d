"""Robust summaries over seeds and tasks (Agarwal et al. 2021), with 95% intervals that hold from three seeds up.

Scores come as one array for each task, with seeds along the last axis. Tasks may have different numbers of seeds.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

FEWEST_SEEDS = 3
RESAMPLES = 2000
TAIL = 0.025
"""The chance that the true value lies beyond each end of an interval."""
_FEWEST_RESAMPLES = 100
"""The fewest resamples of each task."""
_MOST_NUMBERS = 2**22


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    """The 95% interval, or NaN where the data are too few for one, or show no spread."""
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


def improvement_with_interval(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The probability of improvement, with the mid-p interval of a share of wins in independent trials.

    However the scores are distributed, the estimate varies no more than such a share does, with a trial for each seed
    of the smallest group on each task. Resampling would find no doubt at all where three runs beat three others, as
    they do by chance one time in twenty.
    """
    value, fewest = probability_of_improvement(*ours, *theirs), min(map(len, (*ours, *theirs)))
    if fewest < FEWEST_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    trials = fewest * len(ours)
    return Estimate(value, _lowest_share(float(value), trials), 1 - _lowest_share(1 - float(value), trials))


def _lowest_share(share: float, trials: int) -> np.ndarray:
    """The chance of a win at which more wins than were seen, and half of exactly as many, have probability `TAIL`."""
    wins, losses = share * trials, (1 - share) * trials

    def excess(chance: float) -> float:
        more = special.betainc(wins + 1, losses, chance) if losses else 0.0
        return (special.betainc(wins, losses + 1, chance) + more) / 2 - TAIL

    return np.float64(optimize.brentq(excess, 0, 1) if wins else 0)  # type: ignore[return-value]


def bootstrap(statistic: Callable[..., np.ndarray], tasks: Sequence[np.ndarray]) -> Estimate:
    """Student's interval around a statistic of location, with its standard error from a stratified bootstrap.

    Percentiles of the resamples would never reach beyond the scores, and three scores all lie on one side of the
    truth one time in four. Resampling also cannot show that a run might have landed far from the others of its task,
    so each end allows, in quadrature, for one run that did.
    """
    value = statistic(*tasks)
    seeds = np.array([task.shape[-1] for task in tasks])
    if seeds.min() < FEWEST_SEEDS:
        return Estimate(value, value * np.nan, value * np.nan)
    rng, count = np.random.default_rng(0), max(_FEWEST_RESAMPLES, RESAMPLES // len(tasks))
    parts = np.stack([_variance_from([task], statistic, tasks, count, rng) for task in range(len(tasks))], -1)
    summed = np.where(parts.any(-1), parts.sum(-1), np.nan)
    freedom = summed**2 / (parts**2 / (seeds - 1)).sum(-1)  # Welch and Satterthwaite's.
    # One task alone may never move a quartile across a gap between scores, as all of them together do.
    together = _variance_from(range(len(tasks)), statistic, tasks, RESAMPLES, rng) if len(tasks) > 1 else summed
    variance = np.maximum(summed, together)
    margin = stats.t.isf(TAIL, freedom) * np.sqrt(variance)
    down, up = (statistic(*_with_one_run_moved(tasks, upwards)) - value for upwards in (False, True))
    return Estimate(value, value - np.hypot(margin, down), value + np.hypot(margin, up))


def _with_one_run_moved(tasks: Sequence[np.ndarray], upwards: bool) -> list[np.ndarray]:
    """The scores if the worst run of all had done as well as the best, or the best as badly as the worst."""
    scores = np.concatenate(tasks, -1)
    worst, best = scores.argmin(-1, keepdims=True), scores.argmax(-1, keepdims=True)
    moved, to = (worst, best) if upwards else (best, worst)
    np.put_along_axis(scores, moved, np.take_along_axis(scores, to, -1), -1)
    return np.split(scores, np.cumsum([task.shape[-1] for task in tasks[:-1]], dtype=int), -1)


def _variance_from(
    chosen: Sequence[int],
    statistic: Callable[..., np.ndarray],
    tasks: Sequence[np.ndarray],
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """The variance of the statistic over `count` resamples of the seeds of the `chosen` tasks."""
    seeds = min(tasks[index].shape[-1] for index in chosen)
    # A few resamples at a time, since a statistic may copy every score.
    batches = np.array_split(np.arange(count), min(count, 1 + count * sum(map(np.size, tasks)) // _MOST_NUMBERS))

    def resampled(batch: np.ndarray) -> np.ndarray:
        def picks(index: int, own: int) -> np.ndarray:
            return (
                rng.integers(own, size=(len(batch), own))
                if index in chosen
                else np.tile(np.arange(own), (len(batch), 1))
            )

        return statistic(*(task[..., picks(index, task.shape[-1])] for index, task in enumerate(tasks)))

    values = np.concatenate(list(map(resampled, batches)), -1)
    # Without the shift, rounding would give equal values a variance. The factor makes that of a mean unbiased.
    return (values - values[..., :1]).var(-1) * seeds / (seeds - 1)


def mean_with_interval(scores: np.ndarray, lowest: float, highest: float) -> Estimate:
    """The mean of episodes' scores. Each end of Student's interval is taken as if one more had met that extreme.

    An outcome may be too rare to have been seen. Without this, 128 wins in a row would rule out every loss.
    """
    value = scores.mean()
    if len(scores) < FEWEST_SEEDS or lowest == highest:
        return Estimate(value, value * np.nan, value * np.nan)
    worse, better = np.append(scores, lowest), np.append(scores, highest)
    factor = stats.t.isf(TAIL, len(scores) - 1) / np.sqrt(len(scores) + 1)
    return Estimate(value, worse.mean() - factor * worse.std(ddof=1), better.mean() + factor * better.std(ddof=1))


def on_common_grid(curves: Sequence[tuple[np.ndarray, np.ndarray]], points: int = 60) -> tuple[np.ndarray, np.ndarray]:
    """Curves `(x, y)` interpolated over the range that all of them cover: the grid, and a `point seed` table."""
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.linspace(start, end, points)) if start <= end else np.zeros(0)
    return grid, np.stack([np.interp(grid, x, y) for x, y in curves], -1)
