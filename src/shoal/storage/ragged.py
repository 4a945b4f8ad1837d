"""Turns a Python environment's info, whatever it holds, into rectangular arrays of floats or of text."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

MAX_DEPTH = 16


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    )


def _entries(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    """The named arrays in a value. Mappings become dotted names, lists become axes, and other non-numbers text."""
    if depth > MAX_DEPTH:
        yield name, np.array("(nested too deeply)", object)
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, part in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from _entries(part, f"{name}.{key}", depth + 1)
    elif _is_list(value):
        yield from stack(value, name, depth + 1).items() if len(value) else [(name, np.zeros(0))]
    elif isinstance(value, numbers.Real) or hasattr(value, "__array__"):
        array = np.asarray(value)
        yield name, array if array.dtype.kind in "biuf" else array.astype(str).astype(object)
    elif value is not None:
        yield name, np.array(str(value).replace("\0", " "), object)


def stack(rows: Sequence[Any], name: str, depth: int = 0) -> dict[str, np.ndarray]:
    """Arrays with a leading axis over `rows`. What a row lacks is NaN, or empty text.

    A name that is sometimes a number and sometimes text gives two arrays: `NAME` and `NAME.text`.
    """
    columns: dict[tuple[str, bool], dict[int, np.ndarray]] = {}
    for index, row in enumerate(rows):
        for key, array in _entries(row, name, depth):
            columns.setdefault((key, array.dtype == object), {})[index] = array
    stacked = {}
    for (key, is_text), cells in columns.items():
        rank = max(cell.ndim for cell in cells.values())
        cells = {index: cell.reshape(cell.shape + (1,) * (rank - cell.ndim)) for index, cell in cells.items()}
        shape = (len(rows), *(max(cell.shape[axis] for cell in cells.values()) for axis in range(rank)))
        table: Any = np.full(shape, "", object) if is_text else np.full(shape, np.nan)
        for index, cell in cells.items():
            table[(index, *map(slice, cell.shape))] = cell if rank else cell[()]
        stacked[f"{key}.text" if is_text and (key, False) in columns else key] = table
    return stacked


def single(value: Any, name: str) -> dict[str, np.ndarray]:
    return {key: array if array.dtype == object else array.astype(float) for key, array in _entries(value, name)}
