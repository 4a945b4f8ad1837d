"""Reads the array specs of dm_env, and of Jumanji, which follows them."""

from typing import Any

import numpy as np

from shoal.errors import UsageError
from shoal.spaces import ActionSpace, Box, Discrete, MultiDiscrete


def action(spec: Any) -> ActionSpace:
    if not hasattr(spec, "minimum"):
        raise UsageError(f"No algorithm suits the action spec {spec}. Use one DiscreteArray or BoundedArray.")
    low, high = np.broadcast_to(spec.minimum, spec.shape), np.broadcast_to(spec.maximum, spec.shape)
    if np.issubdtype(spec.dtype, np.floating):
        return Box(low, high)
    if len(spec.shape) > 1:
        raise UsageError(f"No algorithm suits integer actions of shape {spec.shape}. Give them at most one axis.")
    if spec.shape:
        return MultiDiscrete(tuple((high - low + 1).tolist()), tuple(low.tolist()))
    return Discrete(int(high - low + 1), int(low))
