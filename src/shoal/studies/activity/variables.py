"""Reads what an analysis relates: one agent's activity, and a variable beside it."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from shoal.storage.recording import Recording
from shoal.studies.activity.nulls import without_copies
from shoal.support import imports
from shoal.support.errors import UsageError, located, unknown

Kind = Literal["number", "category", "angle"]
SHARED_AXES = ("episode", "time", "agent")
_MOST_CLASSES = 12
_MOST_RADIANS = 90
"""An angle of unknown units that spans more, and stays within 360, is more likely in degrees."""
_OPTION = re.compile(r"(?P<rest>.+):(?:(?P<kind>number|category|angle)|lag=(?P<lag>[+-]?\d+))")
_COMPONENT = re.compile(r"(.*?)\[([^][]+)\]")


@dataclass(frozen=True)
class Variable:
    """Something to relate activity to. An analysis also takes a bare `source`, or text such as `action:category:lag=1`.

    Args:
        source: A name in the recording, where `NAME[i]` or `NAME[i,j]` picks a component by its place or
            its label, by default the first. Or a function, also as `file.py:name`, from the recording as an
            `xarray.Dataset` to an array with axes `episode`, `episode time` or `episode time agent`. A `DataArray`
            is matched by its coordinates, so it may be sorted, or lack some episodes or steps.
        kind: `number`, `category`, or `angle`, in radians unless its recorded `units` are degrees. By default text,
            two values, or up to twelve whole numbers make a category.
        lag: Takes the value from this many steps earlier, or later if it is negative.
        label: What results and pages call it.

    Example:
        >>> speed = shoal.Variable(lambda data: abs(data["observation"][..., 1]), lag=1, label="speed")
        >>> shoal.tuning(recording, speed, bins=3).levels.shape
        (3,)
    """

    source: str | Callable[[Any], Any]
    kind: Kind | None = None
    _: KW_ONLY
    lag: int = 0
    label: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.source, str) or callable(self.source)):
            raise UsageError(f"A variable is a name or a function of the recording, not {type(self.source).__name__}.")
        if self.kind not in (None, *get_args(Kind)):
            raise unknown("kind of variable", self.kind, get_args(Kind))
        if not isinstance(self.lag, int | np.integer):
            raise UsageError(f"A lag is a whole number of steps, not {self.lag!r}.")


VariableLike = str | Callable[[Any], Any] | Variable


class Activity(NamedTuple):
    hidden: np.ndarray
    """The units' activity, with axes `episode time unit`."""
    present: np.ndarray
    """Where the agent was alive, it was its turn, and a network played it, with axes `episode time`."""

    def distinct(self) -> np.ndarray:
        """The steps that tests use: `present`, without the episodes whose activity repeats an earlier one's."""
        return without_copies(self.hidden, self.present)


class Values(NamedTuple):
    label: str
    table: np.ndarray
    """The values, with axes `episode time` and NaN where the variable is absent. Text is numbered from 1."""
    kind: Kind
    names: np.ndarray | None

    @property
    def colour_map(self) -> str:
        return "twilight" if self.kind == "angle" else "viridis"


def read_activity(path: str | Path, agent: int = 0) -> Activity:
    with Recording(path) as recording:
        recording.axes("hidden")
        agents = recording.shape("hidden")[2]
        if not 0 <= agent < agents:
            raise UsageError(f"There is no agent {agent}. This recording has agents 0-{agents - 1}.")
        hidden = recording.read("hidden", np.s_[:, :, agent])
        for flag in {"alive", "acting"} & set(recording.names):
            hidden[recording.read(flag, np.s_[:, :, agent]) != 1] = np.nan
    finite = np.isfinite(hidden)
    if not finite.any():
        raise UsageError(f"Agent {agent} has no activity in this recording. Choose one that a network played.")
    width = np.flatnonzero(finite.any((0, 1)))[-1] + 1  # Another team's network may be wider.
    return Activity(hidden[..., :width], finite[..., :width].all(-1))


def read_values(path: str | Path, variable: VariableLike, agent: int = 0) -> Values:
    with Recording(path) as recording:
        variable = variable if isinstance(variable, Variable) else _parse(variable, recording.names)
        source = variable.source
        if isinstance(source, str) and not re.fullmatch(r".+\.py:[\w.]+", source):
            label, table, units = _stored(recording, source, agent)
        else:
            function = imports.load(source) if isinstance(source, str) else source
            label = getattr(function, "__name__", "").replace("<lambda>", "") or "derived"
            table, units = _derived(recording, function, label, agent), ""
        lengths, steps = recording.lengths, recording.shape("hidden")[1]
    label = variable.label or label + (f" (lag {variable.lag})" if variable.lag else "")
    table, names = _numbered(table)
    if names is not None and variable.kind not in (None, "category"):
        raise UsageError(f"'{label}' is text, so its kind cannot be {variable.kind}.")
    times = np.arange(steps) - variable.lag
    table = np.broadcast_to(table.reshape(len(table), -1), (len(table), steps))[:, times.clip(0, steps - 1)]
    table = np.where((times >= 0) & (times < lengths[:, None]) & np.isfinite(table), table, np.nan)
    table = _in_radians(table, units, label) if variable.kind == "angle" else table
    levels = np.unique(table[~np.isnan(table)])
    few = len(levels) <= 2 or (len(levels) <= _MOST_CLASSES and bool(np.all(levels % 1 == 0)))
    return Values(label, table, variable.kind or ("category" if few or names is not None else "number"), names)


