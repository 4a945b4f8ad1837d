"""ERL as Khadka and Tumer 2018 made it: the population is a genetic algorithm's, and the actors replace its worst."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal import UsageError, ops
from shoal.algorithms import ERL, ERLSettings, Generation
from shoal.ops import trees
from shoal.settings import Config, Count, Fraction


class ERLGASettings(ERLSettings):
    """The `algo.*` settings of ERL with a genetic algorithm.

    Example:
        >>> shoal.algorithms.ERLGASettings().tournament
        3
    """

    actor_episodes: Count | None = None  # type: ignore[assignment]
    """Episodes that each actor plays. Default: as many as a member, so that their fitness compares."""
    actor_averaging: Fraction = 0.0
    """How far each actor moves toward the actors' mean before its updates. At 0 they drift apart."""
    mutation_rate: Fraction = 0.1
    """The chance that a mutation touches each weight of a matrix. `algo.sigma` is its strength."""
    tournament: Count = 3
    """Members drawn for each tournament."""

    @property
    def players(self) -> list[tuple[int, int]]:
        return [(self.population, self.episodes), (self.actors, self.actor_episodes or self.episodes)]

    def derived_values(self, config: Config) -> dict[str, Any]:
        return super().derived_values(config) | {
            "algo.elites": self.elites or max(1, self.population // 5),
            "algo.actor_episodes": self.actor_episodes or self.episodes,
        }

    def unused_keys(self, config: Config) -> dict[str, str]:
        reasons = {"algo.mix": "the actors replace the worst members", "algo.mirrored": "mutants come one by one"}
        return super().unused_keys(config) | reasons

    def check_places(self) -> None:
        if (self.elites or 0) + self.actors >= self.population:
            raise UsageError(
                f"algo.elites={self.elites} and algo.actors={self.actors} leave no place for a mutant among "
                f"algo.population={self.population}. Raise that, or lower either."
            )


class ERLGA(ERL):
    """A genetic algorithm and TD3 learners that share their experience (Khadka and Tumer 2018).

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> type(shoal.make_algorithm(shoal.algorithms.ERLGA, "gymnax/Pendulum-v1").strategy()).__name__
        'GeneticAlgorithm'
    """

    Settings = ERLGASettings
    defaults = ERL.defaults | {
        "algo.population": 8,
        "algo.episodes": 4,
        "algo.share_seeds": True,
        "algo.sigma": 0.1,
        "algo.updates": 1024,
    }
    leader = "champion"
    settings: ERLGASettings

    def strategy(self) -> ops.GeneticAlgorithm:
        settings, network = self.settings, self.policy.network
        in_matrix = jax.tree.map(lambda leaf: jnp.full(leaf.shape, leaf.ndim - network.separate > 1), network.shapes)
        rate = settings.mutation_rate * trees.flatten(in_matrix)
        return ops.GeneticAlgorithm(
            settings.population, settings.elites or 1, settings.sigma_at, rate, settings.tournament
        )

    def evolve(self, search: Any, generation: Generation, actors_join: Array, key: Array) -> tuple[Any, Array]:
        """Each actor takes the place of one of the worst members, with the fitness that it earned. Then they breed."""
        strategy, size = self.strategy(), self.settings.population
        members, actors = jnp.split(generation.fitness, [size])
        worst = jnp.argsort(jnp.where(jnp.isfinite(members), members, -jnp.inf))[: len(actors)]
        joins = actors_join & jnp.isfinite(actors)
        chosen = jnp.arange(size).at[worst].set(jnp.where(joins, size + jnp.arange(len(actors)), worst))
        fitness = generation.fitness[chosen]
        elite = joins & (ops.elite_weights(fitness, strategy.elites)[worst] > 0)
        return strategy.tell(key, search, generation.players[chosen], fitness), elite
