"""Adam with an optional clip on the gradient's norm."""

from typing import NamedTuple

import optax

from shoal.types import Tree


class Learner(NamedTuple):
    """Parameters with their own optimiser state. No clipping or momentum is shared between two learners."""

    params: Tree
    adam: optax.ScaleByAdamState

    @classmethod
    def of(cls, params: Tree) -> "Learner":
        return cls(params, optax.scale_by_adam().init(params))

    def step(self, gradient: Tree, rate: float, max_norm: float | None = None, epsilon: float = 1e-8) -> "Learner":
        if max_norm is not None:
            gradient, _ = optax.clip_by_global_norm(max_norm).update(gradient, optax.EmptyState())
        direction, adam = optax.scale_by_adam(eps=epsilon).update(gradient, self.adam)
        return Learner(optax.tree.add_scale(self.params, -rate, direction), adam)
