"""Action values, for continuous actions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.types import Carry, EnvSpec, Metrics, TimeStep, Transition, Tree, Weights
from shoal.networks.architecture import Architecture
from shoal.networks.network import CRITIC_DROPOUT
from shoal.networks.viewpoint import Viewpoint
from shoal.ops import kernels, returns, trees
from shoal.ops.categorical_values import CategoricalValues, value_unit
from shoal.ops.sequences import Sequences
from shoal.support.errors import UsageError

_MOST_ATOMS = 1024


class QCritic:
    """An ensemble of action values Q, for continuous actions scaled to [-1, 1]. Its weights are a tuple, `critics`.

    Args:
        architecture: The shape of each. A core remembers the earlier observations and actions.
        spec: The environment's.
        centralised: They see the global state and the joint action (Lowe et al. 2017).
        count: How many there are.
        atoms: With any, each learns its value as a distribution over that many (Farebrother et al. 2024). Their spacing
            follows a further weight, `largest_return`, which `ops.follow_largest_return` keeps.
        unit_weights: Whether `constrained` scales the weights into each hidden unit to length 1.

    Example:
        >>> critic = networks.QCritic(networks.Architecture(), spec, count=3)
        >>> critic.values(critic.init(key), steps.before, steps.action).shape
        (3, 4, 2, 1)
    """

    def __init__(
        self,
        architecture: Architecture,
        spec: EnvSpec,
        centralised: bool = False,
        count: int = 2,
        atoms: int = 0,
        unit_weights: bool = False,
    ) -> None:
        if atoms == 1 or atoms > _MOST_ATOMS:
            raise UsageError(f"A critic can have from 2 to {_MOST_ATOMS:,} atoms, or 0, but algo.atoms is {atoms:,}.")
        self.centralised, self._spec, self._viewpoint = centralised, spec, Viewpoint(architecture, spec, centralised)
        self.network = self._viewpoint.critic_network(atoms + 1, spec.action.action_shape[0], 0.1 if atoms else 1.0)
        self.atoms, self._categorical = atoms, CategoricalValues(atoms)
        self._count, self._unit_weights, self._valid = count, unit_weights, spec.full_mask

    def init(self, key: Array) -> Weights:
        """New weights, different for each of the ensemble."""
        stacked = jax.vmap(self.network.init)(jax.random.split(key, self._count))
        weights = {"critics": tuple(trees.take(stacked, index) for index in range(self._count))}
        return weights | self._viewpoint.init_statistics() | ({"largest_return": jnp.zeros(())} if self.atoms else {})

    def unit(self, weights: Weights) -> Float[Array, ""]:
        """How much reward stands for 1 in its networks' outputs."""
        return value_unit(weights["largest_return"]) if self.atoms else jnp.ones(())

    def values(
        self, weights: Weights, timestep: TimeStep, action: Float[Array, "*batch agent size"]
    ) -> Float[Array, "critic *batch agent"]:
        """Q of a batch, in the reward's units. With a core, its time steps need their `history`."""
        return self._values(weights, self._outputs(weights, timestep, action))

    def loss(self, weights: Weights, timestep: TimeStep, action: Array, target: Array) -> tuple[Array, Metrics]:
        """What `ops.critic_regression` gives for these values. With atoms, the loss is instead a cross-entropy."""
        outputs = self._outputs(weights, timestep, action)
        loss, metrics = returns.critic_regression(self._values(weights, outputs), target)
        if self.atoms:
            target = jax.lax.stop_gradient(target / self.unit(weights))
            loss = len(outputs) * self._categorical.loss(outputs, target).mean()
        return loss, metrics

    def constrained(self, critics: Tree) -> Tree:
        """The parameters, as they should be after a step. Weights that grew would make later steps count for less."""

        def scaled(name: str, layer: Tree) -> Tree:
            if not (self._unit_weights and name.startswith(("hidden_", "post_"))):
                return layer
            kernel = layer["kernel"]
            return layer | {"kernel": kernel * jax.lax.rsqrt((kernel**2).sum(-2, keepdims=True) + 1e-8)}

        return tuple({name: scaled(name, layer) for name, layer in params.items()} for params in critics)

    def _values(self, weights: Weights, outputs: Array) -> Array:
        if not self.atoms:
            return outputs
        # If XLA computed a value twice, with different rounding, a minimum over critics would have a NaN gradient.
        return jax.lax.optimization_barrier(self.unit(weights) * self._categorical.mean(outputs))

    def _outputs(self, weights: Weights, timestep: TimeStep, action: Array) -> Array:
        """Each critic's values, or with atoms its outputs along a last axis."""
        history, now = timestep.history, timestep._replace(history=None)
        recalls = history is not None and self.network.architecture.core != "none"

        def output(params: Tree, key: Array | None) -> Array:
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
            return jnp.stack(list(map(output, critics, keys)))
        return jax.vmap(output)(trees.stack(critics), trees.stack(keys))

    def _applied(
        self, params: Tree, weights: Weights, key: Array | None, timestep: TimeStep, action: Array, *memory: Tree
    ) -> tuple[Array, Carry]:
        """One critic's outputs and carries. Padding and the actions of dead agents are hidden from it."""
        action = jnp.where(self._valid & timestep.alive[..., None], action, 0)
        own = action.reshape(*action.shape[:-2], 1, -1) if self.centralised else action
        context = self._viewpoint.context(weights, timestep, own)
        output = self.network.apply(params, self._viewpoint.view(weights, timestep), context, *memory, dropout=key)
        return output.heads["head"].reshape(*action.shape[:-1], *[-1] * bool(self.atoms)), output.carry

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
        lowest = self._values(weights, jnp.stack([outputs for outputs, _ in each.values()])).min(0)
        return lowest, {index: trees.take(carries, -1) for index, (_, carries) in each.items()}
