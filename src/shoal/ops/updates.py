"""Runs of updates whose number is decided as the program runs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.types import Mean, Metrics, Tree, counted
from shoal.ops import kernels, parallel, trees

_BLOCK = 8
"""Updates in a loop of fixed length, after which an accelerator asks its host whether to go on."""


class _Progress(NamedTuple):
    state: Tree
    metrics: dict[str, Mean]


def repeat_updates(
    update: Callable[[Array, Tree], tuple[Tree, Metrics]], count: Array | int, state: Tree
) -> tuple[Tree, dict[str, Mean]]:
    """Applies an update a number of times that may be traced, may be zero, and may differ between seeds.

    Args:
        update: From the update's index and a state to the next state and its metrics.
        count: How many times.
        state: Any pytree.

    Returns:
        The last state, and each metric as a mean over the updates that ran.

    Example:
        >>> state, metrics = ops.repeat_updates(lambda index, x: (2 * x, {"x": x}), 3, jnp.float32(1))
        >>> float(state), float(metrics["x"].total), int(metrics["x"].count)
        (8.0, 7.0, 3)
    """

    @jax.jit  # So that finding the metrics' names does not trace it a second time.
    def once(index: Array, state: Tree) -> _Progress:
        state, metrics = update(index, state)
        return _Progress(state, counted(metrics))

    def advance(index: Array, so_far: _Progress) -> _Progress:
        state, metrics = once(index, so_far.state)
        following = _Progress(state, jax.tree.map(jnp.add, so_far.metrics, metrics))
        return parallel.where_due(index < wanted, following, so_far)

    wanted = jnp.int32(count)
    start = _Progress(state, trees.zeros(once.eval_shape(jnp.int32(0), state).metrics))
    if kernels.on_cpu() or jnp.issubdtype(jnp.result_type(count), jnp.bool):
        return jax.lax.fori_loop(jnp.int32(0), parallel.across_seeds(wanted), advance, start)
    if isinstance(count, int):
        return jax.lax.fori_loop(0, count, advance, start)

    def block(number: Array, so_far: _Progress) -> _Progress:
        return jax.lax.fori_loop(0, _BLOCK, lambda index, each: advance(number * _BLOCK + index, each), so_far)

    most = jnp.maximum(parallel.across_seeds(wanted), 0)
    blocks = jax.lax.fori_loop(0, most // _BLOCK, block, start)
    return jax.lax.fori_loop(most - most % _BLOCK, most, advance, blocks)
