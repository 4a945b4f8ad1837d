"""Gradient steps: Adam with an optional clip on the gradient's norm, and runs of updates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from shoal.contracts.types import Mean, Metrics, Tree, counted
from shoal.ops import trees
from shoal.ops.parallel import across_seeds


class Learner(NamedTuple):
    """Parameters with their own optimiser state. No clipping or momentum is shared between two learners."""

    params: Tree
    adam: optax.ScaleByAdamState

    @classmethod
    def of(cls, params: Tree) -> "Learner":
        return cls(params, optax.scale_by_adam().init(params))

    def step(
        self, gradient: Tree, rate: Any, max_norm: float | None = None, epsilon: float = 1e-8, separate: bool = False
    ) -> "Learner":
        """If `separate`, each leaf's first axis runs over independent agents, which are clipped apart."""
        if max_norm is not None:
            clip = optax.clip_by_global_norm(max_norm).update
            gradient, _ = (jax.vmap(clip) if separate else clip)(gradient, optax.EmptyState())
        direction, adam = optax.scale_by_adam(eps=epsilon).update(gradient, self.adam)
        return Learner(optax.tree.add_scale(self.params, -rate, direction), adam)


def repeat(
    update: Callable[[Array, Tree], tuple[Tree, Metrics]], count: Array, state: Tree
) -> tuple[Tree, dict[str, Mean]]:
    """Applies `update(index, state)` a traced number of times, which may be zero, and averages its metrics."""

    @jax.jit  # So that finding the metrics' names does not trace it a second time.
    def once(index: Array, state: Tree) -> tuple[Tree, dict[str, Mean]]:
        state, metrics = update(index, state)
        return state, counted(metrics)

    def advance(index: Array, loop: tuple[Tree, dict[str, Mean]]) -> tuple[Tree, dict[str, Mean]]:
        state, metrics = once(index, loop[0])
        return state, jax.tree.map(jnp.add, loop[1], metrics)

    nothing = trees.zeros(once.eval_shape(jnp.int32(0), state)[1])
    return jax.lax.fori_loop(jnp.int32(0), across_seeds(jnp.int32(count)), advance, (state, nothing))
