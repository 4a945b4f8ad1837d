"""Running means and variances of pytrees."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.spaces import ArraySpec
from shoal.contracts.types import Moments, TimeStep, Tree, Weights
from shoal.ops import parallel, trees

_LIMIT = 10.0


def empty(specs: Tree) -> Moments:
    def zeros() -> Tree:
        return jax.tree.map(lambda spec: jnp.zeros(spec.shape), specs)

    return Moments(jnp.zeros(()), zeros(), zeros())


def measure(values: Tree, real: Array) -> Moments:
    """Moments over the leading axes that `real` has, of the entries where it is true."""
    values = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), values)
    return pool(Moments(real.astype(jnp.float32), values, jax.tree.map(jnp.zeros_like, values)))


def pool(groups: Moments) -> Moments:
    """The moments of several groups taken together. An empty group is ignored, even if it holds NaN."""
    count = groups.count.sum()

    def average(leaf: Array) -> Array:
        weight = trees.align(groups.count, leaf)
        return jnp.where(weight > 0, weight * leaf, 0).sum(range(groups.count.ndim)) / jnp.maximum(count, 1)

    def centre(leaf: Array) -> Array:
        # Measured from one of the values, so that a constant's mean is exact and it standardises to exactly zero.
        origin = jnp.where(trees.align(groups.count, leaf) > 0, leaf, -jnp.inf).max(range(groups.count.ndim))
        return jnp.where(count > 0, origin + average(leaf - origin), 0)

    mean = jax.tree.map(centre, groups.mean)
    variance = jax.tree.map(lambda v, m, overall: average(v + (m - overall) ** 2), groups.variance, groups.mean, mean)
    return Moments(count, mean, variance)


def merge(first: Moments, second: Moments) -> Moments:
    return pool(jax.tree.map(lambda a, b: jnp.stack([a, b]), first, second))


def negligible(mean: Array, variance: Array, any_unit: bool = True) -> Array | float:
    """The variance that is mere rounding: 1e-8, or with `any_unit`, that share of an array's size if it is below 1."""
    return jnp.clip(1e-8 * jnp.max(mean**2 + variance), 1e-36, 1e-8) if any_unit else 1e-8


def standardise(values: Tree, specs: Tree, moments: Moments | None, any_unit: bool = True) -> Tree:
    """Zero mean and unit variance, clipped to ten deviations. Without statistics, bytes are scaled as `specs` say."""

    def plain(leaf: Array, spec: ArraySpec) -> Array:
        return leaf / spec.byte_scale if leaf.dtype == jnp.uint8 else leaf

    if moments is None:
        return jax.tree.map(plain, values, specs)

    def standard(leaf: Array, spec: ArraySpec, mean: Array, variance: Array) -> Array:
        scaled = jnp.clip(
            (leaf - mean) * jax.lax.rsqrt(variance + negligible(mean, variance, any_unit)), -_LIMIT, _LIMIT
        )
        return jnp.where(moments.count > 0, scaled, plain(leaf, spec))

    return jax.tree.map(standard, values, specs, moments.mean, moments.variance)


def absorb(moments: Moments, values: Tree, real: Array, split: bool = False) -> Moments:
    """Adds a batch. If it is `split` over devices, every device adds them all."""
    batch = measure(values, real)
    return merge(moments, pool(parallel.gathered(trees.take(batch, None))) if split else batch)


def statistics_in(weights: Weights) -> dict[str, Moments]:
    return {name: weights[name] for name in ("statistics", "state_statistics") if name in weights}


def observe(statistics: dict[str, Moments], timestep: TimeStep, split: bool = False) -> dict[str, Moments]:
    """Updates whichever statistics are kept, from a batch of time steps. Dead agents do not count."""
    sources = {
        "statistics": (timestep.observation, timestep.alive),
        "state_statistics": (timestep.global_state, timestep.alive.any(-1)),
    }
    return {name: absorb(moments, *sources[name], split) for name, moments in statistics.items()}
