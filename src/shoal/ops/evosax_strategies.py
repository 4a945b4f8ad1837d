"""The search distributions that evosax provides, as `Strategy`s: OpenES, ARS and CMA-ES."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array

from shoal.ops import ranking
from shoal.ops.ranking import Fitness
from shoal.ops.strategies import Population, Sigma, Strategy, Vector, sigma_at
from shoal.support.errors import UsageError

_MOST_CMA_PARAMETERS = 4096


class _Evosax(Strategy):
    """A strategy of evosax. Fitness is shaped here, where ties and failures are handled, and evosax takes it as is."""

    _adapts_sigma = False

    def __init__(self, name: str, population: int, size: int, sigma: Sigma, *arguments: Any) -> None:
        from evosax import algorithms  # Slow to import, and canonical ES does without it.

        self._sigma = sigma
        self._strategy = getattr(algorithms, name)(population, jnp.zeros(size), *arguments)
        self._strategy.fitness_shaping_fn = lambda population, shaped, state, params: shaped
        self._params = self._strategy.default_params

    def _shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        """What evosax is told, and with which parameters. Unless they are weights, it minimises these numbers."""
        raise NotImplementedError

    def init(self, key: Array, mean: Vector) -> Any:
        return self._strategy.init(key, mean, self._params).replace(std=sigma_at(self._sigma, jnp.int32(0)))

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]:
        if not self._adapts_sigma:
            state = state.replace(std=sigma_at(self._sigma, state.generation_counter))
        return self._strategy.ask(key, state, self._params)

    def tell(self, key: Array, state: Any, population: Population, fitness: Fitness) -> Any:
        shaped, params = self._shape(fitness)
        told, _ = self._strategy.tell(key, population, shaped, state, params)
        return told if self._adapts_sigma else told.replace(std=state.std)  # evosax has a schedule of its own.


class OpenES(_Evosax):
    """The gradient estimate of Salimans et al. 2017, with centred ranks.

    Args:
        population: Members in each generation, an even number.
        size: Parameters in a member.
        sigma: The members' deviation, or a function from the generation to it.
        optimiser: An optax transformation that follows the estimate.
        mirrored: Sample in pairs, m + e and m - e.

    Example:
        >>> strategy = ops.OpenES(population=8, size=1, sigma=0.1, optimiser=optax.adam(0.5))
        >>> members, state = strategy.ask(key, strategy.init(key, jnp.zeros(1)))
        >>> round(float(strategy.tell(key, state, members, fitness=members[:, 0]).mean[0]), 2)
        0.5
    """

    def __init__(
        self, population: int, size: int, sigma: Sigma, optimiser: optax.GradientTransformation, mirrored: bool = True
    ) -> None:
        super().__init__("Open_ES", population, size, sigma, mirrored, optimiser)

    def _shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        return -ranking.centred_ranks(fitness), self._params


class ARS(_Evosax):
    """Augmented random search (Mania et al. 2018), which uses the returns of the best directions.

    Args:
        population: Members in each generation, two for each direction.
        size: Parameters in a member.
        elites: How many directions the update uses.
        sigma: The members' deviation, or a function from the generation to it.
        optimiser: An optax transformation that follows the estimate.

    Example:
        >>> strategy = ops.ARS(population=8, size=1, elites=2, sigma=0.1, optimiser=optax.adam(0.5))
        >>> members, state = strategy.ask(key, strategy.init(key, jnp.zeros(1)))
        >>> round(float(strategy.tell(key, state, members, fitness=members[:, 0]).mean[0]), 2)
        0.5
    """

    def __init__(
        self, population: int, size: int, elites: int, sigma: Sigma, optimiser: optax.GradientTransformation
    ) -> None:
        super().__init__("ARS", population, size, sigma, optimiser)
        self._strategy.elite_ratio = (2 * elites + 0.5) / population  # It rounds the number of pairs down.

    def _shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        finite = jnp.isfinite(fitness)
        below_all = jnp.min(fitness, where=finite, initial=jnp.inf) - jnp.std(fitness, where=finite) - 1e-3
        return -jnp.where(finite, fitness, below_all), self._params


class CMAES(_Evosax):
    """Covariance matrix adaptation (Hansen 2016).

    Args:
        population: Members in each generation, at least 4.
        size: Parameters in a member: at most 4,096, unless the covariance is diagonal.
        sigma: The deviation that it starts from. It adapts its own.
        diagonal: Keep only the diagonal of the covariance: sep-CMA-ES (Ros and Hansen 2008).

    Example:
        >>> strategy = ops.CMAES(population=16, size=2, sigma=1.0, diagonal=True)
        >>> members, state = strategy.ask(key, strategy.init(key, jnp.zeros(2)))
        >>> bool(strategy.tell(key, state, members, fitness=members[:, 0]).mean[0] > 0)
        True
    """

    _adapts_sigma = True

    def __init__(self, population: int, size: int, sigma: float, diagonal: bool = False) -> None:
        if size > _MOST_CMA_PARAMETERS and not diagonal:
            raise UsageError(
                f"This network has {size:,} parameters, and cma_es can decompose the covariance of at most "
                f"{_MOST_CMA_PARAMETERS:,}. Use sep_cma_es, or a smaller net.hidden."
            )
        super().__init__("Sep_CMA_ES" if diagonal else "CMA_ES", population, size, sigma)
        self._size, self._diagonal = size, diagonal

    def _shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        """The members' weights, and parameters whose `mu_eff` follows them, so that ties do not collapse sigma."""
        params = self._params
        positive = ranking.selection_weights(fitness, jnp.maximum(params.weights, 0))
        weights = jnp.where(positive > 0, positive, ranking.by_rank(fitness, jnp.minimum(params.weights, 0)))
        # A diagonal can learn (n + 2) / 3 times as fast as a full covariance, which evosax does not allow for.
        faster = jnp.minimum((self._size + 2) / 3, 1 / (params.c_1 + params.c_mu)) if self._diagonal else 1
        return weights, params.replace(
            weights=weights, mu_eff=1 / (positive**2).sum(), c_1=faster * params.c_1, c_mu=faster * params.c_mu
        )
