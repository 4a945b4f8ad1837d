"""Critics. An independent one sees an agent's own observation; a centralised one sees the global state."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.networks.network import Head, Network
from shoal.ops import normalisation
from shoal.settings import Config
from shoal.types import Carry, EnvSpec, TimeStep, Tree, Weights


class Critic:
    """Gives one value for each agent. A centralised critic gives them all in one pass."""

    def __init__(self, config: Config, spec: EnvSpec, centralised: bool, action_size: int = 0) -> None:
        self.centralised = centralised
        self._sees_state = centralised and spec.global_state is not None
        self._state_spec = spec.global_state if self._sees_state and config.algo.normalise_observations else None
        together = spec.num_agents if centralised else 1
        self.network = Network(
            config.critic,
            config.algo,
            [Head("head", together, 1.0)],
            spec.global_state if self._sees_state else spec.observation,
            agents=spec.num_agents // together,
            views=1 if self._sees_state else together,
            context=together * action_size,
        )

    def init_statistics(self) -> Weights:
        return {} if self._state_spec is None else {"state_statistics": normalisation.empty(self._state_spec)}

    def view(self, statistics: Weights, timestep: TimeStep) -> Tree:
        """What the critic sees of a batch of time steps."""
        if self._sees_state:
            seen = normalisation.standardise(timestep.global_state, statistics.get("state_statistics"))
        else:
            seen = normalisation.standardise(timestep.observation, statistics.get("statistics"))
        batch = timestep.alive.ndim - 1
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, batch), seen) if self.centralised else seen

    def value(
        self, params: Tree, view: Tree, carry: Carry, first: Array
    ) -> tuple[Float[Array, "time env agent"], Carry]:
        """V along sequences, and the carry after each step."""
        output = self.network.apply(params, view, None, carry, first)
        return output.heads["head"].reshape(*first.shape, -1), output.carry
