"""An environment's info: what a collector can ask for, and the numbers that users name. This does not import JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.support.errors import UsageError, unknown


@dataclass(frozen=True)
class LastInfo:
    """Asks a Python environment for the latest value in its episode of each of these info keys, or NaN."""

    keys: tuple[str, ...]


@dataclass(frozen=True)
class Descriptors:
    """Asks a Python environment for these descriptors when an episode ends, and for NaN until then."""

    keys: tuple[str, ...]


@dataclass(frozen=True)
class FullInfo:
    """Asks a Python environment for all of its info, its timings, and what an `observer` sees."""

    observer: Any = None


InfoRequest = LastInfo | Descriptors | FullInfo | None


@dataclass(frozen=True)
class AlsoCurrentInfo:
    """Asks a Python environment for a pair: its answer to `request`, and the info of this very step."""

    request: InfoRequest


def locate(info: Mapping[str, Any], key: str) -> tuple[str, Any] | None:
    """The name and the index in `info` of `key`, if it is there. `KEY.N` is entry N of an array's last axis."""
    if key in info:
        return key, ...
    name, _, entry = key.rpartition(".")
    if name in info and entry.isdecimal() and int(entry) < sum(np.shape(info[name])[-1:]):
        return name, (..., int(entry))
    return None


def descriptor(info: Mapping[str, Any], key: str, agents: int) -> Any:
    """A descriptor's value for each agent, from the arrays in the info of an episode's last step."""
    if not (found := locate(info, key)):
        offered = ", ".join(f"{each} {info[each].shape}" if info[each].size > 1 else each for each in info)
        remedy = f"Every episode must give it at its last step, whose info here has: {offered or 'no numbers'}."
        raise unknown("descriptor", key, info, f"{remedy} These algorithms need none: es, openes, ars, cma_es, ppo.")
    values = info[found[0]][found[1]]
    if values.shape not in ((), (1,), (agents,)):
        raise UsageError(
            f"The descriptor '{key}' has shape {values.shape}, but should be one number, or one for each agent. "
            f"Name an entry of its last axis, as in {key}.0"
        )
    return values.astype("float32") * np.ones(agents, np.float32)
