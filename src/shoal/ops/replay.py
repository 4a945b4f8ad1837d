"""The ring of rows on the device, of which every replay buffer is made."""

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
    """Where the next row goes."""
    size: Int[Array, ""]
    additions: Int[Array, ""]
    """How many times `add` has been called."""

    @classmethod
    def empty(cls, row: Tree, capacity: int) -> "Ring":
        return cls(trees.zeros(row, (capacity,)), jnp.int32(0), jnp.int32(0), jnp.uint32(0))

    @property
    def capacity(self) -> int:
        return jax.tree.leaves(self.rows)[0].shape[0]

    @property
    def usable(self) -> Int[Array, ""]:
        """How many rows can be sampled."""
        return self.size

    def add(self, rows: Tree, real: Bool[Array, " row"] | None = None) -> "Ring":
        """Appends the rows that are `real`, of which there must be at most `capacity`."""
        real = jnp.ones(len(jax.tree.leaves(rows)[0]), bool) if real is None else real
        count = jnp.cumsum(real)
        places = jnp.where(real, (self.head + count - 1) % self.capacity, self.capacity)
        stored = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), self.rows, rows)
        size = jnp.minimum(self.size + count[-1], self.capacity)
        return Ring(stored, (self.head + count[-1]) % self.capacity, size, self.additions + 1)

    def sample(self, key: Array, shape: tuple[int, ...]) -> Int[Array, "..."]:
        """Places of filled rows, uniformly and with replacement."""
        return jax.random.randint(key, shape, 0, jnp.maximum(self.size, 1))

    def take(self, places: Int[Array, "..."]) -> Tree:
        return jax.tree.map(
            lambda rows: rows.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False), self.rows
        )
