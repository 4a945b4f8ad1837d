"""OpenES with perturbations of low rank (Sarkar et al. 2025, EGGROLL), for large networks."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from shoal import EnvSpec, Shared, Weights, ops, stored_as
from shoal.algorithms import ES, ESSettings
from shoal.networks import Architecture, LowRankPolicy
from shoal.ops import trees
from shoal.settings import Config, Count


class LowRankESSettings(ESSettings):
    """The `algo.*` settings of low-rank ES.

    Example:
        >>> shoal.algorithms.LowRankESSettings().rank
        1
    """

    strategy: Literal["openes"] = "openes"
    """How the search distribution is updated."""
    rank: Count = 1
    """The rank of each member's change to each matrix."""


@stored_as("centre", "std")
class Search(NamedTuple):
    centre: ops.TrainState
    std: Array

    @property
    def mean(self) -> Array:
        return self.centre.params


class LowRankES(ES):
    """A member is W + sigma A B^T / sqrt(r) for each matrix W, and only its factors are kept (Sarkar et al. 2025).

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> es = shoal.make_algorithm(shoal.algorithms.LowRankES, "gymnax/Pendulum-v1")
        >>> sorted(es.sample(es.init(es.init_weights(key), key).search, key)[0])
        ['actor', 'perturbation']
    """

    Settings = LowRankESSettings
    defaults = ES.defaults | {
        "net.hidden": [256, 256],
        "algo.mirrored": True,
        "algo.share_seeds": True,
        "algo.normalise_observations": True,
        "algo.lr": 0.01,
    }
    settings: LowRankESSettings
    policy: LowRankPolicy

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.policy = LowRankPolicy(Architecture.of(config), spec)

    def init_search(self, mean: Array, key: Array) -> Search:
        return Search(self._optimiser().init(mean), self.settings.sigma_at(jnp.int32(0)))

    def sample(self, search: Search, key: Array) -> tuple[Weights, Search]:
        settings, sigma = self.settings, self.settings.sigma_at(search.centre.steps)
        perturbations = self.policy.perturbations(key, settings.population, settings.rank, sigma, settings.mirrored)
        centre = Shared(trees.unflatten(search.mean, self.policy.network.shapes))
        return {"actor": centre, "perturbation": perturbations}, search._replace(std=sigma)

    def update(self, search: Search, members: Weights, fitness: Array, key: Array) -> Search:
        """Steps along the gradient sum_i rank_i E_i / (N sigma), where member i's perturbation is sigma E_i."""
        weights = ops.centred_ranks(fitness) / (len(fitness) * search.std**2)
        estimate = trees.flatten(self.policy.weighted_sum(members["perturbation"], weights))
        return search._replace(centre=self._optimiser().step(search.centre, -estimate))

    def _optimiser(self) -> ops.Optimiser:
        return ops.Optimiser(self.settings.lr, self.settings.optimiser, weight_decay=self.settings.weight_decay)
