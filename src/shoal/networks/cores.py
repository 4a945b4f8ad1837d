"""Recurrent cores. They take whole sequences, so that the input's share of every gate is one large product."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry, Tree
from shoal.networks.layers import weight
from shoal.ops import trees

Cell = Callable[[Carry, Array, Array], Carry]


def _sigmoid(x: Array) -> Array:
    """The logistic function. As a tanh it needs neither an exponential nor a second division."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def _cleared(carry: Carry, where: Array) -> Carry:
    return {name: jnp.where(where, 0, value) for name, value in carry.items()}


def _times(rows: Array) -> Array:
    """Unsigned, so that looking one up needs no test for a negative index."""
    return jnp.arange(len(rows), dtype=jnp.uint32)


def _row(rows: Tree, time: Array) -> Tree:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, time, keepdims=False), rows)


def _unroll(
    cell: Cell, kernel: Array, bias: Array, carry: Carry, driven: Array, first: Array, silence: Array | None = None
) -> tuple[Carry, Any]:
    """The carry after each step; and for the gradient, the carry before it and its recurrent product.

    Each step fetches the next one's input. XLA does not vectorise gates that it has fused with that look-up.
    """

    def advance(loop: tuple[Carry, Array], following: Array) -> tuple[tuple[Carry, Array], Any]:
        before, inputs = loop
        recurrent = before["hidden"] @ kernel
        after = cell(before, inputs, recurrent)
        after = after if silence is None else _cleared(after, silence)
        inputs, starts = _row((driven, first), following)
        return (_cleared(after, starts[:, None]), inputs + bias), (after, (before, recurrent))

    start = (_cleared(carry, first[0, :, None]), driven[0] + bias)
    return jax.lax.scan(advance, start, jnp.roll(_times(first), -1))[1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll_fast(cell: Cell, kernel: Array, bias: Array, carry: Carry, driven: Array, first: Array) -> Carry:
    """`_unroll` with a faster gradient.

    JAX's own transposes the kernel and adds to its gradient at every step. This does each once for the sequence,
    and writes each step's gradients over the values that they belong to.
    """
    return _unroll(cell, kernel, bias, carry, driven, first)[0]


def _forward(cell: Cell, kernel: Array, bias: Array, carry: Carry, driven: Array, first: Array) -> tuple[Carry, Any]:
    after, (before, recurrent) = _unroll(cell, kernel, bias, carry, driven, first)
    return after, (kernel, bias, before, (driven, recurrent), first)


def _backward(cell: Cell, saved: Any, d_after: Carry) -> tuple[Array, Array, Carry, Array, None]:
    kernel, bias, before, products, first = saved

    def retreat(loop: Any, time: Array) -> tuple[Any, None]:
        d_later, d_bias, transposed, (driven, recurrent), products = loop
        pull_back = jax.vjp(cell, _row(before, time), driven + bias, recurrent)[1]
        d_before, d_driven, d_recurrent = pull_back(jax.tree.map(jnp.add, d_later, _row(d_after, time)))
        d_before["hidden"] += d_recurrent @ transposed
        write = partial(jax.lax.dynamic_update_index_in_dim, index=time, axis=0)
        products = jax.tree.map(write, products, (d_driven, d_recurrent))
        d_earlier = _cleared(d_before, _row(first, time)[:, None])
        # After the first step this fetches a row that is out of range, and so clamped, but never used.
        return (d_earlier, d_bias + d_driven, transposed, _row(products, time - 1), products), None

    last = trees.take(products, -1)
    start = (trees.zeros(trees.take(d_after, 0)), trees.zeros(last[0]), kernel.T, last, products)
    (d_carry, d_bias, _, _, (d_driven, d_recurrent)), _ = jax.lax.scan(retreat, start, _times(first), reverse=True)
    d_kernel = trees.merge_axes(before["hidden"], 2).T @ trees.merge_axes(d_recurrent, 2)
    return d_kernel, d_bias.sum(0), d_carry, d_driven, None


_unroll_fast.defvjp(_forward, _backward)


class Core(nn.Module):
    size: int
    gates: ClassVar[int]
    remembers: ClassVar[tuple[str, ...]]

    @nn.compact
    def __call__(
        self,
        carry: Carry,
        inputs: Float[Array, "time*row feature"],
        first: Bool[Array, "time row"],
        silence: Bool[Array, " unit"] | None,
    ) -> Carry:
        """The carry after each step, with axes `time row unit`. It is zeroed before a step that is `first`."""
        width = self.gates * self.size
        gain = self.gates**0.5  # So that each gate's block has the scale of an orthogonal matrix.
        driven = inputs @ weight(self, "input_kernel", (inputs.shape[-1], width), gain)
        bias = weight(self, "bias", (width,), 0)
        kernel = weight(self, "recurrent_kernel", (self.size, width), gain)
        driven = driven.reshape(*first.shape, width)
        if len(first) > 1 and silence is None:
            return _unroll_fast(self.cell, kernel, bias, carry, driven, first)
        return _unroll(self.cell, kernel, bias, carry, driven, first, silence)[0]

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        raise NotImplementedError


class GRU(Core):
    """Cho et al. 2014, with the reset gate applied after the recurrent product."""

    gates: ClassVar[int] = 3
    remembers: ClassVar[tuple[str, ...]] = ("hidden",)

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        (reset, keep, new), (by_reset, by_keep, by_new) = jnp.split(driven, 3, -1), jnp.split(recurrent, 3, -1)
        new = jnp.tanh(new + _sigmoid(reset + by_reset) * by_new)
        return {"hidden": new + _sigmoid(keep + by_keep) * (carry["hidden"] - new)}


class LSTM(Core):
    """Hochreiter and Schmidhuber 1997, with a forget gate that starts mostly open."""

    gates: ClassVar[int] = 4
    remembers: ClassVar[tuple[str, ...]] = ("hidden", "cell")

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        write, forget, new, read = jnp.split(driven + recurrent, 4, -1)
        cell = _sigmoid(forget + 1) * carry["cell"] + _sigmoid(write) * jnp.tanh(new)
        return {"hidden": _sigmoid(read) * jnp.tanh(cell), "cell": cell}


CORES: dict[str, type[Core]] = {"gru": GRU, "lstm": LSTM}
