"""Critics. An independent one sees an agent's own observation; a centralised one sees the global state."""

from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry, EnvSpec, TimeStep, Transition, Tree, Weights
from shoal.networks.architecture import Architecture
from shoal.networks.body import Head
from shoal.networks.network import CRITIC_DROPOUT
from shoal.networks.viewpoint import Viewpoint
from shoal.ops import kernels, normalisation, trees
from shoal.ops.sequences import Sequences


class _Critic:
    """Gives one value for each agent. A centralised critic gives them all in one pass."""

    def __init__(self, architecture: Architecture, spec: EnvSpec, centralised: bool, context: int) -> None:
        self.centralised, self._spec, self._viewpoint = centralised, spec, Viewpoint(architecture, spec, centralised)
        together = self._viewpoint.together
        self.network = self._viewpoint.network([Head("head", together)], together * context)

    def initial_carry(self) -> Carry:
        """What it remembers when an episode starts."""
        return self.network.initial_carry()


class StateValue(ABC):
    _any_unit: bool

    @abstractmethod
    def initial_carry(self) -> Carry: ...

    @abstractmethod
    def values(self, weights: Weights, timestep: TimeStep, carry: Carry, first: Array) -> tuple[Array, Carry]: ...

    def estimate(self, weights: Weights, steps: Transition, carry: Carry | None) -> tuple[Array, Carry]:
        """For recordings: V before each step, and the carry after the last. Without a carry, episodes start here.

        If the weights have the `return_moments` that scaled the rewards, V is put back in the reward's own units.
        """
        carry = trees.repeat(self.initial_carry(), steps.first.shape[1]) if carry is None else carry
        values, carries = self.values(weights, steps.before, carry, steps.first)
        if "return_moments" in weights:
            values *= normalisation.return_scale(weights["return_moments"], self._any_unit)
        return values, trees.take(carries, -1)


class VCritic(_Critic, StateValue):
    """The state value V. Its weights are `critic`, and it reads the policy's `statistics`, or `state_statistics`.

    Args:
        architecture: Its shape.
        spec: The environment's.
        centralised: It sees the global state, or else every agent's observation (Yu et al. 2022).

    Example:
        >>> critic = networks.VCritic(networks.Architecture(), spec)
        >>> critic.values(critic.init(key), steps.before, {}, steps.first)[0].shape
        (4, 2, 1)
    """

    def __init__(self, architecture: Architecture, spec: EnvSpec, centralised: bool = False) -> None:
        super().__init__(architecture, spec, centralised, context=int(spec.turns))
        self._any_unit = architecture.any_unit

    def init(self, key: Array) -> Weights:
        """New weights."""
        return {"critic": self.network.init(key)} | self._viewpoint.init_statistics()

    def values(
        self, weights: Weights, timestep: TimeStep, carry: Carry, first: Bool[Array, "time env"]
    ) -> tuple[Float[Array, "time env agent"], Carry]:
        """V along sequences that began from `carry`, and the carry after each step."""
        turn = None
        if self._spec.turns:  # The same board is worth more to the player whose move it is.
            turn = jnp.expand_dims(jnp.float32(timestep.acting), -2 if self.centralised else -1)
        view, context = self._viewpoint.view(weights, timestep), self._viewpoint.context(weights, timestep, turn)
        output = self.network.apply(weights["critic"], view, context, carry, first, dropout=weights.get(CRITIC_DROPOUT))
        return output.heads["head"].reshape(*first.shape, -1), output.carry


