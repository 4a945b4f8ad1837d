"""State values. An independent critic sees an agent's own observation; a centralised one sees the global state."""

from abc import ABC, abstractmethod

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.types import Carry, EnvSpec, TimeStep, Transition, Weights
from shoal.networks.architecture import Architecture
from shoal.networks.network import CRITIC_DROPOUT
from shoal.networks.viewpoint import Viewpoint
from shoal.ops import normalisation, trees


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


class VCritic(StateValue):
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
        self.centralised, self._spec, self._viewpoint = centralised, spec, Viewpoint(architecture, spec, centralised)
        self.network = self._viewpoint.critic_network(outputs=1, context=int(spec.turns))
        self._any_unit = architecture.any_unit

    def init(self, key: Array) -> Weights:
        """New weights."""
        return {"critic": self.network.init(key)} | self._viewpoint.init_statistics()

    def initial_carry(self) -> Carry:
        """What it remembers when an episode starts."""
        return self.network.initial_carry()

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
