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
    """Its state has a `mean`, a `std` and a `generation_counter`. It maximises, and is told at least one finite fitness."""

    def init(self, key: Array, mean: Vector) -> Any: ...

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]: ...

    def tell(self, key: Array, state: Any, population: Population, fitness: Fitness) -> Any: ...


def scheduled_sigma(settings: Any, generation: Array) -> Array:
    if settings.sigma_final is None:
        return jnp.float32(settings.sigma)
    return settings.sigma_final + (settings.sigma - settings.sigma_final) * settings.sigma_decay ** jnp.float32(
        generation
    )


class CanonicalState(NamedTuple):
    mean: Vector
    std: Array
    generation_counter: Array


class Canonical:
    """x_i = m + sigma e_i, then m += sum_k w_k (x_(k) - m) over the best mu (Chrabaszcz et al. 2018)."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings

    def init(self, key: Array, mean: Vector) -> CanonicalState:
        return CanonicalState(mean, jnp.float32(0), jnp.int32(0))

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
    """evosax minimises, so it is told costs. Ranks are worked out here, where ties and failures are handled."""

    strategy: Any

    def __init__(self, settings: Any, size: int) -> None:
        from evosax import algorithms  # Slow to import, and canonical ES does without it.

        self._settings = settings
        self.strategy = self.build(algorithms, settings.population, jnp.zeros(size))

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        raise NotImplementedError

    def init(self, key: Array, mean: Vector) -> Any:
        return self.strategy.init(key, mean, self.strategy.default_params)

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]:
        return self.strategy.ask(key, state, self.strategy.default_params)

    def tell(self, key: Array, state: Any, population: Population, fitness: Fitness) -> Any:
        return self.strategy.tell(key, population, ranking.cost(fitness), state, self.strategy.default_params)[0]


class _Gradient(_Evosax):
    """Follows an estimated gradient with Adam. The decay joins the gradient as an L2 penalty, as in Salimans et al."""

    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.add_decayed_weights(self._settings.weight_decay), optax.adam(self._settings.lr))

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]:
        return super().ask(key, state.replace(std=scheduled_sigma(self._settings, state.generation_counter)))


class OpenES(_Gradient):
    """Salimans et al. 2017, with centred ranks."""

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        def centred_ranks(individuals: Population, cost: Fitness, state: Any, params: Any) -> Fitness:
            return ranking.by_rank(-cost, jnp.linspace(-0.5, 0.5, population))

        return algorithms.Open_ES(
            population, solution, self._settings.mirrored, self.optimiser(), fitness_shaping_fn=centred_ranks
        )


class ARS(_Gradient):
    """Augmented random search (Mania et al. 2018), which uses the returns of the best `elites` directions."""

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        strategy = algorithms.ARS(population, solution, self.optimiser())
        strategy.elite_ratio = (2 * self._settings.elites + 0.5) / population  # It rounds the number of pairs down.
        return strategy

    def tell(self, key: Array, state: Any, population: Population, fitness: Fitness) -> Any:
        finite = jnp.isfinite(fitness)
        below_all = jnp.min(fitness, where=finite, initial=jnp.inf) - jnp.std(fitness, where=finite) - 1e-3
        return super().tell(key, state, population, jnp.where(finite, fitness, below_all))


class CMA(_Evosax):
    """CMA-ES (Hansen 2016), or with a diagonal covariance sep-CMA-ES (Ros and Hansen 2008). It adapts its own sigma."""

    def build(self, algorithms: Any, population: int, solution: Vector) -> Any:
        def weights(individuals: Population, cost: Fitness, state: Any, params: Any) -> Fitness:
            return ranking.by_rank(-cost, params.weights)

        kind = algorithms.CMA_ES if self._settings.strategy == "cma_es" else algorithms.Sep_CMA_ES
        return kind(population, solution, fitness_shaping_fn=weights)

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]:
        return super().ask(
            key, state.replace(std=jnp.where(state.generation_counter == 0, self._settings.sigma, state.std))
        )


def make(settings: Any, size: int) -> Strategy:
    if settings.strategy == "canonical":
        return Canonical(settings)
    return {"openes": OpenES, "ars": ARS, "cma_es": CMA, "sep_cma_es": CMA}[settings.strategy](settings, size)
