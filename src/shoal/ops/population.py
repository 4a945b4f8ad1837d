"""The weights of a population. Each array has a leading member axis, unless it is marked as `Shared`."""

from collections.abc import Callable
from typing import Any

import jax

from shoal.contracts.types import Shared, Tree
from shoal.ops import trees


def _is_shared(node: Any) -> bool:
    return isinstance(node, Shared)


def map_own(function: Callable[[Any], Any], weights: Tree) -> Tree:
    """Applies `function` to each array that has a member axis."""
    return jax.tree.map(lambda node: node if _is_shared(node) else function(node), weights, is_leaf=_is_shared)


def take(weights: Tree, index: Any) -> Tree:
    return map_own(lambda leaf: trees.take(leaf, index), weights)


def own(weights: Tree) -> list[Any]:
    return [node for node in jax.tree.leaves(weights, _is_shared) if not _is_shared(node)]


def axes(weights: Tree) -> Tree:
    """The `in_axes` for `jax.vmap` over the members of `unmarked` weights."""
    return jax.tree.map(lambda node: None if _is_shared(node) else 0, weights, is_leaf=_is_shared)


def unmarked(weights: Tree) -> Tree:
    return jax.tree.map(lambda node: node.value if _is_shared(node) else node, weights, is_leaf=_is_shared)
