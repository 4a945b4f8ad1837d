"""Recurrent cores. They take whole sequences, so that the input's share of every gate is one large product."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.networks.layers import weight
from shoal.ops import trees
from shoal.types import Carry

Cell = Callable[[Carry, Array, Array], Carry]


def _sigmoid(x: Array) -> Array:
    """The logistic function. As a tanh it needs neither an exponential nor a second division."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def _cleared(carry: Carry, where: Array) -> Carry:
    return {name: jnp.where(where, 0, value) for name, value in carry.items()}


def _unroll(
    cell: Cell, kernel: Array, carry: Carry, driven: Array, first: Array, silence: Array | None = None
) -> tuple[Carry, Any]:
    def advance(carry: Carry, step: tuple[Array, Array]) -> tuple[Carry, Any]:
        driven, first = step
        before = _cleared(carry, first[:, None])
        recurrent = before["hidden"] @ kernel
        after = cell(before, driven, recurrent)
        after = after if silence is None else _cleared(after, silence)
        return after, (after, (before, recurrent))

    return jax.lax.scan(advance, carry, (driven, first))[1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll_fast(cell: Cell, kernel: Array, carry: Carry, driven: Array, first: Array) -> Carry:
    """`_unroll` with a faster gradient.

    JAX's own transposes the kernel and adds to its gradient at every step. This does each once for the sequence.
    """
    return _unroll(cell, kernel, carry, driven, first)[0]


def _forward(cell: Cell, kernel: Array, carry: Carry, driven: Array, first: Array) -> tuple[Carry, Any]:
    after, (before, recurrent) = _unroll(cell, kernel, carry, driven, first)
    return after, (kernel, before, driven, recurrent, first)


def _backward(cell: Cell, saved: Any, d_after: Carry) -> tuple[Array, Carry, Array, None]:
    kernel, before, driven, recurrent, first = saved

    def retreat(loop: tuple[Carry, Array], step: Any) -> tuple[tuple[Carry, Array], tuple[Array, Array]]:
        (d_later, transposed), (d_after, inputs, first) = loop, step
        d_before, d_driven, d_recurrent = jax.vjp(cell, *inputs)[1](jax.tree.map(jnp.add, d_later, d_after))
        d_before["hidden"] += d_recurrent @ transposed
        return (_cleared(d_before, first[:, None]), transposed), (d_driven, d_recurrent)

    start = (jax.tree.map(lambda steps: jnp.zeros_like(steps[0]), d_after), kernel.T)
    steps = (d_after, (before, driven, recurrent), first)
    (d_carry, _), (d_driven, d_recurrent) = jax.lax.scan(retreat, start, steps, reverse=True)
    return trees.merge_axes(before["hidden"], 2).T @ trees.merge_axes(d_recurrent, 2), d_carry, d_driven, None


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
        driven = inputs @ weight(self, "input_kernel", (inputs.shape[-1], width), gain) + weight(
            self, "bias", (width,), 0
        )
        kernel = weight(self, "recurrent_kernel", (self.size, width), gain)
        driven = driven.reshape(*first.shape, width)
        if len(first) > 1 and silence is None:
            return _unroll_fast(self.cell, kernel, carry, driven, first)
        return _unroll(self.cell, kernel, carry, driven, first, silence)[0]

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        raise NotImplementedError


class GRU(Core):
    """Cho et al. 2014, with the reset gate applied after the recurrent product."""

    gates: ClassVar[int] = 3
    remembers: ClassVar[tuple[str, ...]] = ("hidden",)

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        hidden, gates = carry["hidden"], 2 * carry["hidden"].shape[-1]
        reset, keep = jnp.split(_sigmoid(driven[:, :gates] + recurrent[:, :gates]), 2, -1)
        new = jnp.tanh(driven[:, gates:] + reset * recurrent[:, gates:])
        return {"hidden": new + keep * (hidden - new)}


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
