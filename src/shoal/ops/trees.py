"""Indexing and selection, applied to every leaf of a pytree.

Example:
    >>> ops.trees.take({"a": jnp.arange(3), "b": jnp.ones((3, 2))}, 1)["b"].shape
    (2,)
"""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from shoal.contracts.types import Tree

__all__ = ["flatten", "merge_axes", "repeat", "select", "size_in_bytes", "stack", "take", "unflatten", "zeros"]


def take(tree: Tree, index: Any) -> Tree:
    """Indexes every leaf.

    Args:
        tree: Any pytree of arrays.
        index: Whatever can stand in square brackets. `None` adds a leading axis.

    Returns:
        A tree of `leaf[index]`.

    Example:
        >>> ops.trees.take(steps, 0).first.shape
        (2,)
    """
    return jax.tree.map(lambda leaf: leaf[index], tree)


def select(flags: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """Chooses between two trees, entry by entry.

    Args:
        flags: Booleans, with the leading axes of every leaf or with none.
        chosen: The tree to take from where the flags are true.
        otherwise: The tree to take from where they are false.

    Returns:
        A tree like both.

    Example:
        >>> ops.trees.select(jnp.array([True, False]), jnp.ones((2, 2)), jnp.zeros((2, 2))).tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """
    return jax.tree.map(lambda a, b: jnp.where(align(flags, a), a, b), chosen, otherwise)


def merge_axes(tree: Tree, count: int) -> Tree:
    """Joins leading axes into one.

    Args:
        tree: Any pytree of arrays.
        count: How many axes.

    Returns:
        The reshaped tree.

    Example:
        >>> ops.trees.merge_axes(steps, 2).first.shape
        (8,)
    """
    return jax.tree.map(lambda leaf: leaf.reshape(math.prod(leaf.shape[:count]), *leaf.shape[count:]), tree)


def repeat(tree: Tree, count: int) -> Tree:
    """Adds a leading axis of copies.

    Args:
        tree: Any pytree of arrays.
        count: How many copies.

    Returns:
        The tree with that axis.

    Example:
        >>> ops.trees.repeat({"a": jnp.zeros(2)}, 3)["a"].shape
        (3, 2)
    """
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), tree)


def stack(trees: list[Tree]) -> Tree:
    """Joins trees along a new leading axis.

    Args:
        trees: Pytrees of one structure and shape.

    Returns:
        One tree.

    Example:
        >>> ops.trees.stack([{"a": 1}, {"a": 2}])["a"].tolist()
        [1, 2]
    """
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def zeros(shapes: Tree, leading: tuple[int, ...] = ()) -> Tree:
    """Arrays of zeros.

    Args:
        shapes: A pytree whose leaves have a `shape` and a `dtype`, such as `spec.observation`.
        leading: Axes to put before those.

    Returns:
        A tree of arrays.

    Example:
        >>> ops.trees.zeros(spec.observation, (5,)).shape
        (5, 3)
    """
    return jax.tree.map(lambda leaf: jnp.zeros(leading + tuple(leaf.shape), leaf.dtype), shapes)


def flatten(tree: Tree) -> Float[Array, " parameter"]:
    """All the numbers of a tree as one vector.

    Args:
        tree: Any pytree of arrays.

    Returns:
        The vector.

    Example:
        >>> ops.trees.flatten({"a": jnp.ones((1, 2)), "b": jnp.zeros(1)}).tolist()
        [1.0, 1.0, 0.0]
    """
    return ravel_pytree(tree)[0]


def unflatten(vector: Float[Array, " parameter"], shapes: Tree) -> Tree:
    """The inverse of `flatten`.

    Args:
        vector: The numbers.
        shapes: A tree like the one that they came from, or its shapes.

    Returns:
        The tree.

    Example:
        >>> ops.trees.unflatten(jnp.arange(3.0), {"a": jnp.ones((1, 2)), "b": jnp.zeros(1)})["b"].tolist()
        [2.0]
    """
    return ravel_pytree(zeros(shapes))[1](vector)


def align(flags: Array, like: Array) -> Array:
    """`flags`, with trailing axes added so that it broadcasts along the leading axes of `like`."""
    return jnp.reshape(flags, jnp.shape(flags) + (1,) * (jnp.ndim(like) - jnp.ndim(flags)))


def require_alike(**shapes: tuple[int, ...]) -> None:
    """Raises an error unless the shapes are equal, since broadcasting would silently give a wrong result."""
    if len(set(shapes.values())) > 1:
        raise ValueError(
            f"these shapes should be equal: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}"
        )


def split_axis(tree: Tree, shape: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), tree)


def cast_like(tree: Tree, shapes: Tree) -> Tree:
    """Gives each leaf a firm dtype, so that a loop's carry keeps its type."""
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, shapes)


def fingerprint(tree: Tree) -> str:
    """A short hash of the arrays, apart from any `return_moments`, which are only the units of a critic's values."""
    named = jax.tree.leaves_with_path(tree)
    leaves = [leaf for path, leaf in named if jax.tree_util.DictKey("return_moments") not in path]
    return hashlib.sha256(b"".join(jax.device_get(leaf).tobytes() for leaf in leaves)).hexdigest()[:16]


def size_in_bytes(shapes: Tree) -> int:
    """The memory that a tree's arrays take.

    Args:
        shapes: Any pytree of arrays, or its shapes.

    Returns:
        The number of bytes.

    Example:
        >>> ops.trees.size_in_bytes({"a": jnp.ones((2, 3)), "b": jnp.ones(5, bool)})
        29
    """
    return sum(math.prod(leaf.shape) * jnp.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(shapes))
