"""Reads the array specs of dm_env, and of Jumanji, which follows them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.contracts import spaces
from shoal.support.errors import UsageError


def action(spec: Any) -> Any:
    """Translates an action's spec into one agent's entry in `Layout.actions`."""
    if isinstance(spec, Mapping | list | tuple):
        return spaces.map_leaves(action, spaces.plain(spec))
    if not hasattr(spec, "minimum"):
        raise UsageError(f"No algorithm suits the action spec {spec}. Use DiscreteArray or BoundedArray.")
    low, high = np.broadcast_to(spec.minimum, spec.shape), np.broadcast_to(spec.maximum, spec.shape)
    return spaces.Box(low, high) if np.issubdtype(spec.dtype, np.floating) else spaces.integers(low, high)


def cast(action: Any, spec: Any) -> Any:
    """An action in its spec's own types and containers."""
    if isinstance(spec, Mapping):
        return {key: cast(action[str(key)], part) for key, part in spec.items()}
    if hasattr(spec, "_asdict"):
        return type(spec)(**cast(action, spec._asdict()))
    if isinstance(spec, list | tuple):
        return type(spec)(map(cast, action, spec))
    return np.asarray(action, spec.dtype)[()]
