"""A genetic algorithm over a flat vector of parameters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.stored import stored_as
from shoal.ops import ranking
from shoal.ops.ranking import Fitness
from shoal.ops.strategies import Population, Sigma, Strategy, Vector, sigma_at

_LARGE_CHANCE, _REDRAW_CHANCE, _LARGE_FACTOR = 0.05, 0.05, 100
_LARGEST_WEIGHT = 1e6
"""The bound on a weight. Large mutations that nothing selects against would otherwise overflow."""


@stored_as("members", "mean", "std", "generation_counter")
class GeneticState(NamedTuple):
    members: Population
    mean: Vector
    """The fittest member of the last generation."""
    std: Array
    generation_counter: Array


@dataclass(frozen=True)
class GeneticAlgorithm(Strategy):
    """A genetic algorithm whose elites survive, beside mutated winners of tournaments (Khadka and Tumer 2018).

    Of the weights that a mutation touches, 90% gain noise of deviation sigma |w|, 5% of 100 sigma |w|, and 5% are drawn
    anew from a standard Normal. The `mean` of its state is the fittest member of the last generation.

    Args:
        population: Members in each generation.
        elites: How many survive unchanged.
        sigma: The strength of a mutation, or a function from the generation to it.
        mutation_rate: The chance that a mutation touches a weight, for all or for each.
        tournament: Members drawn for each tournament, with replacement.

    Example:
        >>> strategy = ops.GeneticAlgorithm(population=3, elites=1)
        >>> state = strategy.init(key, jnp.zeros(1))
        >>> state = strategy.tell(key, state, jnp.array([[1.0], [2.0], [3.0]]), fitness=jnp.array([0.0, 5.0, 1.0]))
        >>> state.mean.tolist(), strategy.ask(key, state)[0][0].tolist()
        ([2.0], [2.0])
    """

    population: int
    elites: int
    sigma: Sigma = 0.1
    mutation_rate: Any = 0.1
    tournament: int = 3

    def init(self, key: Array, mean: Vector) -> GeneticState:
        """A first generation of `mean` itself and mutants of it."""
        sigma = sigma_at(self.sigma, jnp.int32(0))
        members = self.mutated(key, jnp.tile(mean, (self.population, 1)), sigma).at[0].set(mean)
        return GeneticState(members, mean, sigma, jnp.int32(0))

    def ask(self, key: Array, state: GeneticState) -> tuple[Population, GeneticState]:
        return state.members, state

    def tell(self, key: Array, state: GeneticState, population: Population, fitness: Fitness) -> GeneticState:
        """The next generation: the elites, best first, and then the mutants."""
        tournament_key, mutation_key, tie_key = jax.random.split(key, 3)
        order = jnp.lexsort((jax.random.uniform(tie_key, fitness.shape), ranking.cost(fitness)))
        ranked, finite = population[order], jnp.isfinite(fitness).sum()
        # The winner of a tournament is the entrant of lowest rank. Those that met NaN neither enter nor survive.
        entrants = jax.random.randint(tournament_key, (self.population - self.elites, self.tournament), 0, finite)
        sigma = sigma_at(self.sigma, state.generation_counter)
        elites = ranked[jnp.arange(self.elites) % jnp.maximum(finite, 1)]
        members = jnp.concatenate([elites, self.mutated(mutation_key, ranked[entrants.min(1)], sigma)])
        following = GeneticState(members, ranked[0], sigma, state.generation_counter + 1)
        # With no finite fitness there is nothing to select, and the same members would only fail again.
        failed = state._replace(members=self.mutated(mutation_key, population, sigma))
        return jax.tree.map(lambda new, old: jnp.where(finite > 0, new, old), following, failed)

    def mutated(self, key: Array, members: Population, sigma: Array) -> Population:
        """The members, each mutated once."""
        chance_key, noise_key = jax.random.split(key)
        draw, noise = jax.random.uniform(chance_key, members.shape), jax.random.normal(noise_key, members.shape)
        touched, redrawn, large = (
            draw < share * self.mutation_rate for share in (1, _REDRAW_CHANCE, _REDRAW_CHANCE + _LARGE_CHANCE)
        )
        moved = members + jnp.where(large, _LARGE_FACTOR, 1) * sigma * jnp.abs(members) * noise
        return jnp.where(touched, jnp.where(redrawn, noise, moved.clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)), members)
