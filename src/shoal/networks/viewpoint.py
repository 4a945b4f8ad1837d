"""What a network sees if it only helps to train: an agent's own observation, or all that there is to see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.types import EnvSpec, TimeStep, Tree, Weights
from shoal.networks.architecture import Architecture
from shoal.networks.body import Head
from shoal.networks.network import Network
from shoal.ops import normalisation


@dataclass(frozen=True)
class Viewpoint:
    """The input of a critic or mixer. A `centralised` one has the global state, or else every agent's observation."""

    architecture: Architecture
    spec: EnvSpec
    centralised: bool

    @property
    def sees_state(self) -> bool:
        return self.centralised and self.spec.global_state is not None

    @property
    def privileged(self) -> bool:
        """Whether it has the global state beside the observation, of which that state may hold nothing."""
        return self.architecture.privileged and not self.centralised and self.spec.global_state is not None

    @property
    def together(self) -> int:
        """How many agents one pass of its networks serves."""
        return self.spec.num_agents if self.centralised else 1

    def network(self, heads: Sequence[Head], context: int = 0) -> Network:
        context += self.privileged * sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.spec.global_state))
        return Network(
            replace(self.architecture, inputs=()) if self.sees_state else self.architecture,
            heads,
            self.spec.global_state if self.sees_state else self.spec.observation,
            agents=self.spec.num_agents // self.together,
            views=1 if self.sees_state else self.together,
            context=context,
        )

    def init_statistics(self) -> Weights:
        kept = (self.sees_state or self.privileged) and self.architecture.normalise_observations
        return {"state_statistics": normalisation.empty_moments(self.spec.global_state)} if kept else {}

    def view(self, weights: Weights, timestep: TimeStep) -> Tree:
        """The input of its networks. A centralised one's has an axis for the one "agent" that sees everything."""
        if self.sees_state:
            values, specs, moments = timestep.global_state, self.spec.global_state, weights.get("state_statistics")
        else:
            values, specs, moments = timestep.observation, self.spec.observation, weights.get("statistics")
        seen = normalisation.standardise(values, specs, moments, self.architecture.any_unit)
        if not self.sees_state and self.together == 1:
            return seen
        axis = -1 if self.sees_state else -2
        return jax.tree.map(lambda leaf, spec: jnp.expand_dims(leaf, axis - len(spec.shape)), seen, specs)

    def context(self, weights: Weights, timestep: TimeStep, own: Array | None) -> Array | None:
        """The numbers that join the encoded view: a network's `own`, and any privileged state."""
        if not self.privileged:
            return own
        moments, any_unit = weights.get("state_statistics"), self.architecture.any_unit
        state = normalisation.standardise(timestep.global_state, self.spec.global_state, moments, any_unit)
        parts = [leaf.reshape(*timestep.alive.shape, -1) for leaf in jax.tree.leaves(state)]
        return jnp.concatenate(parts if own is None else [own, *parts], -1)
