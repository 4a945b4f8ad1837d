"""What single units respond to: tuning curves, regression, and averages around an event."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.preprocessing import SplineTransformer

from shoal.studies.activity import linear, nulls
from shoal.studies.activity.linear import Term
from shoal.studies.activity.nulls import Steps, Tested
from shoal.studies.activity.variables import Activity, Values, VariableLike, read_activity, read_values
from shoal.support.errors import UsageError

PERMUTATIONS = 999
BINS = 8
WINDOW = 10
_KNOTS = 5
_HARMONICS = np.arange(1, 4)


@dataclass(frozen=True, eq=False)
class Tuning(Tested):
    """Each unit's mean activity at each level of a variable."""

    levels: np.ndarray
    """The variable's values, or its mean in each bin."""
    mean: np.ndarray
    """The mean activity, with axes `level unit`."""
    selectivity: np.ndarray
    """The share of each unit's variance that the level explains."""


@dataclass(frozen=True, eq=False)
class Regression(Tested):
    """The share of each unit's variance that some variables explain."""

    variables: list[str]
    unique: np.ndarray
    """The share of variance that a variable explains beyond the others, with axes `variable unit`."""
    explained: np.ndarray
    """The share of each unit's variance that the variables explain together."""


@dataclass(frozen=True, eq=False)
class EventAverage(Tested):
    """Each unit's mean activity at each lag from an event."""

    lags: np.ndarray
    mean: np.ndarray
    """The mean activity, with axes `lag unit`."""
    counts: np.ndarray
    """How many events contribute at each lag."""


def tuning(
    recording: str | Path, variable: VariableLike, bins: int = BINS, *, agent: int = 0, permutations: int = PERMUTATIONS
) -> Tuning:
    """Each unit's mean activity at each level of a variable, and whether that is more than chance.

    Args:
        recording: What `record` wrote.
        variable: A name in the recording, a function of it, or a `Variable`.
        bins: How many equally filled levels a number is cut into. An angle's are equally wide.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.
        permutations: How many exchanges of episodes make the null.

    Returns:
        The `levels`, the `mean` with axes `level unit`, and each unit's `selectivity`: the share of its variance
        that the level explains. The `effect` is the share beyond the time course that all episodes have in common. It
        has a `p_value`, corrected over units, a `p_uncorrected` and a `null`.

    Example:
        >>> shoal.tuning(recording, "observation[2]", bins=3).levels.shape
        (3,)
    """
    return tuning_of(read_activity(recording, agent), read_values(recording, variable, agent), bins, permutations)


def tuning_of(activity: Activity, values: Values, bins: int = BINS, permutations: int = PERMUTATIONS) -> Tuning:
    nulls.at_least(1, bins=bins)
    valid = _shared_steps(activity, [values])
    levels, term = levels_of(values, valid, bins)
    blocks = nulls.all_steps(valid)
    sizes = np.sum([term.columns(steps).sum((0, 1)) for steps in blocks], 0)
    mean = nulls.products(term.columns, activity.hidden.__getitem__, blocks)[0] / sizes[:, None]
    weights = sizes / sizes.sum()
    selectivity = weights @ (mean - weights @ mean) ** 2 / linear.variance(activity.hidden, blocks)
    effects = linear.exchanged_shares(activity.hidden, [term], valid & activity.distinct(), permutations)
    return Tuning(levels, mean, selectivity, **nulls.significance(effects[:, 0]))


def regress(
    recording: str | Path, variables: Sequence[VariableLike], *, agent: int = 0, permutations: int = PERMUTATIONS
) -> Regression:
    """What each variable explains of each unit beyond the others, which tells it from those that it goes with.

    A number acts through a cubic spline, an angle through three harmonics, and a category through its levels. Their
    effects add, so give an interaction as a variable of its own.

    Args:
        recording: What `record` wrote.
        variables: Each is a name in the recording, a function of it, or a `Variable`.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.
        permutations: How many exchanges of episodes make the null.

    Returns:
        The `variables`' labels, the `unique` share of variance with axes `variable unit`, and the share of each unit's
        that is `explained` by all. The `effect` is the unique share beyond the time course that all episodes have in
        common. It has a `p_value`, corrected over variables and units, a `p_uncorrected` and a `null`.

    Example:
        >>> shoal.regress(recording, ["observation[2]", "action"]).variables
        ['observation[2]', 'action']
    """
    if not isinstance(variables, list | tuple) or not variables:
        raise UsageError("Give a list of one or more variables.")
    activity = read_activity(recording, agent)
    values = [read_values(recording, variable, agent) for variable in variables]
    valid = _shared_steps(activity, values)
    terms = [_smooth(each, valid) for each in values]
    unique, explained = linear.shares(activity.hidden, terms, valid)
    effects = linear.exchanged_shares(activity.hidden, terms, valid & activity.distinct(), permutations)
    return Regression([term.label for term in terms], unique, explained, **nulls.significance(effects))


