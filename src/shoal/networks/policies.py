"""Policies: a network, its observation statistics, and a way to turn its outputs into an action."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.spaces import Discrete, Mixed
from shoal.contracts.types import Carry, Control, EnvSpec, TimeStep, Transition, Tree, Weights
from shoal.networks import observations
from shoal.networks.actions import (
    Extras,
    action_head,
    distribution_of,
    drawn,
    explored,
    logits_and_means,
    stochastic_heads,
)
from shoal.networks.architecture import Architecture
from shoal.networks.body import Head, Output
from shoal.networks.network import DROPOUT, Network
from shoal.ops import trees
from shoal.ops.distributions import Categorical, Distribution
from shoal.ops.sequences import Sequences
from shoal.settings.sections import Config
from shoal.support.errors import UsageError

CORE_NOISE = "core_noise"
"""The extra that holds a noisy core's draws, so that a learner can repeat the step."""


class NetworkPolicy(ABC):
    """A `Policy` made of one `Network`. Subclass it with `choose`, and it can be explored with, silenced and recorded.

    Its weights are `actor`, and `statistics` if observations are normalised.

    Args:
        config: An `Architecture`, or a run's settings to take one from.
        spec: The environment's.
        heads: The network's outputs.
        context: How many numbers `context` gives for each agent.

    Example:
        >>> class Clipped(networks.NetworkPolicy):
        ...     def choose(self, heads, mask, key, noise):
        ...         return heads["push"].clip(-1, 1), {}
        >>> policy = Clipped(networks.Architecture(), spec, [networks.Head("push", 1)])
        >>> policy.act(policy.init(key), {}, timestep, key, shoal.Control())[1].shape
        (1, 1)
    """

    def __init__(self, config: Architecture | Config, spec: EnvSpec, heads: Sequence[Head], context: int = 0) -> None:
        self.spec, self.architecture = spec, config if isinstance(config, Architecture) else Architecture.of(config)
        self.network = Network(self.architecture, heads, spec.observation, spec.num_agents, context=context)

    def init(self, key: Array) -> Weights:
        """New weights."""
        return {"actor": self.network.init(key)} | observations.init_statistics(self.architecture, self.spec)

    def initial_carry(self) -> Carry:
        """What the team remembers when an episode starts."""
        return self.network.initial_carry()

    def forward(
        self,
        weights: Weights,
        timestep: TimeStep,
        carry: Carry | None = None,
        first: Array | None = None,
        context: Array | None = None,
        noise: Array | float | None = None,
    ) -> Output:
        """The network's outputs for a batch. If it is recurrent, the batch is a sequence with time leading.

        Time steps that have a `history` need no carry. A noisy core needs `noise`.
        The steps' `extras.get("core_noise")` gives the outputs that they had.
        An encoder's dropout applies if the weights hold `dropout`: a key, or the steps' extra of that name.
        """
        if carry is None and timestep.history is not None:
            if context is not None or noise is not None:
                raise UsageError("A time step's `history` holds no `context` or `noise` for its earlier steps.")
            return self._replayed(weights, timestep)
        inputs = self._input(weights, timestep), context, carry, first
        options: Any = {"acting": self._acting(timestep), "noise": noise, "dropout": weights.get(DROPOUT)}
        return self.network.apply(weights["actor"], *inputs, **options)

    def _replayed(self, weights: Weights, timestep: TimeStep) -> Output:
        """The outputs for time steps that bring their `history`."""
        history, now = timestep.history, timestep._replace(history=None)
        if not history.burn_in.carry:
            return self.forward(weights, now)

        def unroll(carry: Carry, steps: Sequences) -> Carry:
            return self.forward(weights, steps.before, carry, steps.first).carry

        return trees.take(
            self.forward(weights, trees.take(now, None), *history.recall(unroll, history.burn_in.carry)), 0
        )

    def _acting(self, timestep: TimeStep) -> Array | None:
        return timestep.acting if self.spec.turns else None

    def _input(self, weights: Weights, timestep: TimeStep) -> Tree:
        return observations.standardised(self.architecture, self.spec, weights, timestep)

    def forward_step(
        self,
        weights: Weights,
        carry: Carry,
        timestep: TimeStep,
        hidden: Array | None = None,
        capture: bool = False,
        noise: Array | float | None = 0.0,
    ) -> Output:
        """The network's outputs for one step of one environment. The other arguments are `Network.apply`'s."""
        inputs = self._input(weights, timestep), self.context(carry, timestep), self._acting(timestep), hidden
        (observation, context, acting, hidden), first = trees.take(inputs, None), jnp.zeros(1, bool)
        output = self.network.apply(
            weights["actor"],
            observation,
            context,
            carry,
            first,
            hidden=hidden,
            capture=capture,
            acting=acting,
            noise=noise,
            dropout=trees.take(weights.get(DROPOUT), None),
        )
        return trees.take(output, 0)

    def act(
        self, weights: Weights, carry: Carry, timestep: TimeStep, key: Array, control: Control
    ) -> tuple[Carry, Array, Extras]:
        """One step of one environment: the next carry, the action in the environment's units, and named extras."""
        noise = self.network.draw_noise(jax.random.fold_in(key, 2))
        noise = None if noise is None else noise * (control.quiet is None)
        dropout = self.network.draw_dropout(key, control)
        weights = weights | dropout
        output = self.forward_step(weights, carry, timestep, noise=noise)
        if control.intervene is not None:
            # An intervention sees the whole team at once, so it comes between two passes. XLA keeps half of each.
            edited = control.intervene(output.carry or {"hidden": output.hidden})
            output = self.forward_step(weights, carry, timestep, edited["hidden"])._replace(
                carry=output.carry and edited
            )
        action, extras = self.choose(output.heads, timestep.action_mask, key, control.noise)
        if control.epsilon is not None:
            key = key if control.seed is None else jax.random.PRNGKey(control.seed)
            action = explored(self.spec.action, action, timestep.action_mask, key, control.epsilon)
        action = self.spec.action.from_unit(action)
        extras = extras if noise is None else extras | {CORE_NOISE: noise}
        return (
            self.remember(output.carry, action),
            action,
            {"hidden": output.hidden, **output.carry, **extras, **dropout},
        )

    def recorded_layers(self, weights: Weights, step: Transition) -> dict[str, Any]:
        """The output of each of its layers, at one recorded step."""
        hidden = step.extras.get("hidden")
        own = None if hidden is None else hidden[:, : self.network.hidden_size]  # Another team's may be wider.
        return self.forward_step(weights, step.carry, step.before, own, capture=True).layers

    @abstractmethod
    def choose(self, heads: dict[str, Array], mask: Array, key: Array, noise: Array | None) -> tuple[Array, Extras]:
        """An action, in [-1, 1] if it is continuous, and named extras to record. `noise` is the `Control`'s."""

    def context(self, carry: Carry, timestep: TimeStep) -> Array | None:
        """Inputs other than the observation."""
        return None

    def remember(self, carry: Carry, action: Array) -> Carry:
        """The carry, once `action` has been taken."""
        return carry


