"""Search distributions over a flat vector of parameters. Their protocol, canonical ES and CEM."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.stored import stored_as
from shoal.ops import ranking
from shoal.ops.ranking import Fitness

Vector = Float[Array, " parameter"]
Population = Float[Array, "member parameter"]
Sigma = float | Callable[[Array], Array]


class Strategy(Protocol):
    """A search distribution, which maximises. Its state has a `mean`, a `std` and a `generation_counter`.

    A fitness that is not finite ranks last, and tied members share their weights.

    Example:
        >>> strategy: ops.Strategy = ops.CanonicalES(population=64, elites=8, sigma=0.5)
        >>> members, state = strategy.ask(key, strategy.init(key, jnp.zeros(1)))
        >>> bool(strategy.tell(key, state, members, fitness=members[:, 0]).mean > 0.5)
        True
    """

    def init(self, key: Array, mean: Vector) -> Any:
        """The state of a search around `mean`."""

    def ask(self, key: Array, state: Any) -> tuple[Population, Any]:
        """A generation's members, and the state."""

    def tell(self, key: Array, state: Any, population: Population, fitness: Fitness) -> Any:
        """The state once it has learnt from the members' fitness."""


def sigma_at(sigma: Sigma, generation: Array) -> Array:
    return sigma(generation) if callable(sigma) else jnp.float32(sigma)


def _noise(key: Array, population: int, size: int, mirrored: bool) -> Population:
    noise = jax.random.normal(key, (population // (1 + mirrored), size))
    return jnp.concatenate([noise, -noise]) if mirrored else noise


@stored_as("mean", "std", "generation_counter")
class CanonicalState(NamedTuple):
    mean: Vector
    std: Array
    generation_counter: Array


@dataclass(frozen=True)
class CanonicalES(Strategy):
    """Canonical ES: x_i = m + sigma e_i, then m += sum_k w_k (x_(k) - m) over the best mu (Chrabaszcz et al. 2018).

    Args:
        population: Members in each generation.
        elites: How many members the update uses, which is mu.
        sigma: The members' deviation, or a function from the generation to it.
        mirrored: Sample in pairs, m + e and m - e.

    Example:
        >>> strategy = ops.CanonicalES(population=2, elites=1, sigma=0.1)
        >>> state = strategy.init(key, jnp.zeros(1))
        >>> strategy.tell(key, state, jnp.array([[1.0], [2.0]]), fitness=jnp.array([0.0, 5.0])).mean.tolist()
        [2.0]
    """

    population: int
    elites: int
    sigma: Sigma
    mirrored: bool = False

    def init(self, key: Array, mean: Vector) -> CanonicalState:
        return CanonicalState(mean, sigma_at(self.sigma, jnp.int32(0)), jnp.int32(0))

    def ask(self, key: Array, state: CanonicalState) -> tuple[Population, CanonicalState]:
        noise = _noise(key, self.population, len(state.mean), self.mirrored)
        sigma = sigma_at(self.sigma, state.generation_counter)
        return state.mean + sigma * noise, state._replace(std=sigma)

    def tell(self, key: Array, state: CanonicalState, population: Population, fitness: Fitness) -> CanonicalState:
        return self.move(state, population, ranking.elite_weights(fitness, self.elites))

    def move(self, state: CanonicalState, individuals: Population, weights: Fitness) -> CanonicalState:
        """The update for any individuals, so outside ones can be injected beside those that were asked for."""
        step = weights @ jnp.where(weights[:, None] > 0, individuals - state.mean, 0)
        return state._replace(mean=state.mean + step, generation_counter=state.generation_counter + weights.any())


@dataclass(frozen=True)
class CEM(CanonicalES):
    """The cross-entropy method with a diagonal covariance, as Pourchot and Sigaud 2019 use it.

    The mean moves as canonical ES's does. The variance becomes sum_k w_k (x_(k) - m)^2 + sigma^2, around the old mean.
    The `std` of its state has an entry for each parameter.

    Args:
        population: Members in each generation.
        elites: How many members the update uses, which is mu.
        sigma: The deviation at the start and its floor afterwards, or a function from the generation to it.
        mirrored: Sample in pairs, m + e and m - e.

    Example:
        >>> strategy = ops.CEM(population=2, elites=1, sigma=4.0)
        >>> state = strategy.init(key, jnp.zeros(1))
        >>> strategy.tell(key, state, jnp.array([[1.0], [3.0]]), fitness=jnp.array([0.0, 5.0])).std.tolist()
        [5.0]
    """

    def init(self, key: Array, mean: Vector) -> CanonicalState:
        return CanonicalState(mean, jnp.full_like(mean, sigma_at(self.sigma, jnp.int32(0))), jnp.int32(0))

    def ask(self, key: Array, state: CanonicalState) -> tuple[Population, CanonicalState]:
        return state.mean + state.std * _noise(key, self.population, len(state.mean), self.mirrored), state

    def move(self, state: CanonicalState, individuals: Population, weights: Fitness) -> CanonicalState:
        moved = super().move(state, individuals, weights)
        variance = weights @ jnp.where(weights[:, None] > 0, individuals - state.mean, 0) ** 2
        std = jnp.sqrt(variance + sigma_at(self.sigma, moved.generation_counter) ** 2)
        return moved._replace(std=jnp.where(weights.any(), std, state.std))
