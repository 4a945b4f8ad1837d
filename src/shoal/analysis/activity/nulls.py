"""The null of every analysis: whole episodes change places, so that each signal keeps its own slow structure."""

import warnings
from collections.abc import Callable
from typing import Self

import numpy as np
from scipy import sparse

from shoal.support.errors import UsageError

FEWEST_EPISODES = 10
Steps = tuple[np.ndarray, np.ndarray]
"""An index into tables with axes `episode time`, whose result has axes `episode step`."""
Columns = Callable[[Steps], np.ndarray]
"""Gives a table with axes `episode step column`. Only one block of it exists at a time."""
ROUNDING = 1e-9
_BLOCK_EPISODES = (5, 20)
_BLOCK_STEPS = 2**14
_POOLED_STEPS = 20


class Caution(UserWarning):
    """Something that the reader of a result must know."""


def caution(message: str) -> None:
    warnings.warn(message, Caution, stacklevel=2)


def at_least(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < least:
            raise UsageError(f"{name} must be a whole number of at least {least}, not {count!r}.")


class Tested:
    """What a result holds beside the fields that it unpacks to."""

    p_value: np.ndarray
    """The chance that the null gives an effect this clear in *any* of the units or times."""
    p_uncorrected: np.ndarray
    """The chance that it gives one this large in this unit or at this time."""
    effect: np.ndarray
    """What was tested, measured as the null is."""
    null: np.ndarray
    """The effects under each exchange of episodes, along a new first axis."""

    def tested(self, effects: np.ndarray) -> Self:
        self.effect, self.null, (self.p_value, self.p_uncorrected) = effects[0], effects[1:], p_values(effects)
        return self


def p_values(effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Corrected by the largest standardised effect (Westfall and Young 1993), and uncorrected.

    `effects[0]` is as observed, and the others are under exchanges. The observed one counts among them, so no p is 0.
    """
    spread = effects.std(0)
    scores = np.where(spread > ROUNDING, (effects - effects.mean(0)) / np.maximum(spread, ROUNDING), -np.inf)
    largest = scores.max(axis=tuple(range(1, effects.ndim)), keepdims=True, initial=-np.inf)
    corrected, uncorrected = (
        np.where(np.isnan(spread), np.nan, (null >= scores[0] - 1e-6).mean(0)) for null in (largest, scores)
    )
    return corrected, uncorrected


def has_enough_episodes(real: np.ndarray, label: str) -> bool:
    if (count := real.any(1).sum()) < FEWEST_EPISODES:
        caution(f"'{label}' has no p-value: a null needs {FEWEST_EPISODES} episodes, and it has {count}.")
    return count >= FEWEST_EPISODES


def all_steps(real: np.ndarray) -> list[Steps]:
    """Every step at which `real` holds, in blocks within which nothing is exchanged."""
    episode, time = np.nonzero(real)
    pieces = (np.s_[None, start : start + _BLOCK_STEPS] for start in range(0, len(time), _BLOCK_STEPS))
    return [(episode[piece], time[piece]) for piece in pieces]


def exchangeable_steps(real: np.ndarray) -> list[Steps]:
    """Blocks of episodes of like length, each cut to its shortest.

    Every pairing within a block then has as many steps, the true one included. If they are also at the same times,
    the test is exact.
    """
    counts, time = real.sum(1), np.nonzero(real)[1]
    starts = np.cumsum(counts) - counts
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(counts))  # They may be recorded by condition.
    episodes = shuffled[np.argsort(counts[shuffled], kind="stable")]
    size = np.clip(len(episodes) // 4, *_BLOCK_EPISODES) if np.ptp(counts[episodes]) else _BLOCK_EPISODES[1]
    return [
        (block[:, None], time[starts[block, None] + np.arange(counts[block].min())])
        for block in np.array_split(episodes, max(1, len(episodes) // size))
    ]


def without_time_course(columns: Columns, blocks: list[Steps]) -> Columns:
    """Each episode's departure from the others of its block, so that a drift that all share explains nothing.

    Where gaps put a block's episodes at different times, the mean at each time is taken away too.
    """
    if any(np.ptp(time, 0).any() for _, time in blocks):
        columns = _less_mean_at_each_time(columns, blocks)

    def departures(steps: Steps) -> np.ndarray:
        table = columns(steps)
        return table - table.mean(0, float)

    return departures


def _less_mean_at_each_time(columns: Columns, blocks: list[Steps]) -> Columns:
    """Neighbouring times that few episodes reach are pooled, and fitted with one straight line."""
    counts = np.bincount(np.concatenate([time.ravel() for _, time in blocks]))
    times = np.arange(len(counts))
    pools = np.minimum(np.cumsum(counts) - counts, max(0, counts.sum() - _POOLED_STEPS)) // _POOLED_STEPS

    def pooled_sum(values: np.ndarray) -> np.ndarray:
        return np.bincount(pools, counts * values)[pools].clip(ROUNDING)

    offsets = times - pooled_sum(times) / pooled_sum(np.ones(1))
    levels, slopes = pooled_sum(np.ones(1)) ** -0.5, offsets * pooled_sum(offsets**2) ** -0.5
    basis = sparse.hstack([sparse.coo_array((each, (times, pools))) for each in (levels, slopes)], "csr")
    weights = sum(basis[steps[1].ravel()].T @ columns(steps).reshape(steps[1].size, -1) for steps in blocks)
    course = basis @ weights
    return lambda steps: columns(steps) - course[steps[1]]


def products(left: Columns, right: Columns, blocks: list[Steps], permutations: int = 0) -> np.ndarray:
    """The sum over steps of `left`'s columns times `right`'s: first as recorded, then under each exchange.

    Each pair of episodes in a block is multiplied once, and an exchange only picks among the pairs.
    """
    rng, total = np.random.default_rng(1), np.zeros(())
    for steps in blocks:
        pairs = np.einsum("isa,jsb->ijab", left(steps).astype(float), right(steps).astype(float), optimize=True)
        total = total + np.tensordot(np.eye(len(pairs))[orders(rng, permutations, len(pairs))], pairs)
    return total


def orders(rng: np.random.Generator, permutations: int, count: int) -> np.ndarray:
    """The numbers below `count` in order, and then in random orders."""
    table = np.tile(np.arange(count), (1 + permutations, 1))
    table[1:] = rng.permuted(table[1:], axis=1)
    return table
