"""Retention (Sun et al. 2023) among a team's agents and over time, as in Sable (Mahjoub et al. 2025).

At each time step H <- kappa H, or 0 where an episode starts. Each agent's token adds k^T v, and reads q H.
A chunk of tokens is computed at once, and only H passes between chunks, so the cost is linear in time and in agents.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Tokens = Float[Array, "batch time agent head size"]
Memory = Float[Array, "batch head size size"]
_CHUNK = 64
"""The most tokens that meet pair by pair."""


class _Steps(NamedTuple):
    query: Tokens
    key: Tokens
    value: Tokens
    first: Bool[Array, "batch time"]
    decays: Bool[Array, "batch time"]


def retain(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    memory: Memory,
    first: Bool[Array, "batch time"],
    kappa: float,
    causal: bool,
    decays: Array | bool = True,
) -> tuple[Tokens, Memory]:
    """What each token reads from the memory H, and H after the last.

    A token reads once its whole team has written, or if `causal`, as soon as it has itself. Unless it `decays`, a
    step only continues the one before with more agents.
    """
    batch, time, agents = key.shape[:3]
    steps = _Steps(query, key, value, first, jnp.broadcast_to(decays, first.shape))
    if causal and agents > _CHUNK:
        steps = _in_groups(steps)
    length, team = steps.key.shape[1:3]
    together = max(count for count in range(1, length + 1) if length % count == 0 and (count - 1) * team < _CHUNK)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(batch, -1, together, *leaf.shape[2:]).swapaxes(0, 1), steps)
    memory, read = jax.lax.scan(partial(_chunk, kappa, causal), memory, chunks)
    return read.swapaxes(0, 1).reshape(batch, time, -1, *value.shape[3:])[:, :, :agents], memory


def _in_groups(steps: _Steps) -> _Steps:
    """Splits each step into several with fewer agents, of which only the first decays. Padding writes zeros."""
    batch, time, agents = steps.key.shape[:3]
    groups = -(-agents // _CHUNK)

    def tokens(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, 0), (0, 0), (0, -agents % groups), (0, 0), (0, 0)])
        return padded.reshape(batch, time * groups, -1, *leaf.shape[3:])

    def flags(leaf: Array) -> Array:
        return (leaf[..., None] & (jnp.arange(groups) == 0)).reshape(batch, -1)

    return _Steps(tokens(steps.query), tokens(steps.key), tokens(steps.value), flags(steps.first), flags(steps.decays))


def _chunk(kappa: float, causal: bool, memory: Memory, steps: _Steps) -> tuple[Memory, Tokens]:
    """H after one chunk, and what its tokens read. t and u are steps, n and m agents, i and j a head's entries."""
    query, key, value, first, decays = steps
    time, agents = key.shape[1:3]
    age, episode = jnp.cumsum(decays, 1, jnp.float32), jnp.cumsum(first, 1)
    earlier = jnp.tri(time, dtype=bool) & (episode[:, :, None] == episode[:, None])
    left_of_step = jnp.where(earlier, kappa ** jnp.abs(age[:, :, None] - age[:, None]), 0)
    left_of_memory = jnp.where(episode == 0, kappa**age, 0)

    written = jnp.einsum("bumhi,bumhj->bhij", left_of_step[:, -1, :, None, None, None] * key, value)
    following = left_of_memory[:, -1, None, None, None] * memory + written
    if time == 1 and (agents == 1 or not causal):
        return following, jnp.einsum("btnhi,bhij->btnhj", query, following)

    share = jnp.repeat(jnp.repeat(left_of_step, agents, 1), agents, 2)
    share = jnp.tril(share) if causal else share
    flat_query, flat_key, flat_value = (each.reshape(len(each), -1, *each.shape[3:]) for each in (query, key, value))
    scores = share[:, None] * jnp.einsum("bnhi,bmhi->bhnm", flat_query, flat_key)
    within = jnp.einsum("bhnm,bmhj->bnhj", scores, flat_value).reshape(value.shape)
    return following, within + left_of_memory[..., None, None, None] * jnp.einsum("btnhi,bhij->btnhj", query, memory)
