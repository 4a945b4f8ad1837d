"""Evolution strategies, for any policy: discrete or continuous, feed-forward or recurrent, one agent or a team."""

import math
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from shoal.algorithms import strategies
from shoal.algorithms.strategies import Population, Vector
from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import (
    Behaviour,
    Clock,
    Control,
    EnvSpec,
    Episodes,
    Latest,
    Mean,
    Metrics,
    Moments,
    Tree,
    Weights,
    WholeEpisodes,
)
from shoal.networks.policies import DeterministicPolicy
from shoal.ops import normalisation, trees
from shoal.ops.ranking import Fitness
from shoal.settings.sections import AlgoSettings, Config, Count, Fraction, Horizon, NonNegative, Positive
from shoal.support.errors import UsageError

MOST_CMA_PARAMETERS = 4096


class PopulationSettings(AlgoSettings):
    population: Count = 128
    """Members in each generation."""
    elites: Count | None = None
    """Members (for ARS, directions) that the update uses. Default: an eighth of the population; in ERL, a quarter."""
    episodes: Count = 1
    """Episodes that each member plays. Its fitness is their mean return."""
    share_seeds: bool = False
    """The members of a generation play the same episodes, with the same action noise."""
    mirrored: bool = False
    """Sample in pairs, m + e and m - e."""
    sigma: Positive = 0.1
    """Deviation of the members around the centre; for CMA, its starting value."""
    sigma_final: Positive | None = None
    """The value that sigma decays toward. Default: it does not decay."""
    sigma_decay: Fraction = 0.99
    """The share of the gap to `algo.sigma_final` that remains after each generation."""


class ESSettings(PopulationSettings):
    strategy: Literal["canonical", "openes", "ars", "cma_es", "sep_cma_es"] = "canonical"
    """How the search distribution is updated."""
    lr: Positive = 0.02
    """Adam's learning rate, for `openes` and `ars`."""
    weight_decay: NonNegative = 0.005
    """Decoupled weight decay, for `openes` and `ars`."""
    freeze_statistics: bool = False
    """Take the observation statistics from a random warm-up, and then keep them fixed."""
    warmup_steps: Horizon = 10_000
    """The length of that warm-up."""


class ESState(NamedTuple):
    search: Any
    statistics: dict[str, Moments]


def fitness_metrics(fitness: Fitness) -> Metrics:
    """Of the raw returns, not of their ranks."""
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


def observed(statistics: dict[str, Moments], episodes: Episodes) -> dict[str, Moments]:
    """Adds the observations of the episodes that stayed finite."""
    if episodes.moments is None:
        return statistics
    sound = episodes.moments._replace(count=episodes.moments.count * episodes.sound)
    return statistics | {"statistics": normalisation.merge(statistics["statistics"], normalisation.pool(sound))}


