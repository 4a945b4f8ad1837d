"""What a network sees if it only helps to train: an agent's own observation, or all that there is to see."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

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
    def together(self) -> int:
        """How many agents one pass of its networks serves."""
        return self.spec.num_agents if self.centralised else 1

    def network(self, heads: Sequence[Head], context: int = 0) -> Network:
        return Network(
            self.architecture,
            heads,
            self.spec.global_state if self.sees_state else self.spec.observation,
            agents=self.spec.num_agents // self.together,
            views=1 if self.sees_state else self.together,
            context=context,
        )

    def init_statistics(self) -> Weights:
        kept = self.sees_state and self.architecture.normalise_observations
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
