"""Screens a recording's variables for those that units encode beyond chance."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from shoal.analysis.pages import Section
from shoal.storage.recording import Recording
from shoal.studies.activity import encoding, linear, nulls
from shoal.studies.activity.nulls import LEVEL
from shoal.studies.activity.variables import Activity, Values, VariableLike, component_shape, read_values
from shoal.support.sharing import without_paths

_MOST_VARIABLES = 24
_MOST_COMPONENTS = 16
_MOST_STEPS = 200_000
_NAMED_UNITS = 6


def section(path: Path, activity: Activity, first: Values, asked: Sequence[VariableLike], agent: int) -> Section:
    distinct = activity.distinct()
    among_the_first = np.cumsum(distinct.any(1)) <= 5 * nulls.FEWEST_EPISODES
    present = distinct & (among_the_first | (np.cumsum(distinct.sum(1)) <= _MOST_STEPS))[:, None]
    named = {values.label: values for values in (first, *(read_values(path, each, agent) for each in asked))}
    effects = {label: _effects(activity.hidden, present, values) for label, values in named.items()}
    if not asked:
        with warnings.catch_warnings(action="ignore", category=nulls.Caution):  # Many are constant.
            others = (read_values(path, name, agent) for name in _candidates(path))
            screened = (
                (each.label, _effects(activity.hidden, present, each)) for each in others if each.label not in named
            )
            effects |= itertools.islice((pair for pair in screened if pair[1] is not None), _MOST_VARIABLES - 1)
    tested = {label: each for label, each in effects.items() if each is not None}
    if not tested:
        return Section("findings", "Findings", "No variable could be tested.")

    labels, stacked = list(tested), np.stack(list(tested.values()), 1)
    share, chance, p_value = stacked[0], np.quantile(stacked[1:], 1 - LEVEL, axis=0), nulls.p_values(stacked)[0]
    found = p_value < LEVEL
    ranking = np.lexsort((-share, ~found))  # Each variable's units: those beyond chance first, the strongest leading.
    best = ranking[:, 0]
    order = sorted(range(len(labels)), key=lambda row: (not found[row].any(), -share[row, best[row]]))
    table = [
        {
            "Variable": labels[row],
            "Units beyond chance": str(found[row].sum()),
            "The strongest": ", ".join(map(str, ranking[row, : min(_NAMED_UNITS, found[row].sum())])),
            "Best unit's share": f"{share[row, best[row]]:.2f}",
            "Its null": f"{chance[row, best[row]]:.2f}",
            "p": f"{p_value[row, best[row]]:.3f}",
        }
        for row in order
    ]
    numbers = [
        {"variable": labels[row], "unit": unit, "share": share[row, unit], "null": chance[row, unit], "p_value": p}
        for row in order
        for unit, p in enumerate(p_value[row])
    ]
    figure = Figure((10, 0.9 + 0.24 * len(order)))
    _draw(figure.subplots(), [labels[row] for row in order], share[order], found[order], chance[order, best[order]])
    caption = (
        f"{found.any(1).sum()} of the {len(labels)} variables tested are encoded beyond chance (p < {LEVEL}, corrected "
        f"over variables and units), in {present.any(1).sum():,} distinct episodes. A share is the part of a unit's "
        "variance that the variable explains, beyond the time course that all episodes have in common. "
        "Its null is what 95% of exchanges of whole episodes stay under. "
        "A variable that is encoded need not be used: an untrained network encodes its inputs too."
    )
    return Section("findings", "Findings", caption, figure, numbers, table)


def _effects(hidden: np.ndarray, present: np.ndarray, values: Values) -> np.ndarray | None:
    valid = present & np.isfinite(values.table)
    if not nulls.has_enough_episodes(valid, values.label):
        return None
    effects = linear.exchanged_shares(hidden, [encoding.levels_of(values, valid)[1]], valid, encoding.PERMUTATIONS)
    return None if np.isnan(effects).all() else effects[:, 0]


def _candidates(path: Path) -> Iterator[str]:
    """The variables to screen: the action, the reward, and then each component of the small infos and observations."""
    with Recording(path) as recording:
        shapes = {
            name: component_shape(recording, name)
            for family in ("action", "reward", "episode", "info", "observation")
            for name in recording.names
            if name.partition(".")[0] == family
        }
    for name, shape in shapes.items():
        if math.prod(shape) <= _MOST_COMPONENTS:
            yield from (f"{name}{list(index)}" if index else name for index in np.ndindex(*shape))


def _draw(axes: Any, labels: list[str], share: np.ndarray, found: np.ndarray, chance: np.ndarray) -> None:
    rows = np.indices(share.shape)[0]
    axes.barh(range(len(labels)), chance, 0.7, color="0.85", label="the best unit's null")
    axes.plot(share[~found], rows[~found], "|", color="0.45", markersize=5, label="a unit")
    axes.plot(share[found], rows[found], "o", markersize=4, alpha=0.6, label="a unit beyond chance")
    axes.set_yticks(range(len(labels)), without_paths(labels))
    axes.set(xlabel="share of variance explained", ylim=(len(labels) - 0.4, -0.6))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
