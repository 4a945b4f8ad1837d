"""The values that a sweep tries for one setting: a list, `[1e-3,3e-3]`, or a range, `0.9..0.99` or `log:1e-4..1e-2`."""

import math
from dataclasses import dataclass
from typing import Any

from shoal.settings import syntax
from shoal.support.errors import UsageError

_FORMS = "Write a list, like [1e-3,3e-3], or a range, like 0.9..0.99 or log:1e-4..1e-2."


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.values)

    def __str__(self) -> str:
        return syntax.show(list(self.values))

    @property
    def extremes(self) -> tuple[Any, ...]:
        """The values to check: if they are valid, so is any that it gives."""
        return self.values

    def at(self, share: float) -> Any:
        """The value at `share`, from 0 to 1. A uniform share makes all values equally likely."""
        return self.values[min(int(share * len(self)), len(self) - 1)]


@dataclass(frozen=True)
class Range:
    """A range of numbers that includes both ends. If both are integers, so are its values."""

    low: float
    high: float
    log: bool

    def __len__(self) -> int:
        return int(min(self.high - self.low + 1, 2**31)) if self.whole else 2**31

    def __str__(self) -> str:
        return f"{'log:' * self.log}{syntax.show(self.low)}..{syntax.show(self.high)}"

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def extremes(self) -> tuple[Any, ...]:
        return self.low, self.high

    def with_fractions(self) -> "Range":
        return Range(float(self.low), float(self.high), self.log)

    def at(self, share: float) -> Any:
        low, high = self.low - self.whole / 2, self.high + self.whole / 2
        return self.nearest(low * (high / low) ** share if self.log else low + share * (high - low))

    def nearest(self, value: float) -> Any:
        """The nearest value in the range that is short to read: five figures, or more where the range is narrow."""
        size = min(abs(value), self.high - self.low) or 1
        rounded = round(value) if self.whole else round(float(value), 4 - math.floor(math.log10(size)))
        return min(max(rounded, self.low), self.high)


Axis = Choices | Range


def read(key: str, given: Any) -> Axis:
    """Reads a list or a range, from text as it is typed after `KEY=`, or from a Python list."""
    if isinstance(given, str):
        if ".." in given and not given.lstrip().startswith("["):
            return _range(key, given.strip())
        given = syntax.parse(given, f"'{key}={given[:80]}'")
    if not isinstance(given, list):
        raise UsageError(f"Cannot vary {key} over {str(given)[:80]!r}. {_FORMS}")
    if not given:
        raise UsageError(f"The list of values for {key} is empty. {_FORMS}")
    syntax.check_storable({key: given})
    seen = set()
    for value in given:
        if (same := syntax.show(float(value) if type(value) is int else value)) in seen:
            raise UsageError(f"The list of values for {key} has {syntax.show(value)} twice. Keep one.")
        seen.add(same)
    return Choices(tuple(given))


def _range(key: str, text: str) -> Range:
    log, ends = text.startswith("log:"), text.removeprefix("log:").split("..")
    numbers = [syntax.parse(end, f"'{key}={text[:80]}'") for end in ends]
    if len(ends) != 2 or "..." in text or not all(type(end) in (int, float) and abs(end) < 2**63 for end in numbers):
        raise UsageError(f"Cannot vary {key} over {text[:80]!r}. {_FORMS}")
    low, high = numbers
    if low >= high:
        problem = "empty" if low == high else "reversed"
        raise UsageError(f"The range {text} for {key} is {problem}. Its first number must be the lower.")
    if log and low <= 0:
        raise UsageError(f"The range {text} for {key} is logarithmic, so it must start above 0.")
    found = Range(low, high, log)
    return found if found.whole else found.with_fractions()
