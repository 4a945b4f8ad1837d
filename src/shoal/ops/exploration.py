"""Exploration that persists. Random actions that are drawn afresh at each step mostly undo each other."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from shoal.contracts.stored import stored_as


@stored_as("seed", "left")
class HeldDraws(NamedTuple):
    """Each environment's random draw, which it keeps for k turns with a chance in proportion to 1 / (k (k + 1)).

    Unlike in Dabney et al. (2021), a draw for greedy play is kept too, so epsilon stays the share of random steps.

    Args:
        seed: For the `seed` of a `Control`.
        left: The turns for which each is kept after this one.

    Example:
        >>> held = ops.HeldDraws.empty(3).advanced(key, longest=16)
        >>> control = shoal.Control(epsilon=0.1, seed=held.seed)
    """

    seed: UInt32[Array, " env"]
    left: Int[Array, " env"]

    @classmethod
    def empty(cls, num_envs: int) -> Self:
        """The draws before the first turn, of which none is kept."""
        return cls(jnp.zeros(num_envs, jnp.uint32), jnp.zeros(num_envs, jnp.int32))

    def advanced(self, key: Array, longest: int) -> Self:
        """The draws of the next turn. None is kept for more than `longest` turns."""
        seed, bits = jax.random.bits(key, (2, len(self.seed)), jnp.uint32)
        uniform = jnp.float32(bits) / 2.0**32
        turns = jnp.int32(jnp.minimum(1 / (1 - uniform * (longest / (longest + 1))), longest))
        kept = self.left > 0
        return type(self)(jnp.where(kept, self.seed, seed), jnp.where(kept, self.left, turns) - 1)
