"""Recurrent cores. They take whole sequences, so that the input's share of every gate is one large product."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.networks.layers import weight
from shoal.types import Carry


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

        def advance(carry: Carry, step: tuple[Array, Array]) -> tuple[Carry, Carry]:
            driven, first = step
            carry = {name: jnp.where(first[:, None], 0, value) for name, value in carry.items()}
            carry = self.cell(carry, driven, carry["hidden"] @ kernel)
            if silence is not None:
                carry = {name: jnp.where(silence, 0, value) for name, value in carry.items()}
            return carry, carry

        return jax.lax.scan(advance, carry, (driven.reshape(*first.shape, width), first))[1]

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        raise NotImplementedError


class GRU(Core):
    """Cho et al. 2014, with the reset gate applied after the recurrent product."""

    gates: ClassVar[int] = 3
    remembers: ClassVar[tuple[str, ...]] = ("hidden",)

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = jnp.split(driven, 3, -1), jnp.split(recurrent, 3, -1)
        reset, keep = nn.sigmoid(x_reset + h_reset), nn.sigmoid(x_keep + h_keep)
        return {"hidden": keep * carry["hidden"] + (1 - keep) * jnp.tanh(x_new + reset * h_new)}


class LSTM(Core):
    """Hochreiter and Schmidhuber 1997, with a forget gate that starts mostly open."""

    gates: ClassVar[int] = 4
    remembers: ClassVar[tuple[str, ...]] = ("hidden", "cell")

    @staticmethod
    def cell(carry: Carry, driven: Array, recurrent: Array) -> Carry:
        write, forget, new, read = jnp.split(driven + recurrent, 4, -1)
        cell = nn.sigmoid(forget + 1) * carry["cell"] + nn.sigmoid(write) * jnp.tanh(new)
        return {"hidden": nn.sigmoid(read) * jnp.tanh(cell), "cell": cell}


CORES: dict[str, type[Core]] = {"gru": GRU, "lstm": LSTM}
