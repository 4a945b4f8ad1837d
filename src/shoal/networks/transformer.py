"""An encoder and a causal decoder whose tokens are a team's agents (Wen et al. 2022; Mahjoub et al. 2025)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry
from shoal.networks.layers import Linear
from shoal.ops import precision, retention, trees

Tokens = Float[Array, "batch time agent width"]
Rows = Float[Array, "batch*time*agent width"]
"""Tokens on one axis, along which a CPU sums a gradient much faster than along three."""
_BRANCH_GAIN = 0.3
"""The gain of the last layer of each residual branch."""


@dataclass(frozen=True)
class Shape:
    width: int
    blocks: int
    heads: int
    kappa: float | None
    """The decay of retention's memory, or `None` for attention."""
    activation: str


class Place(NamedTuple):
    """Where the tokens stand."""

    first: Any
    """Whether an episode starts, with axes `batch time`."""
    agent: Any = None
    """The agent whose turn it is, while a team chooses one token at a time."""


class Exchange(nn.Module):
    """Each token reads from the others. A `causal` one reads only from itself and those before it."""

    shape: Shape
    causal: bool

    @nn.compact
    def __call__(self, asking: Rows, offering: Rows, memory: Any, place: Place) -> tuple[Rows, Any]:
        width, heads, kappa = self.shape.width, self.shape.heads, self.shape.kappa
        query, key, value = (
            Linear(width, name=name)(rows).reshape(*place.first.shape, -1, heads, width // heads)
            for name, rows in (("query", asking), ("key", offering), ("value", offering))
        )
        key, output = key / (width // heads) ** 0.5, Linear(width, _BRANCH_GAIN, name="output")
        if kappa is None:
            read, memory = self._attend(query, key, value, memory, place)
            return output(read.reshape(asking.shape)), memory
        if self.is_mutable_collection("recorded"):
            self._record(weights=jnp.where(self._visible(key), _scores(query, key), 0), queries=query, keys=key)
        decays = place.agent is None or place.agent == 0
        read, memory = retention.retain(query, key, value, memory, place.first, kappa, self.causal, decays)
        read = jax.nn.standardize(read.reshape(-1, width // heads)).reshape(asking.shape)
        return output(nn.swish(Linear(width, name="gate")(asking)) * read), memory

    @nn.nowrap
    def _attend(self, query: Array, key: Array, value: Array, memory: Any, place: Place) -> tuple[Array, Any]:
        """Attention. While a team is choosing, `memory` holds the keys and values of the agents that have chosen."""
        visible = self._visible(key)
        if place.agent is not None:
            memory = jax.lax.dynamic_update_slice_in_dim(memory, jnp.stack([key, value]), place.agent, 3)
            key, value = memory
            visible = jnp.arange(key.shape[2]) <= place.agent
        weights = jax.nn.softmax(jnp.where(visible, _scores(query, key), -jnp.inf))
        self._record(weights=weights)
        return jnp.einsum("btnhm,btmhi->btnhi", weights, value), memory

    @nn.nowrap
    def _visible(self, key: Array) -> Bool[Array, "agent 1 other"]:
        return (jnp.tri(key.shape[2], dtype=bool) | (not self.causal))[:, None]

    @nn.nowrap
    def _record(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            self.sow("recorded", name, array)


def _scores(query: Array, key: Array) -> Float[Array, "batch time agent head other"]:
    return jnp.einsum("btnhi,btmhi->btnhm", query, key)


class _Blocks(nn.Module):
    shape: Shape

    @nn.nowrap
    def _exchanged(self, name: str, causal: bool, asking: Rows, offering: Rows, memory: Carry, place: Place) -> Any:
        read, kept = Exchange(self.shape, causal, name=name)(asking, offering, memory.get(name), place)
        return nn.LayerNorm(name=f"{name}_norm")(asking + read), memory if kept is None else memory | {name: kept}

    @nn.nowrap
    def _activated(self, name: str, rows: Rows) -> Rows:
        return getattr(nn, self.shape.activation)(Linear(self.shape.width, 2**0.5, name=name)(rows))

    @nn.nowrap
    def _fed_forward(self, name: str, rows: Rows) -> Rows:
        change = Linear(self.shape.width, _BRANCH_GAIN, name=f"{name}_out")(self._activated(f"{name}_in", rows))
        return nn.LayerNorm(name=f"{name}_norm")(rows + change)


class Encoder(_Blocks):
    """Gives each agent a representation of what the whole team sees."""

    @nn.nowrap
    def exchanges(self) -> list[str]:
        return [f"encoder_{block}" for block in range(self.shape.blocks)]

    @nn.compact
    @precision.in_network()
    def __call__(self, embedded: Tokens, memory: Carry, place: Place) -> tuple[Tokens, Carry]:
        rows = nn.LayerNorm(name="norm")(trees.merge_axes(embedded, 3))
        for block in range(self.shape.blocks):
            rows, memory = self._exchanged(f"encoder_{block}", False, rows, rows, memory, place)
            rows = self._fed_forward(f"mlp_{block}", rows)
        return rows.reshape(embedded.shape), memory


class Decoder(_Blocks):
    """Joins an agent's representation with the actions of those before it. Its token is its predecessor's action."""

    @nn.nowrap
    def exchanges(self) -> list[str]:
        return [f"{kind}_{block}" for block in range(self.shape.blocks) for kind in ("decoder", "cross")]

    @nn.compact
    @precision.in_network()
    def __call__(self, encoded: Tokens, preceding: Array, memory: Carry, place: Place) -> tuple[Tokens, Carry]:
        asking, actions = trees.merge_axes((encoded, preceding), 3)
        rows = nn.LayerNorm(name="norm")(self._activated("action", actions))
        for block in range(self.shape.blocks):
            rows, memory = self._exchanged(f"decoder_{block}", True, rows, rows, memory, place)
            rows, memory = self._exchanged(f"cross_{block}", True, asking, rows, memory, place)
            rows = self._fed_forward(f"mlp_{block}", rows)
        return rows.reshape(encoded.shape), memory
