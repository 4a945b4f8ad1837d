"""Search distributions over a flat vector of parameters. Only the canonical one is shoal's; the rest are evosax's."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from shoal.ops import ranking
from shoal.ops.ranking import Fitness

Vector = Float[Array, " parameter"]
Population = Float[Array, "member parameter"]


class Strategy(Protocol):
    """It maximises. Its state has a `mean`, a `std` and a `generation_counter`."""

    def init(self, key: Array, mean: Vector) -> Any: ...

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]: ...

    def tell(self, key: Array, state: Any, population: Population, fitness: Fitness) -> Any: ...


def scheduled_sigma(settings: Any, generation: Array) -> Array:
    if settings.sigma_final is None:
        return jnp.float32(settings.sigma)
    remaining = settings.sigma_decay ** jnp.float32(generation)
    return settings.sigma_final + remaining * (settings.sigma - settings.sigma_final)


class CanonicalState(NamedTuple):
    mean: Vector
    std: Array
    generation_counter: Array


class Canonical:
    """x_i = m + sigma e_i, then m += sum_k w_k (x_(k) - m) over the best mu (Chrabaszcz et al. 2018)."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings

    def init(self, key: Array, mean: Vector) -> CanonicalState:
        return CanonicalState(mean, jnp.float32(self._settings.sigma), jnp.int32(0))

    def ask(self, key: Array, state: CanonicalState) -> tuple[Population, CanonicalState]:
        settings = self._settings
        noise = jax.random.normal(key, (settings.population // (1 + settings.mirrored), len(state.mean)))
        noise = jnp.concatenate([noise, -noise]) if settings.mirrored else noise
        sigma = scheduled_sigma(settings, state.generation_counter)
        return state.mean + sigma * noise, state._replace(std=sigma)

    def tell(self, key: Array, state: CanonicalState, population: Population, fitness: Fitness) -> CanonicalState:
        return self.move(state, population, ranking.elite_weights(fitness, self._settings.elites))

    def move(self, state: CanonicalState, individuals: Population, weights: Fitness) -> CanonicalState:
        """The update for any individuals, so outside ones can be injected beside those that were asked for."""
        step = weights @ jnp.where(weights[:, None] > 0, individuals - state.mean, 0)
        return state._replace(mean=state.mean + step, generation_counter=state.generation_counter + weights.any())


class _Evosax:
    """Fitness is shaped here, where ties and failures are handled, and evosax takes the result as it is."""

    def __init__(self, settings: Any, size: int) -> None:
        from evosax import algorithms  # Slow to import, and canonical ES does without it.

        self._settings, self._size = settings, size
        self._strategy = self.build(algorithms, settings.population, jnp.zeros(size))
        self._strategy.fitness_shaping_fn = lambda population, shaped, state, params: shaped
        self._params = self._strategy.default_params

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        raise NotImplementedError

    def sigma(self, state: Any) -> Array:
        return scheduled_sigma(self._settings, state.generation_counter)

    def shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        """What evosax is told, and with which parameters. Unless they are weights, it minimises these numbers."""
        raise NotImplementedError

    def init(self, key: Array, mean: Vector) -> Any:
        return self._strategy.init(key, mean, self._params).replace(std=jnp.float32(self._settings.sigma))

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]:
        return self._strategy.ask(key, state.replace(std=self.sigma(state)), self._params)

    def tell(self, key: Array, state: Any, population: Population, fitness: Fitness) -> Any:
        shaped, params = self.shape(fitness)
        return self._strategy.tell(key, population, shaped, state, params)[0].replace(**self.kept(state))

    def kept(self, state: Any) -> dict[str, Any]:
        """What evosax's own schedule must not overwrite."""
        return {"std": state.std}


def _adam(settings: Any) -> optax.GradientTransformation:
    """The decay is decoupled. As part of the gradient, Adam would rescale it and erase the network on a plateau."""
    return optax.adamw(settings.lr, weight_decay=settings.weight_decay)


class OpenES(_Evosax):
    """Salimans et al. 2017, with centred ranks."""

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        return algorithms.Open_ES(population, solution, self._settings.mirrored, _adam(self._settings))

    def shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        # Whole and half numbers sum exactly, so a full tie gives exact zeros. Adam would blow up any residue.
        ranks = ranking.by_rank(fitness, jnp.arange(len(fitness)) - (len(fitness) - 1) / 2)
        return ranks / (len(fitness) - 1), self._params


class ARS(_Evosax):
    """Augmented random search (Mania et al. 2018), which uses the returns of the best `elites` directions."""

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        strategy = algorithms.ARS(population, solution, _adam(self._settings))
        strategy.elite_ratio = (2 * self._settings.elites + 0.5) / population  # It rounds the number of pairs down.
        return strategy

    def shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        finite = jnp.isfinite(fitness)
        below_all = jnp.min(fitness, where=finite, initial=jnp.inf) - jnp.std(fitness, where=finite) - 1e-3
        return -jnp.where(finite, fitness, below_all), self._params


class CMA(_Evosax):
    """CMA-ES (Hansen 2016), or with a diagonal covariance sep-CMA-ES (Ros and Hansen 2008). It adapts its own sigma."""

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        kind = algorithms.CMA_ES if self._settings.strategy == "cma_es" else algorithms.Sep_CMA_ES
        return kind(population, solution)

    def sigma(self, state: Any) -> Array:
        return state.std

    def shape(self, fitness: Fitness) -> tuple[Fitness, Any]:
        """Ties spread the weights, so the effective number of parents follows them. Otherwise sigma would collapse."""
        params = self._params
        positive = ranking.selection_weights(fitness, jnp.maximum(params.weights, 0))
        weights = jnp.where(positive > 0, positive, ranking.by_rank(fitness, jnp.minimum(params.weights, 0)))
        # A diagonal can learn (n + 2) / 3 times as fast as a full covariance, which evosax does not allow for.
        faster = (
            1
            if self._settings.strategy == "cma_es"
            else jnp.minimum((self._size + 2) / 3, 1 / (params.c_1 + params.c_mu))
        )
        return weights, params.replace(
            weights=weights, mu_eff=1 / (positive**2).sum(), c_1=faster * params.c_1, c_mu=faster * params.c_mu
        )

    def kept(self, state: Any) -> dict[str, Any]:
        return {}


def make(settings: Any, size: int) -> Strategy:
    if settings.strategy == "canonical":
        return Canonical(settings)
    return {"openes": OpenES, "ars": ARS, "cma_es": CMA, "sep_cma_es": CMA}[settings.strategy](settings, size)
