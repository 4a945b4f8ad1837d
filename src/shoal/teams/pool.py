"""Past versions of the learners, which are part of the training state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.stored import stored_as
from shoal.contracts.types import Weights
from shoal.ops import trees


@stored_as("versions", "added")
class PastVersions(NamedTuple):
    versions: Weights
    """The kept weights, stacked on a leading axis."""
    added: Array

    @classmethod
    def start(cls, weights: Weights, size: int) -> "PastVersions":
        return cls(trees.repeat(weights, size), jnp.int32(1))

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.versions)[0])

    def add_if_due(self, weights: Weights, step: Array, every: int) -> "PastVersions":
        """Keeps these weights if an interval has passed. Once the pool is full, the oldest version makes way."""
        due, place = step >= self.added * float(every), self.added % self.size
        kept = trees.select(due, weights, trees.take(self.versions, place))
        return PastVersions(
            jax.tree.map(lambda rows, row: rows.at[place].set(row), self.versions, kept), self.added + due
        )

    def draw(self, key: Array) -> Weights:
        """One of the kept versions, drawn uniformly."""
        return trees.take(self.versions, jax.random.randint(key, (), 0, jnp.minimum(self.added, self.size)))