class QCritic(_Critic):
    """An ensemble of action values Q, for continuous actions scaled to [-1, 1]. Its weights are a tuple, `critics`.

    Args:
        architecture: The shape of each. A core remembers the earlier observations and actions.
        spec: The environment's.
        centralised: They see the global state and the joint action (Lowe et al. 2017).
        count: How many there are.

    Example:
        >>> critic = networks.QCritic(networks.Architecture(), spec, count=3)
        >>> critic.values(critic.init(key), steps.before, steps.action).shape
        (3, 4, 2, 1)
    """

    def __init__(self, architecture: Architecture, spec: EnvSpec, centralised: bool = False, count: int = 2) -> None:
        super().__init__(architecture, spec, centralised, context=spec.action.action_shape[0])
        self._count, self._valid = count, spec.full_mask

    def init(self, key: Array) -> Weights:
        """New weights, different for each of the ensemble."""
        stacked = jax.vmap(self.network.init)(jax.random.split(key, self._count))
        return {
            "critics": tuple(trees.take(stacked, index) for index in range(self._count))
        } | self._viewpoint.init_statistics()

    def values(
        self, weights: Weights, timestep: TimeStep, action: Float[Array, "*batch agent size"]
    ) -> Float[Array, "critic *batch agent"]:
        """Q of a batch. With a core, its time steps need their `history`."""
        history, now = timestep.history, timestep._replace(history=None)
        recalls = history is not None and self.network.architecture.core != "none"

        def value(params: Tree, key: Array | None) -> Array:
            if not recalls:
                return self._applied(params, weights, key, now, action)[0]

            def unroll(carry: Carry, steps: Sequences) -> Carry:
                return self._applied(params, weights, key, steps.before, steps.action, carry, steps.first)[1]

            start = trees.repeat(self.network.initial_carry(), history.first.shape[1])
            one_step = trees.take((now, action), None)
            return self._applied(params, weights, key, *one_step, *history.recall(unroll, start))[0][0]

        critics, key = list(weights["critics"]), weights.get(CRITIC_DROPOUT)
        keys = [None if key is None else jax.random.fold_in(key, index) for index in range(len(critics))]
        if kernels.on_cpu():
            return jnp.stack(list(map(value, critics, keys)))
        return jax.vmap(value)(trees.stack(critics), trees.stack(keys))

    def _applied(
        self, params: Tree, weights: Weights, key: Array | None, timestep: TimeStep, action: Array, *memory: Tree
    ) -> tuple[Array, Carry]:
        """One critic's values and carries. Padding and the actions of dead agents are hidden from it."""
        action = jnp.where(self._valid & timestep.alive[..., None], action, 0)
        own = action.reshape(*action.shape[:-2], 1, -1) if self.centralised else action
        context = self._viewpoint.context(weights, timestep, own)
        output = self.network.apply(params, self._viewpoint.view(weights, timestep), context, *memory, dropout=key)
        return output.heads["head"].reshape(action.shape[:-1]), output.carry

    def initial_carry(self) -> Carry:
        """What each of the ensemble remembers when an episode starts, by its number."""
        carry = self.network.initial_carry()
        return {str(index): carry for index in range(self._count)} if carry else {}

    def values_if(
        self, weights: Weights, timestep: TimeStep, taken: Array, instead: Array
    ) -> Float[Array, "critic batch agent"]:
        """Each agent's value if it alone had acted `instead`, while its teammates kept the actions `taken`."""
        agents = taken.shape[-2]
        if not self.centralised or agents == 1:
            return self.values(weights, timestep, instead)
        alone = jnp.eye(agents, dtype=bool)
        joint = jnp.where(alone[:, None, :, None], instead, taken)
        if timestep.history is None:
            values = self.values(weights, trees.repeat(timestep, agents), joint)
        else:  # The history is the same for all, and so is run through once.
            values = jax.vmap(lambda action: self.values(weights, timestep, action), out_axes=1)(joint)
        return jnp.where(alone[:, None], values, 0).sum(1)

    def estimate(self, weights: Weights, steps: Transition, carry: Carry | None) -> tuple[Array, Carry]:
        """For recordings: the lowest Q of each step's action, and the carry after the last step."""
        action = self._spec.action.to_unit(steps.action)
        carry = trees.repeat(self.initial_carry(), steps.first.shape[1]) if carry is None else carry
        if not carry:
            return self.values(weights, steps.before, action).min(0), {}
        each = {
            str(index): self._applied(params, weights, None, steps.before, action, carry[str(index)], steps.first)
            for index, params in enumerate(weights["critics"])
        }
        lowest = jnp.stack([values for values, _ in each.values()]).min(0)
        return lowest, {index: trees.take(carries, -1) for index, (_, carries) in each.items()}
