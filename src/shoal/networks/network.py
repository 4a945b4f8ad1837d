"""The one network shape, encoder -> hidden -> core -> post -> heads, applied to a team."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry, Tree
from shoal.networks.architecture import Architecture
from shoal.networks.cores import CORES, Core, LeakyRNN
from shoal.networks.layers import Hidden, Linear, encode, weight
from shoal.networks.own_core import OwnCore
from shoal.ops import precision, trees
from shoal.support.errors import UsageError


class Head(NamedTuple):
    """A linear output of a network.

    Args:
        name: Its name among the outputs and the parameters.
        size: How many numbers it gives for each agent.
        gain: The scale of its initial kernel. With `None` it has no kernel, and so does not depend on the input.

    Example:
        >>> network = networks.Network(networks.Architecture(), [networks.Head("q", 4)], spec.observation, agents=1)
        >>> network.shapes["q"]["kernel"].shape
        (64, 4)
    """

    name: str
    size: int
    gain: float | None = 1.0


class Output(NamedTuple):
    """What a network gives. Each array has the axes of its input's batch, then `agent`.

    Args:
        heads: By name.
        carry: After each step.
        hidden: The core's output, or the last hidden layer if there is no core.
        layers: If they were captured. A layer that was called several times has a tuple, in the order of the calls.

    Example:
        >>> policy = networks.DeterministicPolicy(networks.Architecture(hidden=(5,)), spec)
        >>> policy.forward(policy.init(key), steps.before).hidden.shape
        (4, 2, 1, 5)
    """

    heads: dict[str, Array]
    carry: Carry
    hidden: Array
    layers: dict[str, Array | tuple[Array, ...]]


def _core(net: Architecture, inputs: int, **options: Any) -> Core | OwnCore:
    if net.core == "rnn":
        return LeakyRNN(net.core_size, net.core_tau, getattr(nn, net.core_activation), **options)
    if isinstance(net.core, str) and net.core in CORES:
        return CORES[net.core](net.core_size, **options)
    return OwnCore(net.core, net.core_size, inputs, **options)


class _Stack(nn.Module):
    """Works on rows: every leading axis joined into one, which gives the fastest matrix products."""

    net: Architecture
    heads: Sequence[Head]

    @nn.compact
    @precision.in_network()
    def __call__(
        self,
        views: Tree,
        context: list[Array],
        carry: Carry,
        first: Any,
        hidden: Any = None,
        acting: Any = None,
        noise: Any = None,
    ) -> Output:
        rows = len(jax.tree.leaves(views)[0])
        x = jnp.concatenate([encode(self.net, trees.merge_axes(views, 2)).reshape(rows, -1), *context], -1)
        for index, width in enumerate(self.net.hidden):
            x = Hidden(width, self.net, name=f"hidden_{index}")(x)
        if self.net.core == "none":
            x = hidden = x if hidden is None else hidden
        else:
            # The factor gives the activity nearly the same variance whatever the time constant.
            noisy = {} if noise is None else {"noise": self.net.core_noise * math.sqrt(2 * self.net.core_tau) * noise}
            carry = trees.merge_axes(_core(self.net, x.shape[-1], name="core")(carry, x, first, acting, **noisy), 2)
            x = hidden = carry["hidden"] if hidden is None else hidden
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
    """One network for each agent of a team, with shared or separate parameters. It holds none itself.

    Args:
        architecture: Its shape.
        heads: Its outputs.
        observation: The description of one observation, such as `spec.observation`.
        agents: How many there are.
        views: Observations in each agent's input, which are encoded one by one and joined.
        context: Further numbers in each agent's input.

    Attributes:
        separate: Whether each parameter has a leading agent axis, as `ops.Optimiser` needs to know.

    Example:
        >>> network = networks.Network(networks.Architecture(), [networks.Head("q", 4)], spec.observation, agents=1)
        >>> network.apply(network.init(key), steps.before.observation).heads["q"].shape
        (4, 2, 1, 4)
    """

    def __init__(
        self,
        architecture: Architecture,
        heads: Sequence[Head],
        observation: Tree,
        agents: int,
        views: int = 1,
        context: int = 0,
    ) -> None:
        self.architecture, self._stack = architecture, _Stack(architecture, tuple(heads))
        self._observation, self._agents, self._views, self._context = observation, agents, views, context
        self.separate = agents > 1 and not architecture.share_parameters
        self._noisy = architecture.core == "rnn" and architecture.core_noise > 0
        self._identify = agents > 1 and architecture.share_parameters and architecture.agent_id

    def init(self, key: Array) -> Tree:
        """New parameters."""

        def init(key: Array) -> Tree:
            return self._stack.init(key, *self._one_row(trees.take(self.initial_carry(), slice(1))))["params"]

        return jax.vmap(init)(jax.random.split(key, self._agents)) if self.separate else init(key)

    def initial_carry(self) -> Carry:
        """What the team remembers when an episode starts. It is empty without a core."""
        if self.architecture.core == "none":
            return {}
        return _core(self.architecture, self._core_inputs, parent=None).initial_carry(self._agents)

    def draw_noise(self, key: Array, batch: tuple[int, ...] = ()) -> Float[Array, "*batch agent unit"] | None:
        """The `noise` for a batch of that shape, or `None` if the core has none."""
        return jax.random.normal(key, (*batch, self._agents, self.hidden_size)) if self._noisy else None

    @cached_property
    def shapes(self) -> Tree:
        """Of the parameters."""
        return jax.eval_shape(self.init, jax.ShapeDtypeStruct((2,), jnp.uint32))

    @property
    def size(self) -> int:
        """How many numbers the parameters hold."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes))

    @property
    def hidden_size(self) -> int:
        """How many units `Output.hidden` has."""
        return self._carry_shapes["hidden"].shape[-1] if self._carry_shapes else self._core_inputs

    @cached_property
    def _carry_shapes(self) -> Carry:
        return jax.eval_shape(self.initial_carry)

    @cached_property
    def _core_inputs(self) -> int:
        if self.architecture.hidden:
            return self.architecture.hidden[-1]
        encoder = _Stack(dataclasses.replace(self.architecture, core="none"), (), parent=None)
        output, _ = jax.eval_shape(lambda: encoder.init_with_output(jax.random.PRNGKey(0), *self._one_row({})))
        return output.hidden.shape[-1]

    def _one_row(self, carry: Carry) -> tuple[Any, ...]:
        views = jax.tree.map(lambda spec: jnp.zeros((1, self._views, *spec.shape)), self._observation)
        context = [jnp.zeros((1, self._context + self._identify * self._agents))]
        return views, context, carry, jnp.ones((1, 1), bool)

    def apply(
        self,
        params: Tree,
        observation: Tree,
        context: Float[Array, "*batch agent context"] | None = None,
        carry: Carry | None = None,
        first: Bool[Array, "time *env"] | None = None,
        hidden: Float[Array, "*batch agent unit"] | None = None,
        capture: bool = False,
        acting: Bool[Array, "time *env agent"] | None = None,
        noise: Float[Array, "time *env agent unit"] | float | None = None,
    ) -> Output:
        """The outputs for a batch.

        Args:
            params: What `init` gave.
            observation: Standardised, with axes `*batch agent`, then `view` if there are several.
            context: The further numbers, if it takes any.
            carry: With a core: from before the first step. The batch's leading axis is then time.
            first: With a core: where an episode starts, in the batch's shape.
            hidden: Activity for the later layers to read, in place of the network's own. The carry stays its own.
            capture: Also give every layer's output.
            acting: In a game of turns. The core of an agent that waits stands still, and so takes in nothing.
            noise: For a noisy core: standard Normal numbers, such as those of `draw_noise`, or 0 to leave it out.
        """
        if self._noisy and noise is None:
            raise UsageError(
                "With net.core_noise, the network needs `noise`. To repeat steps that were played, pass their "
                "extras['core_noise']. Else pass the network's `draw_noise`, or 0."
            )
        if self._carry_shapes and (not carry or first is None):
            raise UsageError("A network with a core needs a `carry` and `first`. Pass both, or use net.core=none.")
        leaf, spec = jax.tree.leaves(observation)[0], jax.tree.leaves(self._observation)[0]
        leading = leaf.shape[: leaf.ndim - len(spec.shape) - (self._views > 1)]
        views = jax.tree.map(lambda x, s: x.reshape(*leading, self._views, *s.shape), observation, self._observation)
        contexts = [] if context is None else [context]
        if self._identify:
            contexts.append(jnp.broadcast_to(jnp.eye(self._agents), (*leading, self._agents)))
        memory = {name: carry[name] for name in self._carry_shapes} if carry else {}
        starts = jnp.broadcast_to(first[..., None], leading) if memory and first is not None else None
        flags = starts, acting if memory else None

        def run(params: Tree, rows: Tree, memory: Carry, flags: Any) -> Output:
            shape = leading[:-1] if self.separate else leading
            views, contexts, hidden, noise = trees.merge_axes(rows, len(shape))
            starts, acting = jax.tree.map(lambda each: each.reshape(shape[0], -1), flags)
            output, captured = self._stack.apply(
                {"params": params},
                views,
                contexts,
                trees.merge_axes(memory, len(shape) - 1),
                starts,
                hidden,
                acting,
                noise,
                capture_intermediates=capture,
                mutable=["intermediates"],
            )
            layers = _layers(captured.get("intermediates", {}), math.prod(shape), self._views)
            return trees.split_axis(output._replace(layers=layers), shape)

        noise = jnp.broadcast_to(noise, (*leading, self.hidden_size)) if self._noisy and noise is not None else None
        rows = views, contexts, hidden, noise
        if not self.separate:
            return run(params, rows, memory, flags)
        agent = len(leading) - 1
        # `vmap` would hand NumPy arrays unconverted to the layers' custom derivatives, which `jit` then refuses.
        params = jax.tree.map(jnp.asarray, params)
        return jax.vmap(run, (0, agent, agent - 1, agent), agent)(params, rows, memory, flags)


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
