"""The null of every analysis: whole episodes change places, so that each signal keeps its own slow structure.

A step only ever takes the place of another episode's step at the same time, so the test is exact however a signal's
mean or spread changes with time.
"""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shoal.support.errors import UsageError

FEWEST_EPISODES = 10
LEVEL = 0.05
Steps = tuple[np.ndarray, np.ndarray]
"""An index into tables with axes `episode time`, whose result has axes `episode step`."""
Columns = Callable[[Steps], np.ndarray]
"""A function from steps to a table with axes `episode step column`. Only one block of it exists at a time."""
ROUNDING = 1e-9
_BLOCK_EPISODES = 20
_BLOCK_STEPS = 2**14


class Caution(UserWarning):
    """A warning that says why a result is NaN."""


def caution(message: str) -> None:
    warnings.warn(message, Caution, stacklevel=2)


def at_least(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < least:
            raise UsageError(f"{name} must be a whole number of at least {least}, not {count!r}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Tested:
    """A result whose effect has been compared with its null, by a permutation test."""

    p_value: np.ndarray
    """The chance that the null gives an effect this clear in *any* of the units or times."""
    p_uncorrected: np.ndarray
    """The chance that the null gives an effect this large in this unit or at this time."""
    effect: np.ndarray
    """What was tested, measured as the null is."""
    null: np.ndarray
    """The effects under each exchange of episodes, along a new first axis."""


def significance(effects: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of `Tested`, from the observed effect followed by those under exchanges."""
    corrected, uncorrected = p_values(effects)
    return {"p_value": corrected, "p_uncorrected": uncorrected, "effect": effects[0], "null": effects[1:]}


def p_values(effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The p-values corrected by the largest standardised effect (Westfall and Young 1993), and uncorrected.

    `effects[0]` is as observed, and the others are under exchanges. The observed one counts among them, so no p is 0.
    """
    spread = effects.std(0)
    scores = np.where(spread > ROUNDING, (effects - effects.mean(0)) / np.maximum(spread, ROUNDING), -np.inf)
    largest = scores.max(axis=tuple(range(1, effects.ndim)), keepdims=True, initial=-np.inf)
    corrected, uncorrected = (
        np.where(np.isnan(spread), np.nan, (null >= scores[0] - 1e-6).mean(0)) for null in (largest, scores)
    )
    return corrected, uncorrected


def without_copies(table: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The mask `valid` without each episode whose rows of `table` repeat an earlier one's, and so add no evidence."""
    digests = [hashlib.sha1(rows[kept].tobytes()).hexdigest() for rows, kept in zip(table, valid, strict=True)]
    originals = np.unique(digests, return_index=True)[1]
    return valid & np.isin(np.arange(len(valid)), originals)[:, None]


def has_enough_episodes(valid: np.ndarray, label: str) -> bool:
    if (count := valid.any(1).sum()) < FEWEST_EPISODES:
        caution(
            f"'{label}' has no p-value: a null needs {FEWEST_EPISODES} episodes, and it has {count}. "
            "Episodes of identical activity count once."
        )
    return count >= FEWEST_EPISODES


def all_steps(valid: np.ndarray) -> list[Steps]:
    """Every step at which `valid` holds, in blocks within which nothing is exchanged."""
    episode, time = np.nonzero(valid)
    pieces = (np.s_[None, start : start + _BLOCK_STEPS] for start in range(0, len(time), _BLOCK_STEPS))
    return [(episode[piece], time[piece]) for piece in pieces]


def exchangeable_steps(valid: np.ndarray) -> list[Steps]:
    """Blocks of episodes, each cut to the times at which `valid` holds in all of them.

    Blocks are formed from the earliest episodes on, and depend on nothing but `valid`. An episode that shares no time
    with those that are left joins none.
    """
    counts, times = valid.sum(1), np.arange(valid.shape[1])
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(counts))  # They may be recorded by condition.
    waiting = shuffled[np.argsort(valid[shuffled] @ times / counts[shuffled], kind="stable")]
    bits, blocks = np.packbits(valid, axis=1), []
    while len(waiting) > 1:
        members = _next_block(bits[waiting], counts[waiting])
        if len(members) > 1:
            block = waiting[members]
            blocks.append((block[:, None], np.tile(times[valid[block].all(0)], (len(block), 1))))
        waiting = np.delete(waiting, members)
    return blocks


def _next_block(bits: np.ndarray, counts: np.ndarray) -> list[int]:
    """The first episode, and as many of those with the most similar times as keeps the largest share of the evidence.

    A block of k episodes gives k - 1 comparisons, and each further member may leave it fewer common steps. Since
    neighbouring steps are alike, a comparison's worth is taken to grow as the root of their number.
    """
    most = _BLOCK_EPISODES if len(bits) >= 2 * _BLOCK_EPISODES else len(bits)
    members, common, shares = [0], bits[0], [0.0]
    while len(members) < most:
        overlaps = np.bitwise_count(bits & common).sum(1)
        overlaps[members] = 0
        if not overlaps.any():
            break
        members.append(int(np.argmax(overlaps**2 / counts)))
        common = common & bits[members[-1]]
        shares.append((len(members) - 1) * np.sqrt(overlaps[members[-1]]) / np.sqrt(counts[members]).sum())
    return members[: 1 + np.argmax(shares)]


def without_time_course(columns: Columns) -> Columns:
    """Each episode's departure from the others of its block, so that a drift that all share explains nothing."""

    def departures(steps: Steps) -> np.ndarray:
        table = columns(steps)
        return table - table.mean(0, float)

    return departures


def products(left: Columns, right: Columns, blocks: list[Steps], permutations: int = 0) -> np.ndarray:
    """The sum over steps of `left`'s columns times `right`'s: first as recorded, then under each exchange.

    Each pair of episodes in a block is multiplied once, and an exchange only picks among the pairs.
    """
    rng, total = np.random.default_rng(1), np.zeros(())
    for steps in blocks:
        pairs = _pairs(left(steps), right(steps))
        total = total + np.tensordot(np.eye(len(pairs))[orders(rng, permutations, len(pairs))], pairs)
    return total


def flipped_products(left: Columns, right: Columns, blocks: list[Steps], flips: int) -> tuple[np.ndarray, np.ndarray]:
    """The sums that `products` gives, with a random sign for each episode's part of `left` in place of an exchange.

    That gives `left` a time course again, whose products with itself are the second result.
    """
    rng, total, course = np.random.default_rng(2), np.zeros(()), np.zeros(())
    for steps in blocks:
        signs = rng.choice([-1.0, 1.0], (1 + flips, len(steps[0])))
        signs[0] = 1
        table = left(steps)
        total = total + np.tensordot(signs, table.mT @ right(steps), 1)
        course = course + np.tensordot(signs[:, :, None] * signs[:, None], _pairs(table, table)) / len(table)
    return total, course


def _pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The products of each episode of `left` with each of `right`, summed over steps."""
    return np.einsum("isa,jsb->ijab", left.astype(float), right.astype(float), optimize=True)


def orders(rng: np.random.Generator, permutations: int, count: int) -> np.ndarray:
    """The numbers below `count` in order, and then in random orders."""
    table = np.tile(np.arange(count), (1 + permutations, 1))
    table[1:] = rng.permuted(table[1:], axis=1)
    return table