def _in_radians(table: np.ndarray, units: str, label: str) -> np.ndarray:
    if units.lower().startswith(("deg", "°")):
        return np.radians(table)
    seen = table[~np.isnan(table)]
    if not units.lower().startswith("rad") and seen.size and np.ptp(seen) > _MOST_RADIANS and abs(seen).max() <= 360:
        raise UsageError(
            f"'{label}' runs from {seen.min():.4g} to {seen.max():.4g}, which looks like degrees. Give a function that "
            "returns np.radians of it, or, if it is in radians, its remainder after division by 2π."
        )
    return table


def component_shape(recording: Recording, name: str) -> list[int]:
    """The shape of a variable for one agent at one step."""
    return [
        size for axis, size in zip(recording.axes(name), recording.shape(name), strict=True) if axis not in SHARED_AXES
    ]


def _parse(source: Any, names: list[str]) -> Variable:
    kind: Any = None
    lag = 0
    while isinstance(source, str) and source not in names and (match := _OPTION.fullmatch(source)):
        if match["rest"].endswith(".py") and match["rest"] not in names:  # A function may be called `angle`.
            break
        source, kind, lag = match["rest"], kind or match["kind"], lag + int(match["lag"] or 0)
    return Variable(source, kind, lag=lag)


def _stored(recording: Recording, source: str, agent: int) -> tuple[str, np.ndarray, str]:
    """A recorded variable's label, values and units."""
    match = None if source in recording.names else _COMPONENT.fullmatch(source)
    name, parts = (match[1], [part.strip() for part in match[2].split(",")]) if match else (source, [])
    sizes, labels = component_shape(recording, name), recording.labels()
    own = [labels.get(axis, []) for axis in recording.axes(name) if axis not in SHARED_AXES]
    words = [[label for label in each if isinstance(label, str)] for each in own]
    picked = [_component_index(part, each) for part, each in zip(parts, words, strict=False)] + [0] * (
        len(sizes) - len(parts)
    )
    if len(parts) > len(sizes) or any(index >= size for index, size in zip(picked, sizes, strict=True)):
        raise UsageError(f"'{source}' is out of range: {name} has components of shape {sizes}.")
    rest, fixed = iter(picked), {"episode": slice(None), "time": slice(None), "agent": agent}
    table = recording.read(name, tuple(fixed[axis] if axis in fixed else next(rest) for axis in recording.axes(name)))
    shown = ", ".join(each[index] if each else str(index) for index, each in zip(picked, words, strict=True))
    return f"{name}[{shown}]" if np.prod(sizes) > 1 else name, table, recording.units(name)


def _component_index(component: str, labels: list[str]) -> int:
    if component.isdecimal():
        return int(component)
    if component not in labels:
        raise unknown("component", component, labels, "Give its place from 0, or its label if that is text.")
    return labels.index(component)


def _derived(recording: Recording, function: Callable[[Any], Any], label: str, agent: int) -> np.ndarray:
    import xarray  # It brings pandas, which takes a second.

    with xarray.open_dataset(recording.path, engine="h5netcdf") as data:
        try:
            result = function(data)
        except Exception as error:
            raise UsageError(f"The variable '{label}' failed with {located(error)}") from error
        if hasattr(result, "to_xarray") and set(result.index.names) <= set(SHARED_AXES):  # A pandas table or series.
            result = result.to_xarray() if result.ndim == 1 else xarray.DataArray(result)
        if isinstance(result, xarray.DataArray):
            result = _aligned(result, data, label, agent)
        table = np.asarray(result)
    shape = recording.shape("hidden")[:3]
    if table.shape not in (shape[:1], shape[:2], shape) or table.dtype.kind not in "biufOU":
        raise UsageError(
            f"The variable '{label}' gave {table.dtype} of shape {table.shape}. It must give numbers or text with axes "
            f"episode, time and agent, of sizes {shape}, or only the first one or two."
        )
    return table[..., agent] if table.ndim == 3 else table


def _aligned(result: Any, data: Any, label: str, agent: int) -> Any:
    """One agent's part of a `DataArray`, with the recording's episodes and times in their order, and NaN for the rest.

    An axis that has no coordinate is taken as it stands.
    """
    result = result.squeeze([axis for axis in result.dims if result.sizes[axis] == 1 and axis not in SHARED_AXES])
    if others := [str(axis) for axis in result.dims if axis not in SHARED_AXES]:
        raise UsageError(f"The variable '{label}' has several values along {others[0]}. Pick or combine them.")
    result = result.astype(float) if result.dtype == bool else result  # Or a gap would make it an array of objects.
    for axis in result.dims:
        index, recorded = result.indexes.get(axis), data.indexes[axis]
        if index is None and result.sizes[axis] == len(recorded):
            continue
        if index is None or not index.is_unique or not index.isin(recorded).all():
            raise UsageError(
                f"The variable '{label}' cannot be matched to the recording along {axis}. "
                f"Keep the recording's `{axis}` coordinate, with no value twice."
            )
        result = result.reindex({axis: recorded})
    result = result.isel(agent=agent) if "agent" in result.dims else result
    result = result if "episode" in result.dims or not result.dims else result.expand_dims(episode=len(data["episode"]))
    return result.transpose("episode", "time", missing_dims="ignore")


def _numbered(table: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    if table.dtype.kind not in "OU":
        return table.astype(float), None
    text = np.where((table == table) & (table != None), table, "").astype(str)  # noqa: E711 (it compares each element)
    names = np.unique(text[text != ""])
    return np.where(text == "", np.nan, np.searchsorted(names, text) + 1), names.astype(object)