def event_average(
    recording: str | Path,
    event: VariableLike = "reward",
    window: int = WINDOW,
    *,
    agent: int = 0,
    of: VariableLike | None = None,
    permutations: int = PERMUTATIONS,
) -> EventAverage:
    """Mean activity around each step at which a variable becomes non-zero.

    Args:
        recording: What `record` wrote.
        event: A name in the recording, a function of it, or a `Variable`.
        window: Steps before and after.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.
        of: A number to average in place of the activity, as if it were the only unit.
        permutations: How many exchanges of episodes make the null.

    Returns:
        The `lags`, the `mean` with axes `lag unit`, and the `counts` of events at each lag. The `effect` is the share
        of each unit's variance that the lags explain, with a `p_value`, `p_uncorrected` and `null` as for `tuning`.

    Example:
        >>> shoal.event_average(recording, "reward", window=1).lags.tolist()
        [-1, 0, 1]
    """
    activity = read_activity(recording, agent)
    distinct = activity.distinct()
    if of is not None:
        values = read_values(recording, of, agent)
        if values.names is not None or values.kind == "angle":
            raise UsageError(f"'{values.label}' has no plain mean. Average a number, such as an angle's cosine.")
        activity = Activity(values.table[..., None], _shared_steps(activity, [values]))
        distinct = (distinct & activity.present) | activity.distinct()
    return event_average_of(activity, read_values(recording, event, agent), window, permutations, distinct)


def event_average_of(
    activity: Activity,
    event: Values,
    window: int = WINDOW,
    permutations: int = PERMUTATIONS,
    tested: np.ndarray | None = None,
) -> EventAverage:
    """The average over the steps that are present, with a test on those that are `tested`: by default, the distinct."""
    nulls.at_least(0, window=window)
    onsets = np.diff((np.nan_to_num(event.table) != 0).astype(np.int8), prepend=0) == 1
    padded = np.pad(onsets, [(0, 0), (window, window)])
    since = np.lib.stride_tricks.sliding_window_view(padded, 2 * window + 1, axis=1)[..., ::-1]  # `episode time lag`
    blocks = nulls.all_steps(activity.present)
    counts = np.sum([since[steps].sum((0, 1)) for steps in blocks], 0)
    sums = nulls.products(since.__getitem__, activity.hidden.__getitem__, blocks)[0]
    mean = sums / np.where(counts, counts, np.nan)[:, None]
    term = Term(event.label, len(counts), since.__getitem__)
    tested = activity.distinct() if tested is None else tested
    effects = linear.exchanged_shares(activity.hidden, [term], tested, permutations)
    return EventAverage(np.arange(-window, window + 1), mean, counts, **nulls.significance(effects[:, 0]))


def levels_of(values: Values, valid: np.ndarray, bins: int = BINS) -> tuple[np.ndarray, Term]:
    """The levels that occur, and a column that marks each."""
    seen = values.table[valid]
    if values.kind == "angle":
        seen = (seen + np.pi) % (2 * np.pi) - np.pi
        binned = np.digitize(seen, np.linspace(-np.pi, np.pi, bins + 1)[1:-1])
    elif values.kind == "number":
        edges = np.quantile(seen, np.linspace(0, 1, bins + 1)[:-1])
        common = edges[1:][np.diff(edges) == 0]  # A value that fills a bin, such as a reward of 0, gets its own.
        binned = np.digitize(seen, edges) + np.searchsorted(common, seen)
    else:
        binned = seen
    groups = np.zeros(valid.shape, int)
    found, groups[valid], sizes = np.unique(binned, return_inverse=True, return_counts=True)
    levels = found if values.kind == "category" else np.bincount(groups[valid], seen) / sizes
    term = Term(values.label, len(levels), lambda steps: groups[steps][..., None] == np.arange(len(levels)))
    return levels if values.names is None else values.names[levels.astype(int) - 1], term


def _smooth(values: Values, valid: np.ndarray) -> Term:
    """Smooth columns for a variable. Bins would leave the slope within each, for a correlated variable to claim."""
    seen = values.table[valid]
    if values.kind == "category" or not np.ptp(seen):
        return levels_of(values, valid)[1]
    if values.kind == "angle":

        def harmonics(steps: Steps) -> np.ndarray:
            phases = values.table[steps][..., None] * _HARMONICS
            return np.concatenate([np.cos(phases), np.sin(phases)], -1)

        return Term(values.label, 2 * len(_HARMONICS), harmonics)
    knots = np.unique(np.quantile(seen, np.linspace(0, 1, _KNOTS)))[:, None]
    spline = SplineTransformer(knots=knots).fit(knots)

    def splines(steps: Steps) -> np.ndarray:
        return spline.transform(values.table[steps].reshape(-1, 1)).reshape(*steps[1].shape, -1)

    return Term(values.label, spline.n_features_out_, splines)


def _shared_steps(activity: Activity, variables: Sequence[Values]) -> np.ndarray:
    valid = activity.present
    for values in variables:
        valid = valid & np.isfinite(values.table)
        if not valid.any():
            beside = " that the other variables have" * (len(variables) > 1)
            raise UsageError(f"'{values.label}' has no value at any recorded step{beside}.")
    return valid
