"""Photon noise."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

_FEW, _MOST_OF_FEW = 4.0, 16
"""A small mean, and a count that means below it exceed less than once in 800,000."""


def approximate_poisson(key: Array, mean: Array) -> Array:
    """Nearly Poisson counts, from the quantile at one uniform number. `jax.random.poisson` loops over rejections."""
    return poisson_quantile(jax.random.uniform(key, mean.shape, minval=2**-24), mean)


def poisson_quantile(level: Array, mean: Array) -> Array:
    """Poisson's quantile: a sum of probabilities for small means, and a Cornish-Fisher expansion for the others."""
    term = below = jnp.exp(-mean)
    few = jnp.zeros_like(mean)
    for count in range(1, _MOST_OF_FEW + 1):
        few += level > below
        term *= mean * (1 / count)
        below += term
    normal, deviation = 2**0.5 * jax.scipy.special.erfinv(2 * level - 1), jnp.sqrt(jnp.maximum(mean, _FEW))
    many = mean + deviation * normal + (2 + normal**2) / 6 - normal * (2 + normal**2) / (72 * deviation)
    return jnp.where(mean < _FEW, few, jnp.floor(jnp.maximum(many, 0)))
