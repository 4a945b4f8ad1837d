"""Critics. An independent one sees an agent's own observation; a centralised one sees the global state."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.types import Carry, EnvSpec, TimeStep, Tree, Weights
from shoal.networks.network import Head, Network
from shoal.ops import normalisation, trees
from shoal.settings.sections import Config


class Critic:
    """Gives one value for each agent. A centralised critic gives them all in one pass."""

    def __init__(self, config: Config, spec: EnvSpec, centralised: bool, action_size: int = 0) -> None:
        self.centralised, self._spec, self._any_unit = centralised, spec, config.conventions > 1
        self._sees_state = centralised and spec.global_state is not None
        self._state_spec = spec.global_state if self._sees_state and config.algo.normalise_observations else None
        together = spec.num_agents if centralised else 1
        self._adds_axis = self._sees_state or together > 1  # The one "agent" that sees everything.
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
            values, specs, moments = timestep.global_state, self._spec.global_state, statistics.get("state_statistics")
        else:
            values, specs, moments = timestep.observation, self._spec.observation, statistics.get("statistics")
        seen = normalisation.standardise(values, specs, moments, self._any_unit)
        batch = timestep.alive.ndim - 1
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, batch), seen) if self._adds_axis else seen

    def value(
        self, params: Tree, view: Tree, carry: Carry, first: Array
    ) -> tuple[Float[Array, "time env agent"], Carry]:
        """V along sequences, and the carry after each step."""
        output = self.network.apply(params, view, None, carry, first)
        return output.heads["head"].reshape(*first.shape, -1), output.carry


class QCritics(Critic):
    """Several action-value critics, whose parameters are a tuple. Actions lie in [-1, 1]."""

    def __init__(self, config: Config, spec: EnvSpec, centralised: bool, count: int) -> None:
        super().__init__(config, spec, centralised, action_size=spec.action.action_shape[0])
        self._count, self._real = count, spec.full_mask

    def init(self, key: Array) -> tuple[Tree, ...]:
        stacked = jax.vmap(self.network.init)(jax.random.split(key, self._count))
        return tuple(trees.take(stacked, index) for index in range(self._count))

    def values(
        self,
        params: tuple[Tree, ...],
        statistics: Weights,
        timestep: TimeStep,
        action: Float[Array, "*batch agent size"],
    ) -> Float[Array, "critic *batch agent"]:
        """Padding and the actions of dead agents are hidden from the critics."""
        action = jnp.where(self._real & timestep.alive[..., None], action, 0)
        context = action.reshape(*action.shape[:-2], 1, -1) if self.centralised else action
        view = self.view(statistics, timestep)
        return jnp.stack(
            [self.network.apply(own, view, context).heads["head"].reshape(action.shape[:-1]) for own in params]
        )

    def values_if(
        self, params: tuple[Tree, ...], statistics: Weights, timestep: TimeStep, taken: Array, instead: Array
    ) -> Float[Array, "critic batch agent"]:
        """Each agent's value if it alone had acted `instead`, while its teammates kept the actions `taken`."""
        agents = taken.shape[-2]
        if not self.centralised or agents == 1:
            return self.values(params, statistics, timestep, instead)
        alone = jnp.eye(agents, dtype=bool)
        joint = jnp.where(alone[:, None, :, None], instead, taken)
        values = self.values(params, statistics, trees.repeat(timestep, agents), joint)
        return jnp.where(alone[:, None], values, 0).sum(1)
