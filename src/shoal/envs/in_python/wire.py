"""What passes between a worker and its parent. An array takes microseconds to pickle, so rows go as plain bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.contracts.types import TimeStep

_ARRAYS = ({np.ndarray}, {np.bool_})


def packed(rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Packs rows as columns. Arrays in one column must have the same shape, as those of one field do."""
    return [_column(values) for values in zip(*rows, strict=True)]


def _column(values: Sequence[Any]) -> Any:
    if set(map(type, values)) in _ARRAYS and len({value.dtype for value in values}) == 1:
        return values[0].dtype.str, (len(values), *values[0].shape), b"".join([value.tobytes() for value in values])
    return list(values)


def unpacked(columns: list[Any]) -> list[tuple[Any, ...]]:
    values = (each if type(each) is list else np.frombuffer(each[2], each[0]).reshape(each[1]) for each in columns)
    return list(zip(*values, strict=True))


def packed_results(results: list[Any]) -> Any:
    """Packs time steps, or pairs of one and of something that is rarely there."""
    timesteps, others = (results, None) if isinstance(results[0], TimeStep) else zip(*results, strict=True)
    return packed(timesteps), others


def unpacked_results(message: Any) -> list[Any]:
    columns, others = message
    timesteps = list(map(TimeStep._make, unpacked(columns)))
    return timesteps if others is None else list(zip(timesteps, others, strict=True))