class ES(Algorithm):
    Settings = ESSettings
    defaults = {"steps": 10_000_000, "net.hidden": [16, 16], "net.core_size": 16}
    deterministic = True
    policy: DeterministicPolicy

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.policy = DeterministicPolicy(config, spec)
        self.rollout = WholeEpisodes(
            self.settings.population, self.settings.episodes, moments=self.settings.normalise_observations
        )

    @cached_property
    def _actor_shapes(self) -> Tree:
        return jax.eval_shape(self.policy.network.init, jax.ShapeDtypeStruct((2,), jnp.uint32))

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self._actor_shapes))

    def to_actor(self, vector: Vector) -> Tree:
        return ravel_pytree(trees.zeros(self._actor_shapes))[1](vector)

    def to_vectors(self, actors: Tree) -> Population:
        return jax.vmap(lambda actor: ravel_pytree(actor)[0])(actors)

    def init_weights(self, key: Array) -> Weights:
        return self.policy.init(key)

    def init(self, weights: Weights, key: Array) -> ESState:
        search = strategies.make(self.settings, self.size).init(key, ravel_pytree(weights["actor"])[0])
        return ESState(search, normalisation.statistics_in(weights))

    def policies(self, state: ESState) -> dict[str, Weights]:
        return {"centre": {"actor": self.to_actor(state.search.mean), **state.statistics}}

    def ask(self, state: ESState, clock: Clock) -> tuple[ESState, Behaviour]:
        settings = self.settings
        population, search = strategies.make(settings, self.size).ask(clock.key, state.search)
        weights = {"actor": jax.vmap(self.to_actor)(population), **trees.repeat(state.statistics, settings.population)}
        control = Control(epsilon=jnp.float32(self._warming_up(clock)) if self._frozen else None)
        # In the warm-up, shared seeds would give every member the same random episode.
        starts = jnp.arange(settings.population * settings.episodes)
        starts = jnp.where(settings.share_seeds & ~self._warming_up(clock), starts % settings.episodes, starts)
        return state._replace(search=search), Behaviour(weights, control, starts)

    def tell(self, state: ESState, behaviour: Behaviour, episodes: Episodes, clock: Clock) -> tuple[ESState, Metrics]:
        fitness = episodes.returns.reshape(self.settings.population, -1).mean(1)
        population = self.to_vectors(behaviour.weights["actor"])
        search = strategies.make(self.settings, self.size).tell(clock.key, state.search, population, fitness)
        search = trees.select(jnp.isfinite(fitness).any() & ~self._warming_up(clock), search, state.search)
        statistics = trees.select(
            self._warming_up(clock) | (not self._frozen), observed(state.statistics, episodes), state.statistics
        )
        progress = {"sigma": Latest(state.search.std), "generations": Latest(clock.iteration + 1)}
        return ESState(search, statistics), fitness_metrics(fitness) | progress

    @property
    def _frozen(self) -> bool:
        return self.settings.normalise_observations and self.settings.freeze_statistics

    def _warming_up(self, clock: Clock) -> Array:
        return clock.step < self.settings.warmup_steps if self._frozen else jnp.array(False)

    def derived(self) -> dict[str, Any]:
        return {"algo.elites": self.settings.elites or max(1, self.settings.population // 8)}

    def check(self) -> None:
        settings, strategy = self.settings, self.settings.strategy
        if settings.population < (4 if "cma" in strategy else 2):
            raise UsageError(f"algo.population={settings.population} is too small to select from. Raise it.")
        if settings.population % 2 and (settings.mirrored or strategy in ("openes", "ars")):
            raise UsageError(
                f"algo.population={settings.population} is odd, but members are sampled in mirrored pairs. "
                "Make it even."
            )
        most = settings.population // 2 if strategy == "ars" else settings.population
        if settings.elites > most:
            raise UsageError(
                f"algo.elites={settings.elites}, but there are only {most} to choose from. Lower it, "
                "or raise algo.population."
            )
        if strategy == "cma_es" and self.size > MOST_CMA_PARAMETERS:
            raise UsageError(
                f"This network has {self.size:,} parameters, and cma_es can decompose the covariance of at most "
                f"{MOST_CMA_PARAMETERS:,}. Use sep_cma_es, or a smaller net.hidden."
            )
        if self._frozen and not settings.warmup_steps:
            raise UsageError("Frozen statistics come from the warm-up, so algo.warmup_steps must be above 0.")

    def unused(self) -> dict[str, str]:
        settings, strategy = self.settings, self.settings.strategy
        ignored = {
            "canonical": ["lr", "weight_decay"],
            "openes": ["elites"],
            "ars": ["mirrored"],
        }.get(strategy, ["lr", "weight_decay", "elites", "mirrored", "sigma_final", "sigma_decay"])
        reasons = {"critic": "evolution has no critic", **self.unused_by_population()}
        if not self._frozen:
            reasons["algo.warmup_steps"] = "algo.freeze_statistics is off"
        if not settings.normalise_observations:
            reasons["algo.freeze_statistics"] = "algo.normalise_observations is off"
        return reasons | {f"algo.{name}": f"the {strategy} strategy does not use it" for name in ignored}

    def unused_by_population(self) -> dict[str, str]:
        reasons = {
            "num_envs": "a generation uses one environment for each episode of each member (see algo.population)"
        }
        return reasons | (
            {"algo.sigma_decay": "algo.sigma_final is not set"} if self.settings.sigma_final is None else {}
        )

    def useful_devices(self, available: int) -> int:
        return max(1, min(available, self.settings.population * self.settings.episodes // 32))
