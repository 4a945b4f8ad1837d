"""Two kinds of update that take turns: one after the other, or at the same time on two devices."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array

from shoal.contracts.types import Mean, Metrics, Tree
from shoal.ops import parallel
from shoal.ops.updates import repeat_updates


class Part(NamedTuple):
    update: Callable[[Array, Array, Tree], tuple[Tree, Metrics]]
    """A function from the turn, the step within it and a state, to the next state and its metrics."""
    steps: Any
    """How many updates it makes in each turn."""


def _one_turn(parts: Sequence[Part], turn: Array, state: Tree) -> tuple[Tree, Metrics]:
    metrics: Metrics = {}
    for part in parts:
        state, own = repeat_updates(partial(part.update, turn), part.steps, state)
        metrics |= own
    return state, metrics


def run_in_order(parts: Sequence[Part], turns: Array | int, state: Tree) -> tuple[Tree, dict[str, Mean]]:
    return repeat_updates(partial(_one_turn, parts), turns, state)


class _Access(NamedTuple):
    """Whether an update reads, and whether it writes, each array of a state."""

    reads: list[bool]
    writes: list[bool]


def _access(update: Any, state: Tree) -> _Access:
    jaxpr, count = update.trace(jnp.int32(0), jnp.int32(0), state).jaxpr.jaxpr, len(jax.tree.leaves(state))
    writes = [old is not new for old, new in zip(jaxpr.invars[-count:], jaxpr.outvars[:count], strict=True)]
    _, used = partial_eval.dce_jaxpr(jaxpr, writes + [True] * (len(jaxpr.outvars) - count))
    return _Access(used[-count:], writes)


def run_in_parallel(parts: Sequence[Part], turns: Array, state: Tree) -> tuple[Tree, dict[str, Mean]] | None:
    """Runs two parts on a device each, so that within a turn neither sees what the other does.

    After each turn they swap what the other reads, such as weights, and only at the end the rest, such as an
    optimiser's moments. This gives `None` if both parts change the same array.
    """
    updates = [jax.jit(part.update) for part in parts]
    first, second = (_access(update, state) for update in updates)
    if any(map(operator.and_, first.writes, second.writes)):
        return None
    changed = np.flatnonzero(np.logical_or(first.writes, second.writes)).tolist()
    awaited = [index for index in changed if (second if first.writes[index] else first).reads[index]]

    def swapped(state: Tree, indices: list[int]) -> Tree:
        leaves, structure = jax.tree.flatten(state)
        owners = [int(second.writes[index]) for index in indices]
        fresh = parallel.from_owners([leaves[index] for index in indices], owners)
        replaced = dict(zip(indices, fresh, strict=True))
        return jax.tree.unflatten(structure, [replaced.get(index, leaf) for index, leaf in enumerate(leaves)])

    def one_turn(turn: Array, state: Tree) -> tuple[Tree, Metrics]:
        here = jax.lax.axis_index(parallel.AXIS)
        own = [Part(updates[device], jnp.where(here == device, part.steps, 0)) for device, part in enumerate(parts)]
        state, metrics = _one_turn(own, turn, state)
        return swapped(state, awaited), metrics

    state, metrics = repeat_updates(one_turn, turns, state)
    return swapped(state, [index for index in changed if index not in awaited]), jax.lax.psum(metrics, parallel.AXIS)
