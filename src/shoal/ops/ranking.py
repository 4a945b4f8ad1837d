"""Turns fitness into weights. Higher fitness is better, and one that is not finite ranks last."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.types import Latest, Mean, Metrics

Fitness = Float[Array, " member"]


def cost(fitness: Fitness) -> Fitness:
    """A key that sorts the best member first."""
    return jnp.where(jnp.isfinite(fitness), -fitness, jnp.inf)


def by_rank(fitness: Fitness, weights: Float[Array, " rank"]) -> Fitness:
    """Gives the best member `weights[0]`, the next `weights[1]`, and so on. Tied members share theirs equally."""
    order = jnp.argsort(cost(fitness))
    ordered = cost(fitness)[order]
    group = jnp.cumsum(jnp.append(False, ordered[1:] != ordered[:-1]))
    totals, sizes = jnp.zeros_like(weights).at[group].add(weights), jnp.zeros_like(weights).at[group].add(1)
    return jnp.zeros_like(weights).at[order].set(totals[group] / sizes[group])


def centred_ranks(fitness: Fitness) -> Fitness:
    """Ranks from 0.5 for the fittest member down to -0.5 (Salimans et al. 2017).

    Args:
        fitness: Each member's fitness. One that is not finite ranks last, and ties share their ranks.

    Returns:
        Each member's rank. If all tie, each is exactly zero, since Adam would blow up any residue.

    Example:
        >>> ops.centred_ranks(jnp.array([7.0, jnp.nan, 9.0])).tolist()
        [0.0, -0.5, 0.5]
    """
    count = len(fitness)
    return by_rank(fitness, (count - 1) / 2 - jnp.arange(count)) / (count - 1)  # Whole and half numbers sum exactly.


def selection_weights(fitness: Fitness, ladder: Float[Array, " rank"]) -> Fitness:
    """`by_rank`, with nothing for a non-finite fitness, scaled to sum to one. If none is finite, all are zero."""
    weights = jnp.where(jnp.isfinite(fitness), by_rank(fitness, ladder), 0)
    return weights / jnp.maximum(weights.sum(), 1e-30)


def elite_weights(fitness: Fitness, elites: int) -> Fitness:
    """Weights w_k proportional to ln(mu + 0.5) - ln k for the best mu (Chrabaszcz et al. 2018).

    Args:
        fitness: Each member's fitness. One that is not finite gets no weight, and ties share theirs.
        elites: How many members get a weight, which is mu.

    Returns:
        Each member's weight. They sum to one, unless no fitness is finite.

    Example:
        >>> ops.elite_weights(jnp.array([3.0, jnp.nan, 3.0, 1.0]), elites=2).tolist()
        [0.5, 0.0, 0.5, 0.0]
    """
    return selection_weights(fitness, jnp.maximum(0, jnp.log(elites + 0.5) - jnp.log(jnp.arange(1, len(fitness) + 1))))


def elite_weights_with(members: Fitness, guests: Fitness, elites: int) -> Fitness:
    """`elite_weights`, when some guests are elites whatever their fitness (Zheng et al. 2025).

    Args:
        members: The members' fitness. The best fill the places that the guests leave.
        guests: The guests' fitness. One that is not finite takes no place.
        elites: How many places there are.

    Returns:
        The weight of each member, and then of each guest.

    Example:
        >>> ops.elite_weights_with(jnp.array([3.0, 5.0]), jnp.array([-9.0]), elites=1).tolist()
        [0.0, 0.0, 1.0]
    """
    order = jnp.argsort(cost(members))
    chosen = jnp.argsort(order) < elites - jnp.isfinite(guests).sum()
    weights = elite_weights(jnp.concatenate([jnp.where(chosen, members, jnp.nan), guests]), elites)
    # A tie may straddle the last place.
    return weights.at[: len(members)].set(by_rank(members, weights[order]))


def fitness_metrics(fitness: Fitness) -> Metrics:
    """What to log of a generation's raw returns, leaving out those that are not finite.

    Args:
        fitness: Each member's fitness.

    Returns:
        `fitness_min`, `fitness_mean`, `fitness_max` and `fitness_std`, and `fitness` for a histogram.

    Example:
        >>> float(ops.fitness_metrics(jnp.array([1.0, jnp.inf, 4.0]))["fitness_max"].total)
        4.0
    """
    finite = jnp.isfinite(fitness)
    summary = {
        "min": jnp.min(fitness, where=finite, initial=jnp.inf),
        "mean": jnp.mean(fitness, where=finite),
        "max": jnp.max(fitness, where=finite, initial=-jnp.inf),
        "std": jnp.std(fitness, where=finite),
    }
    metrics = {
        f"fitness_{name}": Mean(jnp.nan_to_num(jnp.where(finite.any(), value, 0)), finite.any())
        for name, value in summary.items()
    }
    return metrics | {"fitness": Latest(fitness)}
