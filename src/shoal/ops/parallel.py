"""Every exchange between devices. Outside a split computation each function is the identity."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from shoal.contracts.types import Tree

AXIS = "device"


def _split() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def device_count() -> int:
    return jax.lax.axis_size(AXIS) if _split() else 1


def device_index() -> Any:
    return jax.lax.axis_index(AXIS) if _split() else 0


def total(tree: Tree) -> Tree:
    """The sum over devices, as one exchange however many leaves there are."""
    if not _split():
        return tree
    flat, unravel = ravel_pytree(tree)
    return unravel(jax.lax.psum(flat, AXIS))


def gathered(tree: Tree, axis: int = 0) -> Tree:
    return jax.lax.all_gather(tree, AXIS, axis=axis, tiled=True) if _split() else tree


def local(tree: Tree) -> Tree:
    """This device's share of each leaf's leading axis. If that does not divide, its last row is repeated."""

    def share(leaf: Array) -> Array:
        size = -(-len(leaf) // device_count())
        return jnp.take(leaf, device_index() * size + jnp.arange(size), axis=0, mode="clip")

    return jax.tree.map(share, tree) if _split() else tree


@custom_vmap
def across_seeds(value: Array) -> Array:
    """The largest value among seeds that are vectorised together.

    A branch on a vectorised predicate runs both sides, and a loop copies its whole carry at each turn.
    Passing the predicate through here keeps them real branches and loops.
    """
    return value


@across_seeds.def_vmap
def _across_seeds_rule(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return across_seeds(value.max(0) if batched[0] else value), False
