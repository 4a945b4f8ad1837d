"""What a linear read-out of all the units can recover."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict

from shoal.studies.activity import nulls
from shoal.studies.activity.nulls import FEWEST_EPISODES, Tested
from shoal.studies.activity.variables import Activity, Kind, Values, VariableLike, read_activity, read_values

PERMUTATIONS = 199
_MOST_TIMES = 30
_MOST_TARGETS = 2048
"""The most columns that are fitted at once."""
_PENALTIES = np.logspace(-3, 3, 7)
_METRICS = {"number": "R²", "category": "balanced accuracy", "angle": "mean cosine of the error"}


@dataclass(frozen=True, eq=False)
class Decoding(Tested):
    """How well a linear read-out recovers a variable at each time."""

    times: np.ndarray
    score: np.ndarray
    shuffled: np.ndarray
    """The mean score with the variable exchanged between episodes."""
    metric: str
    weights: np.ndarray
    """The size of each unit's weight in a decoder fitted to all episodes, with axes `time unit`."""
    distinct_episodes: int
    """How many episodes differ in their activity."""


def decode(
    recording: str | Path, variable: VariableLike, *, agent: int = 0, permutations: int = PERMUTATIONS
) -> Decoding:
    """How well a linear read-out recovers a variable at each of up to 30 times, on episodes that it was not fitted to.

    It is a ridge regression on a number, on an angle's cosine and sine, or on a category's classes. Episodes of
    identical activity count once, so that none is scored by a decoder that was fitted to its copy. The exception is a
    task without noise, in which all episodes of a class are identical: there the score says whether a read-out can
    tell the classes apart at all, and it has no p-value.

    Args:
        recording: What `record` wrote.
        variable: A name in the recording, a function of it, or a `Variable`.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.
        permutations: How many exchanges of episodes make the null.

    Returns:
        The `times` at which the variable differs among ten or more episodes, and at each the `score`, the `shuffled`
        score and the units' `weights`. `metric` says what the scores are. Also each time's `p_value`, corrected over
        times, its `p_uncorrected`, the `null` scores, and the number of `distinct_episodes`.

    Example:
        >>> shoal.decode(recording, "observation[2]").metric
        'R²'
    """
    return decoding_of(read_activity(recording, agent), read_values(recording, variable, agent), permutations)


def decoding_of(activity: Activity, values: Values, permutations: int = PERMUTATIONS) -> Decoding:
    nulls.at_least(1, permutations=permutations)
    hidden, valid = activity.hidden, activity.present & np.isfinite(values.table)
    distinct = valid & activity.distinct()
    has_null = nulls.has_enough_episodes(distinct, values.label)
    valid = distinct if has_null else valid & _has_one_pattern_a_class(values, valid, distinct)
    usable = [
        time
        for time in np.flatnonzero(valid.sum(0) >= FEWEST_EPISODES)
        if np.ptp(values.table[valid[:, time], time]) > 0
    ]
    times = np.array(usable, int)[np.linspace(0, len(usable) - 1, min(len(usable), _MOST_TIMES)).astype(int)]
    counted = valid.any(1)
    orders = nulls.orders(np.random.default_rng(0), permutations, counted.sum())
    scores, weights = np.empty((len(orders), len(times))), np.empty((len(times), hidden.shape[-1]))
    for index, time in enumerate(times):
        # One row for each episode, so no episode is on both sides of a split.
        reached = valid[:, time]
        rows, targets = hidden[reached, time].astype(float), _targets(values.table[reached, time], values.kind)
        # They are the same at each time that the same episodes reach.
        exchanges = np.argsort(np.argsort(orders[:, reached[counted]]))
        batches = np.array_split(exchanges, min(len(orders), 1 + len(orders) * targets.shape[1] // _MOST_TARGETS))
        scores[:, index] = np.concatenate([_scores(rows, targets[batch.T], values.kind) for batch in batches])
        weights[index] = np.linalg.norm(np.atleast_2d(_read_out().fit(rows, targets).coef_), axis=0)

    decoding = Decoding(
        times=times,
        score=scores[0],
        shuffled=scores[1:].mean(0),
        metric=_METRICS[values.kind],
        weights=weights,
        distinct_episodes=int(distinct.any(1).sum()),
        **nulls.significance(scores),
    )
    if not has_null or not len(times):
        undefined = np.full(len(times) or (), np.nan)
        decoding = replace(decoding, p_value=undefined, p_uncorrected=undefined)
    if has_null and not len(times):
        nulls.caution(
            f"'{values.label}' has no p-value: it is constant across episodes at each step that "
            f"{FEWEST_EPISODES} of them reach."
        )
    return decoding


def _has_one_pattern_a_class(values: Values, valid: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    """For each time, whether the variable is a category whose classes each have one distinct episode."""
    classes = [len(np.unique(column[kept])) for column, kept in zip(values.table.T, valid.T, strict=True)]
    return (values.kind == "category") & (distinct.sum(0) == classes)


def _read_out() -> RidgeCV:
    return RidgeCV(_PENALTIES, alpha_per_target=True)


def _targets(seen: np.ndarray, kind: Kind) -> np.ndarray:
    """What the read-out is fitted to, with axes `episode column`. Two classes need only one column."""
    if kind == "angle":
        return np.stack([np.cos(seen), np.sin(seen)], -1)
    if kind == "category":
        classes = np.unique(seen)
        return np.where(seen[:, None] == (classes[1:] if len(classes) == 2 else classes), 1.0, -1.0)
    return seen[:, None]


def _scores(rows: np.ndarray, targets: np.ndarray, kind: Kind) -> np.ndarray:
    """The cross-validated score under each exchange, for `targets` with axes `episode exchange column`."""
    folds = KFold(5, shuffle=True, random_state=0)
    guesses = cross_val_predict(_read_out(), rows, targets.reshape(len(rows), -1), cv=folds).reshape(targets.shape)
    if kind == "number":
        return r2_score(targets[..., 0], guesses[..., 0], multioutput="raw_values")
    if kind == "angle":
        return np.cos(np.arctan2(guesses[..., 1], guesses[..., 0]) - np.arctan2(targets[..., 1], targets[..., 0])).mean(
            0
        )
    if targets.shape[-1] == 1:
        targets, guesses = (np.concatenate([-each, each], -1) for each in (targets, guesses))
    members, right = targets > 0, guesses.argmax(-1) == targets.argmax(-1)
    return ((members & right[..., None]).sum(0) / members.sum(0)).mean(-1)
