"""Finds observations whose changes are lost in float32, as those of a clock that counts seconds from 1970 are."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_LARGE = 1e4
"""Below this, what float32 rounds away is under 1e-3, and is taken for a simulator's noise."""
_EXACT = 2**24
"""float32 holds every integer up to here."""
_FEWEST_LEVELS = 32
"""The fewest distinct values that float32 must have within the range of an entry."""


class Loss(NamedTuple):
    """An entry of an array that is large, and changes little or not at all."""

    name: str
    size: float
    change: float
    came_rounded: bool
    """Whether it was float32 already, so that a change may have gone unseen."""

    def __str__(self) -> str:
        spacing = np.spacing(np.float32(self.size))
        change = f"changes by only {self.change:.3g}" if self.change else "was never seen to change"
        return f"{self.name} is near {self.size:.3g}, where float32 has steps of {spacing:.3g}, and {change}."


class _Range(NamedTuple):
    """The lowest and highest value of each entry of an array, in the array's own type."""

    low: np.ndarray
    high: np.ndarray

    def joined(self, other: "_Range") -> "_Range":
        return _Range(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def width(self) -> np.ndarray:
        # The difference of two large integers is exact only in their own type, and may overflow it.
        rough = self.high.astype(float) - self.low.astype(float)
        return np.where(rough < 2**30, self.high - self.low, rough)


class Rounding:
    """Watches observations as an environment gave them, and says which would lose their meaning in float32."""

    def __init__(self) -> None:
        self._ranges: dict[str, dict[int, _Range]] = {}
        """The range of each array, by its name and the episode."""
        self._rounded: dict[str, np.ndarray] = {}
        """For each entry of an array, whether it has had a large value that float32 may not hold."""

    def see(self, name: str, episode: int, rows: Any) -> None:
        """Takes an array's values at some steps, along the first axis."""
        rows = np.asarray(rows)
        if not rows.size or rows.dtype.kind not in "iuf" or rows.dtype.itemsize < 4:
            return
        rows = rows.reshape(len(rows), -1)
        seen, episodes = _Range(rows.min(0), rows.max(0)), self._ranges.setdefault(name, {})
        episodes[episode] = episodes.get(episode, seen).joined(seen)
        size = np.abs(rows.astype(float))
        if rows.dtype == np.float32:
            rounded = size > _EXACT
        else:
            with np.errstate(over="ignore"):
                rounded = (size >= _LARGE) & ((rows.astype(np.float32) != rows) | (size > _EXACT))
        self._rounded[name] = self._rounded.get(name, False) | rounded.any(0)

    def losses(self) -> Iterator[Loss]:
        """At most one loss for each array: of the entries that qualify, the one that changes most."""
        for name, episodes in self._ranges.items():
            lows, highs = zip(*episodes.values(), strict=True)
            overall = _Range(np.min(lows, 0), np.max(highs, 0))
            size = np.abs(np.array(overall, float)).max(0)
            noise = 64 * np.spacing(size) if overall.low.dtype == np.float64 else 0
            within = np.max([each.width for each in episodes.values()], 0)
            change = np.where(within > noise, within, np.where(overall.width > noise, overall.width, 0))
            with np.errstate(over="ignore"):
                lost = self._rounded[name] & (change < _FEWEST_LEVELS * np.spacing(size.astype(np.float32)))
            if lost.any():
                entry = np.where(lost, change, -1).argmax()
                label = f"{name}'s entry {entry}" if lost.size > 1 else name
                yield Loss(label, float(size[entry]), float(change[entry]), overall.low.dtype == np.float32)
