"""Values as distributions over evenly spaced atoms, which are learnt by classification (Imani and White 2018)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from shoal.ops.kernels import row_sums

_REACH = 5.0
"""The outermost atoms, in units of value."""
_LARGEST_RETURN = 4.0
"""The largest return so far, in the same units."""
_BELL = 0.75
"""The deviation of a target's bell, in spaces between atoms."""
_FAR = 100.0
"""Beyond this, the excess's error counts only linearly. A huge gradient would silence Adam for good."""


def value_unit(largest_return: Float[Array, ""]) -> Float[Array, ""]:
    """How much reward a unit of value stands for. It is 1 until there has been any."""
    return jnp.where(largest_return > 0, largest_return / _LARGEST_RETURN, 1)


@dataclass(frozen=True)
class CategoricalValues:
    """Reads a network's outputs as a logit for each atom, and last an *excess*, which is added to their mean.

    The excess learns the part of a target that lies beyond the atoms. So the best fit has the targets' mean, even
    where the units are far out, as they are for rewards that only hindsight has shown.
    """

    atoms: int

    @property
    def places(self) -> np.ndarray:
        return np.linspace(-_REACH, _REACH, self.atoms, dtype=np.float32)

    def mean(self, outputs: Float[Array, "*batch output"]) -> Float[Array, "*batch"]:
        return row_sums(_chances(outputs) * self.places)[..., 0] + outputs[..., -1]

    def loss(self, outputs: Float[Array, "*batch output"], target: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """The cross-entropy from a Normal bell around the target, plus (excess - what the bell's mean lacks)^2."""
        places, logits = self.places, _logits(outputs)
        distance = (places - jnp.clip(target, -_REACH, _REACH)[..., None]) / (places[1] - places[0])
        bell = jnp.exp(-0.5 * (distance / _BELL) ** 2)
        bell = bell / row_sums(bell)
        entropy = jnp.log(row_sums(jnp.exp(logits))) - row_sums(bell * logits)
        error = outputs[..., -1] - (target - row_sums(bell * places)[..., 0])
        slope = jax.lax.stop_gradient(jnp.clip(error, -_FAR, _FAR))
        return entropy[..., 0] + slope * (2 * error - slope)


def _logits(outputs: Array) -> Array:
    return outputs[..., :-1] - jax.lax.stop_gradient(outputs[..., :-1].max(-1, keepdims=True))


def _chances(outputs: Array) -> Array:
    odds = jnp.exp(_logits(outputs))
    return odds / row_sums(odds)
