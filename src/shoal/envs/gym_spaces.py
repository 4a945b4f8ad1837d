"""Reads Gym-style spaces. Gymnasium, gymnax and JaxMARL each have their own classes, under the same names."""

from typing import Any

import numpy as np

from shoal.errors import UsageError
from shoal.spaces import ActionSpace, ArraySpec, Box, Discrete, MultiDiscrete


def _is(space: Any, kind: str) -> bool:
    return any(base.__name__ == kind for base in type(space).__mro__)


def observation(space: Any) -> Any:
    if _is(space, "Dict"):
        return {key: observation(part) for key, part in space.spaces.items() if key != "action_mask"}
    if _is(space, "Tuple"):
        return tuple(map(observation, space.spaces))
    if _is(space, "Discrete"):
        return Discrete(int(space.n), int(getattr(space, "start", 0)))
    if any(_is(space, kind) for kind in ("Box", "MultiDiscrete", "MultiBinary")):
        return ArraySpec.of(np.atleast_1d(space.shape).tolist(), space.dtype)
    raise UsageError(
        f"No algorithm suits an observation space of type {type(space).__name__}. "
        "Use Box, Discrete, MultiDiscrete or MultiBinary, nested in Dict or Tuple as you like."
    )


def action(space: Any) -> ActionSpace:
    if _is(space, "Discrete"):
        return Discrete(int(space.n), int(getattr(space, "start", 0)))
    if _is(space, "Box") and np.issubdtype(space.dtype, np.floating):
        return Box(np.broadcast_to(space.low, space.shape), np.broadcast_to(space.high, space.shape))
    if _is(space, "MultiDiscrete") and len(space.shape) == 1:
        sizes = np.asarray(space.nvec if hasattr(space, "nvec") else space.num_categories)
        return MultiDiscrete(tuple(sizes.tolist()), tuple(np.asarray(getattr(space, "start", 0 * sizes)).tolist()))
    if _is(space, "MultiBinary") and len(space.shape) == 1:
        return MultiDiscrete((2,) * space.shape[0])
    raise UsageError(
        f"No algorithm suits the action space {space}. "
        "Use Discrete, a one-dimensional MultiDiscrete or MultiBinary, or a bounded Box of floats."
    )


def cast(action: np.ndarray, space: Any) -> Any:
    """An action as a Python environment expects it: an `int`, or an array of its space's type and within its bounds."""
    if not space.shape and hasattr(space, "n"):
        return int(action)
    action = np.asarray(action, space.dtype)
    return action.clip(space.low, space.high) if hasattr(space, "low") else action  # float32 may round past float64.
