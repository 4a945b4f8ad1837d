"""Every exchange between devices. Outside a split computation each function is the identity."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from shoal.contracts.types import PerEnv, Tree
from shoal.ops import trees

AXIS = "device"
_REPLICATED = ContextVar("replicated", default=False)


def _split() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes and not _REPLICATED.get()


@contextlib.contextmanager
def replicated() -> Iterator[None]:
    """A context in which every device does the whole of the same work, as if it were alone."""
    outside = _REPLICATED.set(True)
    try:
        yield
    finally:
        _REPLICATED.reset(outside)


def device_count() -> int:
    """Over how many devices the experience is split.

    Returns:
        1, except in the `tell` of a `data_parallel` algorithm.

    Example:
        >>> ops.device_count()
        1
    """
    return jax.lax.axis_size(AXIS) if _split() else 1


def repeating_devices() -> int:
    """How many devices of one machine are doing the same work, in `replicated`, and so could share it out."""
    shared = AXIS in jax.sharding.get_abstract_mesh().manual_axes and _REPLICATED.get() and jax.process_count() == 1
    return jax.lax.axis_size(AXIS) if shared else 1


def from_owners(arrays: list[Array], owners: list[int]) -> list[Array]:
    """Each array as the device of that number has it, on every device. It takes one exchange for each type."""
    here, results = jax.lax.axis_index(AXIS), list(arrays)
    for dtype in dict.fromkeys(each.dtype for each in arrays):
        indices = [index for index, each in enumerate(arrays) if each.dtype == dtype]
        flat, unravel = ravel_pytree([jnp.where(here == owners[index], arrays[index], 0) for index in indices])
        for index, array in zip(indices, unravel(jax.lax.psum(flat, AXIS)), strict=True):
            results[index] = array.astype(dtype)
    return results


def device_index() -> Any:
    return jax.lax.axis_index(AXIS) if _split() else 0


def sum_over_devices(tree: Tree) -> Tree:
    """Adds up what each device has worked out from its part of the experience, in one exchange.

    Args:
        tree: Any pytree of arrays, such as a gradient.

    Returns:
        The sum, on every device. Except in the `tell` of a `data_parallel` algorithm, that is `tree` itself.

    Example:
        >>> ops.sum_over_devices({"loss": 2.0})
        {'loss': 2.0}
    """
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


def map_per_env(function: Callable[[PerEnv], Tree], tree: Tree) -> Tree:
    """Applies `function` to the parts that are split over devices, and leaves the rest."""

    def is_split(node: Any) -> bool:
        return isinstance(node, PerEnv)

    return jax.tree.map(lambda node: function(node) if is_split(node) else node, tree, is_leaf=is_split)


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


@custom_vmap
def where_due(due: Array, new: Tree, old: Tree) -> Tree:
    """Returns `new`, or `old` for vectorised seeds that are not `due` in a loop that `across_seeds` lengthened."""
    return new


@where_due.def_vmap
def _where_due_rule(size: int, batched: list[Any], due: Array, new: Tree, old: Tree) -> tuple[Tree, Tree]:
    (due_differs, *have_axis), sides = batched, [new, old]
    new, old = jax.tree.map(lambda leaf, has: leaf if has else trees.repeat(leaf, size), sides, have_axis)
    # If it is the same for all of these, it may still differ along an outer `vmap`.
    return (trees.select if due_differs else where_due)(due, new, old), jax.tree.map(lambda _: True, new)
