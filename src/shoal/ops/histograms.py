"""Values as histograms, which are learnt by classification (Imani and White 2018; Farebrother et al. 2024)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

SPARE_ATOMS = 3
"""Atoms beyond each end of [-1, 1], which give a target at that end room for its bell."""
_DEVIATION = 0.75
"""The bell's deviation, in spaces between atoms."""


@dataclass(frozen=True)
class Histogram:
    """A value as the mean of a softmax over evenly spaced atoms, plus an excess.

    The atoms learn the part of a target that is within [-1, 1], and the excess learns the rest by squared error. So
    the best fit is the targets' mean, wherever they lie.
    """

    atoms: int

    @property
    def places(self) -> np.ndarray:
        spaces = self.atoms - 1
        return np.linspace(-1, 1, self.atoms, dtype=np.float32) * spaces / (spaces - 2 * SPARE_ATOMS)

    def value(self, logits: Float[Array, "*batch atom"], excess: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        return (jax.nn.softmax(logits) * self.places).sum(-1) + excess

    def loss(
        self, logits: Float[Array, "*batch atom"], excess: Float[Array, "*batch"], target: Float[Array, "*batch"]
    ) -> Float[Array, "*batch"]:
        """The cross-entropy from a Normal bell at the clipped target, plus (excess - what was clipped off)^2."""
        inside = jnp.clip(target, -1, 1)
        bell = jnp.exp(self.bell_logits(inside))
        entropy = jax.nn.logsumexp(logits, -1) - (bell * logits).sum(-1) / bell.sum(-1)
        return entropy + (excess - (target - inside)) ** 2

    def bell_logits(self, centre: Float[Array, "*batch"]) -> Float[Array, "*batch atom"]:
        deviation = _DEVIATION * (self.places[1] - self.places[0])
        return -0.5 * ((self.places - centre[..., None]) / deviation) ** 2