class StochasticPolicy(NetworkPolicy):
    """A masked categorical distribution, a tanh-Normal for continuous actions, or both for mixed ones.

    Among its extras are `sample`, which `log_prob` of its distribution takes, and that sample's `log_prob`.

    Args:
        config: An `Architecture`, or a run's settings to take one from.
        spec: The environment's.
        state_dependent_std: The deviation of a continuous action is an output, as in SAC, rather than a parameter.

    Example:
        >>> policy = shoal.StochasticPolicy(networks.Architecture(), spec)
        >>> heads = policy.forward(policy.init(key), steps.before).heads
        >>> policy.distribution(heads, steps.before.action_mask).entropy().shape
        (4, 2, 1)
    """

    def __init__(self, config: Architecture | Config, spec: EnvSpec, state_dependent_std: bool = False) -> None:
        super().__init__(config, spec, stochastic_heads(spec, state_dependent_std))

    def distribution(self, heads: dict[str, Array], mask: Array) -> Distribution:
        """The distribution over actions, from the outputs of `forward` and the action mask."""
        return distribution_of(self.spec.action, heads, mask, self.architecture.min_log_std)

    def choose(self, heads: dict[str, Array], mask: Array, key: Array, noise: Array | None) -> tuple[Array, Extras]:
        return drawn(self.distribution(heads, mask), key, greedy=noise is None)


class DeterministicPolicy(NetworkPolicy):
    """The tanh of its output `head`, or the legal choice with the largest one.

    Args:
        config: An `Architecture`, or a run's settings to take one from.
        spec: The environment's.

    Example:
        >>> policy = shoal.DeterministicPolicy(networks.Architecture(), spec)
        >>> carry, action, extras = policy.act(policy.init(key), {}, timestep, key, shoal.Control(noise=0.1))
        >>> action.shape, extras["hidden"].shape
        ((1, 1), (1, 64))
    """

    def __init__(self, config: Architecture | Config, spec: EnvSpec) -> None:
        super().__init__(config, spec, [action_head(spec, 0.01)])

    def choose(self, heads: dict[str, Array], mask: Array, key: Array, noise: Array | None) -> tuple[Array, Extras]:
        space = self.spec.action
        if isinstance(space, Mixed):
            logits, means = logits_and_means(space, heads["head"])
            action = space.join(Categorical(logits, space.choices_in(mask)).mode(), _squashed(means, key, noise))
            return action, {"logits": logits, "action_mean": means}
        output = heads["head"].reshape(mask.shape)
        if not space.continuous:
            return Categorical(output, mask).mode(), {"logits": output}
        return _squashed(output, key, noise), {"action_mean": output}


