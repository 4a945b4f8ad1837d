"""A ring buffer on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from shoal.contracts.stored import stored_as
from shoal.contracts.types import Tree
from shoal.ops import trees


@stored_as("rows", "head", "size", "additions")
class Ring(NamedTuple):
    """Rows of any pytree. Once it is full, new rows replace the oldest. Inside a compiled loop it changes in place."""

    rows: Tree
    head: Int[Array, ""]
    """The index of the next row to be written."""
    size: Int[Array, ""]
    additions: Int[Array, ""]
    """How many times `add` has been called."""

    @classmethod
    def empty(cls, row: Tree, capacity: int) -> "Ring":
        return cls(trees.zeros(row, (capacity,)), jnp.int32(0), jnp.int32(0), jnp.uint32(0))

    @property
    def capacity(self) -> int:
        return jax.tree.leaves(self.rows)[0].shape[0]

    def add(self, rows: Tree, valid: Bool[Array, " row"] | None = None) -> "Ring":
        """Appends the rows that are `valid`, of which there must be at most `capacity`."""
        count = 1 + jnp.arange(len(jax.tree.leaves(rows)[0])) if valid is None else jnp.cumsum(valid)
        indices = jnp.where(True if valid is None else valid, (self.head + count - 1) % self.capacity, self.capacity)
        stored = jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), self.rows, rows)
        size = jnp.minimum(self.size + count[-1], self.capacity)
        return Ring(stored, (self.head + count[-1]) % self.capacity, size, self.additions + 1)

    def take(self, indices: Int[Array, "..."]) -> Tree:
        return jax.tree.map(
            lambda rows: rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False), self.rows
        )
