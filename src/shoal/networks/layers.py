"""Feed-forward parts. Every layer has an explicit name, which is its name in checkpoints and recordings."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.types import Tree
from shoal.networks.architecture import Architecture
from shoal.ops import kernels


class Linear(nn.Module):
    width: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, inputs: Float[Array, "row feature"]) -> Float[Array, "row width"]:
        return _affine(self, inputs, self.width, self.gain)


class Hidden(nn.Module):
    width: int
    net: Architecture

    @nn.compact
    def __call__(self, inputs: Float[Array, "row feature"]) -> Float[Array, "row width"]:
        summed = _affine(self, inputs, self.width, math.sqrt(2))
        return getattr(nn, self.net.activation)(nn.LayerNorm(name="norm")(summed) if self.net.layer_norm else summed)


def _affine(module: nn.Module, inputs: Array, width: int, gain: float) -> Array:
    kernel = weight(module, "kernel", (inputs.shape[-1], width), gain)
    return kernels.product(inputs.astype(kernel.dtype), kernel) + weight(module, "bias", (width,), 0)


def weight(module: nn.Module, name: str, shape: tuple[int, ...], gain: float) -> Array:
    """An orthogonal parameter, or zeros for a gain of 0."""
    return module.param(name, nn.initializers.orthogonal(gain) if gain else nn.initializers.zeros, shape)


def flatten(observation: Tree) -> Float[Array, "row feature"]:
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(observation)], -1)
