"""The training state as it is stored: with only the filled rows of any replay buffer, and without the coefficients.

Those are in the run's settings, and a resumed run takes them from there.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from shoal.contracts.types import Tree
from shoal.ops import trees
from shoal.ops.ring import Ring
from shoal.storage import checkpoints
from shoal.support.console import say
from shoal.support.errors import UsageError
from shoal.training.coefficients import Coefficients
from shoal.training.cycle import State
from shoal.training.playing import compiled_collector


def _is_ring(node: Any) -> bool:
    return isinstance(node, Ring)


def rings(state: Tree) -> list[Ring]:
    return list(filter(_is_ring, jax.tree.leaves(state, _is_ring)))


def _map_rings(function: Callable[..., Ring], state: State, *others: State) -> State:
    return jax.tree.map(
        lambda *nodes: function(*nodes) if _is_ring(nodes[0]) else nodes[0], state, *others, is_leaf=_is_ring
    )


def worth_saving(state: State, replay: bool) -> State:
    """The parts that must be fetched from the devices. Unless the `replay` is saved, its rows are not among them."""
    environments = state.environments and compiled_collector.without_next_starts(state.environments)
    state = state._replace(environments=environments, coefficients={})
    return state if replay else _map_rings(lambda ring: ring._replace(rows=None), state)


def saved(state: State, replay: bool) -> State:
    """One seed's state on the host, as it is stored."""

    def trimmed(ring: Ring) -> Ring:
        if not replay:
            return jax.tree.map(np.zeros_like, ring)
        return ring._replace(rows=trees.take(ring.rows, slice(int(ring.size))))

    return _map_rings(trimmed, worth_saving(state, replay))


def restore(checkpoint: checkpoints.Checkpoint, shapes: State, coefficients: Coefficients) -> State:
    arrays, origin = checkpoint.arrays("state"), f"the checkpoint at step {checkpoint.step:,}"
    state = _with_replay(shapes._replace(environments=None, coefficients={}), arrays, origin)
    return state._replace(environments=_environments(shapes.environments, arrays, origin), coefficients=coefficients)


def _environments(shapes: Tree, arrays: dict[str, np.ndarray], origin: str) -> Tree:
    def read(shapes: Tree) -> Tree:
        return checkpoints.fill({"environments": shapes}, arrays, origin)["environments"]

    if shapes is None:
        return None
    stored = compiled_collector.without_next_starts(shapes)
    try:
        return compiled_collector.with_no_start_ready(read(stored), shapes)
    except UsageError:
        others = read(compiled_collector.without_suite_state(stored))
        say(f"The environment's own state has changed its form since {origin}, so its episodes start again.")
        return compiled_collector.restarted(others, shapes)


def _with_replay(shapes: State, arrays: dict[str, np.ndarray], origin: str) -> State:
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
