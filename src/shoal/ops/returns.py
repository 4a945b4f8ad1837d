"""Targets for value learning. Index t is the step from observation t to the one after it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Tree
from shoal.ops import trees
from shoal.ops.parallel import across_seeds

_SLOPE = 1e-3


def advantages(
    reward: Float[Array, "time env agent"],
    value: Float[Array, "time env agent"],
    next_value: Float[Array, "time env agent"],
    terminated: Bool[Array, "time env"],
    done: Bool[Array, "time env"],
    gamma: float,
    lambda_: float,
) -> Float[Array, "time env agent"]:
    """Generalised advantage estimation (Schulman et al. 2016).

    delta_t = r_t + gamma (1 - terminated_t) V'_t - V_t, and A_t = delta_t + gamma lambda (1 - done_t) A_{t+1}.
    """
    delta = reward + gamma * jnp.where(terminated[..., None], 0, next_value) - value

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, done = step
        advantage = delta + gamma * lambda_ * jnp.where(done[..., None], 0, later)
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(delta[0]), (delta, done), reverse=True)[1]


def successors(
    values: Tree, truncated: Bool[Array, "time env"], evaluate: Callable[[tuple[Array, Array]], Tree]
) -> Tree:
    """For each step, the value of the observation that followed it in the same episode.

    That is the next row of `values`, except after a truncation and after the last row. `evaluate((time, env))`
    supplies those, for one time in each environment at a call, so the cost grows only with the truncations.
    """
    env = jnp.arange(truncated.shape[1])

    def fill(loop: tuple[Tree, Array]) -> tuple[Tree, Array]:
        filled, pending = loop
        index = (pending.argmax(0), env)
        found = trees.select(pending[index], evaluate(index), trees.take(filled, index))
        return jax.tree.map(lambda rows, row: rows.at[index].set(row), filled, found), pending.at[index].set(False)

    shifted = jax.tree.map(lambda rows: jnp.roll(rows, -1, 0), values)
    return jax.lax.while_loop(lambda loop: across_seeds(loop[1].any()), fill, (shifted, truncated.at[-1].set(True)))[0]


def n_step(
    reward: Float[Array, "time env agent"],
    next_value: Float[Array, "time env agent"],
    terminated: Bool[Array, "time env"],
    truncated: Bool[Array, "time env"],
    gamma: float,
    n: int,
) -> Float[Array, "time env agent"]:
    """r_t + ... + gamma^(n-1) r_{t+n-1} + gamma^n V'_{t+n-1}, or fewer steps where the episode or the rows end."""
    stops = truncated.at[-1].set(True)[..., None]
    future = next_value
    for _ in range(n):
        total = reward + gamma * jnp.where(terminated[..., None], 0, future)
        future = jnp.where(stops, next_value, jnp.roll(total, -1, 0))
    return total


def compress(x: Array) -> Array:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x (Pohlen et al. 2018)."""
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + _SLOPE * x


def expand(y: Array) -> Array:
    """The inverse of h, arranged so that float32 loses nothing to cancellation."""
    linear = 1 + 2 * _SLOPE
    root = 2 * jnp.abs(y) / (linear + jnp.sqrt(linear**2 + 4 * _SLOPE * jnp.abs(y)))
    return jnp.sign(y) * root * (root + 2)