def _squashed(means: Array, key: Array, noise: Array | None) -> Array:
    action = jnp.tanh(means)
    return action if noise is None else jnp.clip(action + noise * jax.random.normal(key, action.shape), -1, 1)


class QPolicy(NetworkPolicy):
    """The legal action of highest value.

    Args:
        config: An `Architecture`, or a run's settings to take one from.
        spec: The environment's, with `Discrete` actions.
        feedback: The network also sees the previous action, which the carry holds, and the previous reward.
        duelling: The head is a value and an advantage for each action (Wang et al. 2016).
        unscale: From the network's units to the reward's, in which the extra `q_values` is given.

    Example:
        >>> policy = networks.QPolicy(networks.Architecture(), dataclasses.replace(spec, action=shoal.Discrete(5)))
        >>> policy.q_values(policy.forward(policy.init(key), steps.before).heads, jnp.ones(5, bool)).shape
        (4, 2, 1, 5)
    """

    def __init__(
        self,
        config: Architecture | Config,
        spec: EnvSpec,
        feedback: bool = False,
        duelling: bool = True,
        unscale: Callable[[Array], Array] | None = None,
    ) -> None:
        if not isinstance(spec.action, Discrete):
            raise UsageError(f"QPolicy needs Discrete actions, not {type(spec.action).__name__}.")
        self._feedback, self._unscale, self._choices = feedback, unscale, spec.action.full_mask.size
        heads = [action_head(spec, 0.1), *[Head("value", 1, 0.1)] * duelling]
        super().__init__(config, spec, heads, feedback * (self._choices + 1))

    def initial_carry(self) -> Carry:
        no_action = {"previous_action": jnp.zeros((self.spec.num_agents, self._choices))} if self._feedback else {}
        return super().initial_carry() | no_action

    def remember(self, carry: Carry, action: Array) -> Carry:
        return carry | {"previous_action": jax.nn.one_hot(action, self._choices)} if self._feedback else carry

    def context(self, carry: Carry, timestep: TimeStep) -> Array | None:
        if not self._feedback:
            return None
        return jnp.concatenate([carry["previous_action"], jnp.tanh(timestep.reward)[..., None]], -1)

    def contexts(self, carry: Carry, first: Array, timesteps: TimeStep, actions: Array) -> Array | None:
        """The context at each step of sequences that began from `carry`."""
        if not self._feedback:
            return None
        previous = jnp.concatenate([carry["previous_action"][None], jax.nn.one_hot(actions[:-1], self._choices)])
        return self.context({"previous_action": jnp.where(trees.align(first, previous), 0, previous)}, timesteps)

    def q_values(self, heads: dict[str, Array], mask: Array) -> Array:
        """Each action's value, from the outputs of `forward`. A duelling head gives V + A - the mean legal A."""
        if "value" not in heads:
            return heads["head"]
        legal = jnp.maximum(mask.sum(-1, keepdims=True), 1)
        legal_mean = jnp.where(mask, heads["head"], 0).sum(-1, keepdims=True) / legal
        return heads["value"] + heads["head"] - legal_mean

    def q_values_after(self, weights: Weights, carry: Carry, action: Array, after: TimeStep) -> Array:
        """Each action's value at time steps that followed `action` in the same episode, whose `carry` is given.

        A noisy core takes this one step without its noise.
        """
        carry = self.remember(carry, action)
        one_step, context = trees.take((after, self.context(carry, after)), None)
        heads = self.forward(weights, one_step, carry, jnp.zeros((1, len(action)), bool), context, noise=0.0).heads
        return self.q_values(heads, after.action_mask)[0]

    def choose(self, heads: dict[str, Array], mask: Array, key: Array, noise: Array | None) -> tuple[Array, Extras]:
        if noise is not None:
            raise UsageError(
                "QPolicy takes no noise. Explore with Control(epsilon=...), and set `deterministic = True`."
            )
        q_values = self.q_values(heads, mask)
        return Categorical(q_values, mask).mode(), {"q_values": self._unscale(q_values) if self._unscale else q_values}
