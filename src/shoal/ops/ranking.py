"""From fitness to weights. Higher fitness is better, and one that is not finite ranks last."""

import jax.numpy as jnp
from jaxtyping import Array, Float

Fitness = Float[Array, " member"]


def cost(fitness: Fitness) -> Fitness:
    """What to sort by, best first."""
    return jnp.where(jnp.isfinite(fitness), -fitness, jnp.inf)


def by_rank(fitness: Fitness, weights: Float[Array, " rank"]) -> Fitness:
    """Gives the best member `weights[0]`, the next `weights[1]`, and so on. Tied members share theirs equally."""
    order = jnp.argsort(cost(fitness))
    ordered = cost(fitness)[order]
    group = jnp.cumsum(jnp.append(False, ordered[1:] != ordered[:-1]))
    totals, sizes = jnp.zeros_like(weights).at[group].add(weights), jnp.zeros_like(weights).at[group].add(1)
    return jnp.zeros_like(weights).at[order].set(totals[group] / sizes[group])


def selection_weights(fitness: Fitness, ladder: Float[Array, " rank"]) -> Fitness:
    """`by_rank`, with nothing for a non-finite fitness, scaled to sum to one. If none is finite, all are zero."""
    weights = jnp.where(jnp.isfinite(fitness), by_rank(fitness, ladder), 0)
    return weights / jnp.maximum(weights.sum(), 1e-30)


def elite_weights(fitness: Fitness, elites: int) -> Fitness:
    """w_k proportional to ln(mu + 0.5) - ln k for the best mu (Chrabaszcz et al. 2018)."""
    return selection_weights(fitness, jnp.maximum(0, jnp.log(elites + 0.5) - jnp.log(jnp.arange(1, len(fitness) + 1))))


def elite_weights_with(members: Fitness, guests: Fitness, elites: int) -> Fitness:
    """Weights for members and then guests, when every finite guest is an elite and the best members fill the rest."""
    order = jnp.argsort(cost(members))
    chosen = jnp.argsort(order) < elites - jnp.isfinite(guests).sum()
    weights = elite_weights(jnp.concatenate([jnp.where(chosen, members, jnp.nan), guests]), elites)
    # A tie may straddle the last place.
    return weights.at[: len(members)].set(by_rank(members, weights[order]))
