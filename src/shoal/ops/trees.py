"""Indexing and selection, applied to every leaf of a pytree."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.types import Tree


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def align(flags: Array, like: Array) -> Array:
    """`flags`, with trailing axes added so that it broadcasts along the leading axes of `like`."""
    return jnp.reshape(flags, jnp.shape(flags) + (1,) * (jnp.ndim(like) - jnp.ndim(flags)))


def select(flags: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(align(flags, a), a, b), chosen, otherwise)


def merge_axes(tree: Tree, count: int) -> Tree:
    """Joins the first `count` axes into one."""
    return jax.tree.map(lambda leaf: leaf.reshape(math.prod(leaf.shape[:count]), *leaf.shape[count:]), tree)


def split_axis(tree: Tree, shape: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), tree)


def repeat(tree: Tree, count: int) -> Tree:
    """Adds a leading axis of `count` copies."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), tree)


def zeros(shapes: Tree, leading: tuple[int, ...] = ()) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leading + tuple(leaf.shape), leaf.dtype), shapes)


def cast_like(tree: Tree, shapes: Tree) -> Tree:
    """Gives each leaf a firm dtype, so that a loop's carry keeps its type."""
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, shapes)


def size_in_bytes(shapes: Tree) -> int:
    return sum(math.prod(leaf.shape) * jnp.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(shapes))
