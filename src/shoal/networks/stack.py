"""The body that an `Architecture` describes: encoder -> hidden -> core -> post -> heads, in Flax."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from shoal.contracts.types import Carry, Tree
from shoal.networks.architecture import Architecture
from shoal.networks.body import Head, Inputs, Output
from shoal.networks.cores import CORES, Core, LeakyRNN
from shoal.networks.layers import Hidden, Linear, encode, weight
from shoal.networks.own_core import OwnCore
from shoal.ops import precision, trees


class _Layers(nn.Module):
    net: Architecture
    heads: Sequence[Head]

    @nn.compact
    @precision.in_network()
    def __call__(self, inputs: Inputs) -> Output:
        net, carry, rows = self.net, inputs.carry, len(jax.tree.leaves(inputs.views)[0])
        x = jnp.concatenate([encode(net, trees.merge_axes(inputs.views, 2)).reshape(rows, -1), *inputs.context], -1)
        for index, width in enumerate(net.hidden):
            x = Hidden(width, net, name=f"hidden_{index}")(x)

        if net.core == "none":
            x = hidden = x if inputs.hidden is None else inputs.hidden
        else:
            # The factor gives the activity nearly the same variance whatever the time constant.
            strength = net.core_noise * math.sqrt(2 * net.core_tau)
            noisy = {} if inputs.noise is None else {"noise": strength * inputs.noise}
            core = _core(net, x.shape[-1], name="core")
            carry = trees.merge_axes(core(carry, x, inputs.first, inputs.acting, **noisy), 2)
            x = hidden = carry["hidden"] if inputs.hidden is None else inputs.hidden
            for index, width in enumerate(net.post):
                x = Hidden(width, net, name=f"post_{index}")(x)

        heads = {
            name: trees.repeat(weight(self, name, (size,), 0), rows)
            if gain is None
            else Linear(size, gain, name=name)(x)
            for name, size, gain in self.heads
        }
        return Output(heads, carry, hidden, {})


class Stack:
    """A `Body` of shoal's own layers, or of a user's encoder and core among them."""

    def __init__(self, architecture: Architecture, heads: Sequence[Head], row: Inputs) -> None:
        """`row` has the shapes of one row's `views` and `context`."""
        self._architecture, self._layers, self._row = architecture, _Layers(architecture, tuple(heads)), row

    @cached_property
    def hidden_size(self) -> int:
        carry = jax.eval_shape(lambda: self.initial_carry(1))
        return carry["hidden"].shape[-1] if carry else self._core_inputs

    def init(self, key: Array) -> Tree:
        return self._layers.init(key, self._blank_row(self.initial_carry(1)))["params"]

    def initial_carry(self, rows: int) -> Carry:
        if self._architecture.core == "none":
            return {}
        return _core(self._architecture, self._core_inputs, parent=None).initial_carry(rows)

    def apply(self, params: Tree, inputs: Inputs, capture: bool) -> Output:
        output, captured = self._layers.apply(
            {"params": params}, inputs, capture_intermediates=capture, mutable=["intermediates"]
        )
        rows, views = jax.tree.leaves(inputs.views)[0].shape[:2]
        return output._replace(layers=_by_name(captured.get("intermediates", {}), rows, views))

    @cached_property
    def _core_inputs(self) -> int:
        if self._architecture.hidden:
            return self._architecture.hidden[-1]
        encoder = _Layers(dataclasses.replace(self._architecture, core="none"), (), parent=None)
        output, _ = jax.eval_shape(lambda: encoder.init_with_output(jax.random.PRNGKey(0), self._blank_row({})))
        return output.hidden.shape[-1]

    def _blank_row(self, carry: Carry) -> Inputs:
        return trees.zeros(self._row)._replace(carry=carry, first=jnp.ones((1, 1), bool))


def _core(net: Architecture, inputs: int, **options: Any) -> Core | OwnCore:
    if net.core == "rnn":
        return LeakyRNN(net.core_size, net.core_tau, getattr(nn, net.core_activation), **options)
    if isinstance(net.core, str) and net.core in CORES:
        return CORES[net.core](net.core_size, **options)
    return OwnCore(net.core, net.core_size, inputs, **options)


def _by_name(intermediates: dict[str, Any], rows: int, views: int) -> dict[str, Array | tuple[Array, ...]]:
    """Each submodule's output, and anything sown, by dotted name. The encoder counts as called once for each view."""
    layers = {}
    for path, stored in flatten_dict(intermediates).items():
        calls = stored if isinstance(stored, tuple) else (stored,)  # `sow` with a `reduce_fn` keeps a single value.
        joined = views if path[0] == "encoder" else 1
        if calls and all(getattr(call, "shape", ())[:1] == (rows * joined,) for call in calls):
            calls = tuple(call[view::joined] for view in range(joined) for call in calls)
            layers[".".join(path).removesuffix(".__call__")] = calls if len(calls) > 1 else calls[0]
    return layers
