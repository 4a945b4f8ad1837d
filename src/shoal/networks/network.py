"""The one network shape, encoder -> hidden -> core -> post -> heads, applied to a team."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry, Tree
from shoal.networks.cores import CORES
from shoal.networks.layers import Hidden, Linear, encode, weight
from shoal.ops import trees
from shoal.settings.sections import AlgoSettings, NetSettings


class Head(NamedTuple):
    name: str
    size: int
    gain: float | None
    """The scale of its initial kernel. With `None` it has no kernel, and so does not depend on the input."""


class Output(NamedTuple):
    heads: dict[str, Array]
    carry: Carry
    """After each step."""
    hidden: Array
    """The core's output, or the last hidden layer if there is no core."""
    layers: dict[str, Array | tuple[Array, ...]]
    """A layer that was called several times has a tuple, in the order of the calls."""


class _Stack(nn.Module):
    """Works on rows: every leading axis joined into one, which gives the fastest matrix products."""

    net: NetSettings
    heads: Sequence[Head]

    @nn.compact
    def __call__(self, views: Tree, context: list[Array], carry: Carry, first: Any, silence: Array | None) -> Output:
        rows = len(jax.tree.leaves(views)[0])
        x = jnp.concatenate([encode(self.net, trees.merge_axes(views, 2)).reshape(rows, -1), *context], -1)
        for index, width in enumerate(self.net.hidden):
            x = Hidden(width, self.net, name=f"hidden_{index}")(x)
        if self.net.core == "none":
            x = hidden = x if silence is None else jnp.where(silence, 0, x)
        else:
            carry = trees.merge_axes(CORES[self.net.core](self.net.core_size, name="core")(carry, x, first, silence), 2)
            x = hidden = carry["hidden"]
            for index, width in enumerate(self.net.post):
                x = Hidden(width, self.net, name=f"post_{index}")(x)
        heads = {
            name: trees.repeat(weight(self, name, (size,), 0), rows)
            if gain is None
            else Linear(size, gain, name=name)(x)
            for name, size, gain in self.heads
        }
        return Output(heads, carry, hidden, {})


class Network:
    """Runs a stack for each of `agents`, with shared or separate parameters.

    Each agent's input is `views` observations described by `observation`, which are encoded one by one and joined,
    and a vector of `context` numbers.
    """

    def __init__(
        self,
        net: NetSettings,
        team: AlgoSettings,
        heads: Sequence[Head],
        observation: Tree,
        agents: int,
        views: int = 1,
        context: int = 0,
    ) -> None:
        self._stack = _Stack(net, tuple(heads))
        self._observation, self._agents, self._views, self._context = observation, agents, views, context
        self.separate = agents > 1 and not team.share_parameters
        self._identify = agents > 1 and team.share_parameters and team.agent_id
        self._remembers = CORES[net.core].remembers if net.core != "none" else ()
        self._core_size = net.core_size

    def initial_carry(self) -> Carry:
        return {name: jnp.zeros((self._agents, self._core_size)) for name in self._remembers}

    def init(self, key: Array) -> Tree:
        views = jax.tree.map(lambda spec: jnp.zeros((1, self._views, *spec.shape)), self._observation)
        context = [jnp.zeros((1, self._context + self._identify * self._agents))]
        carry, first = trees.take(self.initial_carry(), slice(1)), jnp.ones((1, 1), bool)

        def init(key: Array) -> Tree:
            return self._stack.init(key, views, context, carry, first, None)["params"]

        return jax.vmap(init)(jax.random.split(key, self._agents)) if self.separate else init(key)

    def apply(
        self,
        params: Tree,
        observation: Tree,
        context: Float[Array, "*batch agent context"] | None = None,
        carry: Carry | None = None,
        first: Bool[Array, "time *env"] | None = None,
        silence: Bool[Array, " unit"] | None = None,
        capture: bool = False,
    ) -> Output:
        """Observations have axes `*batch agent`, then `view` if there are several.

        A recurrent network needs `first`, whose shape is the batch's with time leading, and the carry from before it.
        """
        leaf, spec = jax.tree.leaves(observation)[0], jax.tree.leaves(self._observation)[0]
        leading = leaf.shape[: leaf.ndim - len(spec.shape) - (self._views > 1)]
        views = jax.tree.map(lambda x, s: x.reshape(*leading, self._views, *s.shape), observation, self._observation)
        contexts = [] if context is None else [context]
        if self._identify:
            contexts.append(jnp.broadcast_to(jnp.eye(self._agents), (*leading, self._agents)))
        memory = {name: carry[name] for name in self._remembers} if carry else {}
        starts = jnp.broadcast_to(first[..., None], leading) if memory and first is not None else None

        def run(params: Tree, views: Tree, contexts: list[Array], memory: Carry, starts: Any) -> Output:
            shape = leading[:-1] if self.separate else leading
            output, captured = self._stack.apply(
                {"params": params},
                *trees.merge_axes((views, contexts), len(shape)),
                trees.merge_axes(memory, len(shape) - 1),
                None if starts is None else starts.reshape(shape[0], -1),
                silence,
                capture_intermediates=capture,
                mutable=["intermediates"],
            )
            layers = _layers(captured.get("intermediates", {}), math.prod(shape), self._views)
            return trees.split_axis(output._replace(layers=layers), shape)

        if not self.separate:
            return run(params, views, contexts, memory, starts)
        agent = len(leading) - 1
        # `vmap` would hand NumPy arrays unconverted to the layers' custom derivatives, which `jit` then refuses.
        params = jax.tree.map(jnp.asarray, params)
        return jax.vmap(run, (0, agent, agent, agent - 1, agent), agent)(params, views, contexts, memory, starts)


def _layers(intermediates: dict[str, Any], rows: int, views: int) -> dict[str, Array | tuple[Array, ...]]:
    """Each submodule's output, and anything sown, by dotted name. The encoder counts as called once for each view."""
    layers = {}
    for path, stored in flatten_dict(intermediates).items():
        calls = stored if isinstance(stored, tuple) else (stored,)  # `sow` with a `reduce_fn` keeps a single value.
        joined = views if path[0] == "encoder" else 1
        if calls and all(getattr(call, "shape", ())[:1] == (rows * joined,) for call in calls):
            calls = tuple(call[view::joined] for view in range(joined) for call in calls)
            layers[".".join(path).removesuffix(".__call__")] = calls if len(calls) > 1 else calls[0]
    return layers
