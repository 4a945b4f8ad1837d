"""The 21 actions. Their means and spreads are Simfish's, fitted to the recordings at doi:10.5281/zenodo.13605471."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from pydantic import Field

from shoal import UsageError
from shoal.settings import NonNegative, Section


class Bout(Section):
    """One kind of swim: a bivariate Gaussian over its distance and its turn."""

    distance: NonNegative
    """The mean length of the glide, in mm."""
    distance_sd: NonNegative
    """The standard deviation of the glide's length, in mm."""
    turn: NonNegative
    """The mean turn toward the bout's side, in degrees."""
    turn_sd: NonNegative
    """The standard deviation of the turn, in degrees."""
    correlation: Annotated[float, Field(ge=-1, le=1)]
    """The correlation between the glide's length and the turn."""


def _bout(distance: float, distance_sd: float, turn: float, turn_sd: float, correlation: float = 0) -> Bout:
    return Bout(distance=distance, distance_sd=distance_sd, turn=turn, turn_sd=turn_sd, correlation=correlation)


class Bouts(Section):
    short_capture: Bout = _bout(1.08, 0.30, 0, 2.7)
    long_capture: Bout = _bout(4.12, 1.04, 0, 6.9)
    approach: Bout = _bout(0.90, 0.33, 0, 2.8)
    slow_1: Bout = _bout(1.42, 0.43, 0, 3.2)
    slow_2: Bout = _bout(2.44, 0.65, 0, 7.8)
    burst: Bout = _bout(7.05, 1.62, 0, 9.1)
    j_turn: Bout = _bout(1.14, 0.39, 25.2, 6.8, 0.46)
    routine_turn: Bout = _bout(2.98, 0.84, 40.8, 10.1, 0.22)
    high_angle_turn: Bout = _bout(2.15, 0.69, 54.1, 9.8, 0.38)
    long_latency_c_start: Bout = _bout(5.47, 1.74, 40.0, 18.9, 0.18)
    short_latency_c_start: Bout = _bout(12.53, 3.55, 63.8, 26.3, 0.36)
    spot_avoidance_turn: Bout = _bout(4.86, 1.37, 93.9, 14.7, 0.20)
    o_bend: Bout = _bout(8.54, 2.42, 134.1, 17.1, 0.04)

    def check(self) -> None:
        for kind in _KINDS[:_FIRST_TURN]:
            if getattr(self, kind).turn or getattr(self, kind).correlation:
                raise UsageError(f"env.bouts.{kind} has no side, so its turn and its correlation must be 0.")

    def draw(self, action: Int[Array, " fish"], key: Array) -> tuple[Array, Array]:
        """Each fish's distance, which is never negative, and its turn to the left in radians."""
        rows = [list(dict(getattr(self, kind)).values()) for kind, _ in _MOVES]
        distance, distance_sd, turn, turn_sd, correlation = jnp.array([*rows, [0.0] * 5])[action].T
        first, second = jax.random.normal(key, (2, len(action)))
        turn += turn_sd * (correlation * first + jnp.sqrt(1 - correlation**2) * second)
        return jnp.maximum(distance + distance_sd * first, 0), jnp.radians(turn) * jnp.asarray(_SIGNS)[action]


_KINDS = list(Bouts.model_fields)
_FIRST_TURN = _KINDS.index("j_turn")
_MOVES = [(kind, "") for kind in _KINDS[:_FIRST_TURN]]
_MOVES += [(kind, side) for kind in _KINDS[_FIRST_TURN:] for side in ("_left", "_right")]

NAMES = [*(kind + side for kind, side in _MOVES), "null"]
"""The actions' names, in order."""
NULL = NAMES.index("null")
_SIGNS = np.array([-1.0 if name.endswith("_right") else 1 for name in NAMES])
MIRROR = np.array([index + name.endswith("_left") - name.endswith("_right") for index, name in enumerate(NAMES)])
"""For each action, the index of the same bout toward the other side."""


def is_capture_swim(action: Array) -> Array:
    return (action == NAMES.index("short_capture")) | (action == NAMES.index("long_capture"))
