"""Recurrent cores. They take whole sequences, so that the input's share of every gate is one large product."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry
from shoal.networks.layers import weight
from shoal.ops import kernels


def _sigmoid(x: Array) -> Array:
    """The logistic function. As a tanh it needs neither an exponential nor a second division."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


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
        acting: Bool[Array, "time row"] | None = None,
        noise: Float[Array, "time*row unit"] | None = None,
    ) -> Carry:
        """The carry after each step, with axes `time row unit`. It is zeroed before a step that is `first`.

        A row that is not `acting` keeps its carry. `noise` is added to the input's product.
        """
        width = self.gates * self.size
        gain = self.gates**0.5  # So that each gate's block has the scale of an orthogonal matrix.
        driven = inputs @ weight(self, "input_kernel", (inputs.shape[-1], width), gain)
        driven = driven if noise is None else driven + noise
        bias = weight(self, "bias", (width,), 0)
        kernel = weight(self, "recurrent_kernel", (self.size, width), gain)
        return kernels.unroll(self.cell, kernel, bias, carry, driven.reshape(*first.shape, width), first, acting)

    @nn.nowrap
    def initial_carry(self, rows: int) -> Carry:
        return {name: jnp.zeros((rows, self.size)) for name in self.remembers}

    @nn.nowrap
    def cell(self, carry: Carry, driven: Array, recurrent: Array) -> Carry:
        raise NotImplementedError


class GRU(Core):
    """The gated recurrent unit (Cho et al. 2014), with the reset gate applied after the recurrent product."""

    gates: ClassVar[int] = 3
    remembers: ClassVar[tuple[str, ...]] = ("hidden",)

    @nn.nowrap
    def cell(self, carry: Carry, driven: Array, recurrent: Array) -> Carry:
        (reset, keep, new), (by_reset, by_keep, by_new) = jnp.split(driven, 3, -1), jnp.split(recurrent, 3, -1)
        new = jnp.tanh(new + _sigmoid(reset + by_reset) * by_new)
        return {"hidden": new + _sigmoid(keep + by_keep) * (carry["hidden"] - new)}


class LSTM(Core):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate that starts mostly open."""

    gates: ClassVar[int] = 4
    remembers: ClassVar[tuple[str, ...]] = ("hidden", "cell")

    @nn.nowrap
    def cell(self, carry: Carry, driven: Array, recurrent: Array) -> Carry:
        write, forget, new, read = jnp.split(driven + recurrent, 4, -1)
        cell = _sigmoid(forget + 1) * carry["cell"] + _sigmoid(write) * jnp.tanh(new)
        return {"hidden": _sigmoid(read) * jnp.tanh(cell), "cell": cell}


class LeakyRNN(Core):
    """The rate network tau dh/dt = -h + f(W h + U x + b + noise), by one Euler step (Yang et al. 2019)."""

    tau: float = 1.0
    activation: Callable[[Array], Array] = jnp.tanh
    gates: ClassVar[int] = 1
    remembers: ClassVar[tuple[str, ...]] = ("hidden",)

    @nn.nowrap
    def cell(self, carry: Carry, driven: Array, recurrent: Array) -> Carry:
        return {"hidden": carry["hidden"] + (self.activation(driven + recurrent) - carry["hidden"]) / self.tau}


CORES: dict[str, type[Core]] = {"gru": GRU, "lstm": LSTM, "rnn": LeakyRNN}
