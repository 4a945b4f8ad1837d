"""The training state as it is stored: whole, but with only the filled rows of any replay buffer."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from shoal.contracts.types import Tree
from shoal.ops import trees
from shoal.ops.replay import Ring
from shoal.storage import checkpoints
from shoal.support.console import say
from shoal.training.cycle import State


def _is_ring(node: Any) -> bool:
    return isinstance(node, Ring)


def rings(state: Tree) -> list[Ring]:
    return list(filter(_is_ring, jax.tree.leaves(state, _is_ring)))


def _map_rings(function: Callable[..., Ring], state: State, *others: State) -> State:
    return jax.tree.map(
        lambda *nodes: function(*nodes) if _is_ring(nodes[0]) else nodes[0], state, *others, is_leaf=_is_ring
    )


def saved(state: State, replay: bool) -> State:
    def trimmed(ring: Ring) -> Ring:
        counters = ring[1:] if replay else map(np.zeros_like, ring[1:])
        return Ring(trees.take(ring.rows, slice(int(ring.size) if replay else 0)), *counters)

    return _map_rings(trimmed, state)


def restore(checkpoint: checkpoints.Checkpoint, shapes: State) -> State:
    arrays, origin = checkpoint.arrays("state"), f"the checkpoint at step {checkpoint.step:,}"
    counters = checkpoints.fill(_map_rings(lambda ring: ring._replace(rows=None), shapes), arrays, origin)
    if not all(ring.additions for ring in rings(counters)):
        say("The checkpoint holds no replay, so the buffer is refilled before learning goes on.")

    def filled(ring: Ring, stored: Ring) -> Ring:
        size = int(stored.size)
        return ring._replace(
            rows=jax.tree.map(lambda rows: jax.ShapeDtypeStruct((size, *rows.shape[1:]), rows.dtype), ring.rows)
        )

    def padded(ring: Ring, full: Ring) -> Ring:
        def pad(rows: np.ndarray) -> np.ndarray:
            whole = np.zeros((full.capacity, *rows.shape[1:]), rows.dtype)
            whole[: len(rows)] = rows
            return whole

        return ring if ring.size == full.capacity else ring._replace(rows=jax.tree.map(pad, ring.rows))

    return _map_rings(padded, checkpoints.fill(_map_rings(filled, shapes, counters), arrays, origin), shapes)
