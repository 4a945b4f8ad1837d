"""Action values for continuous actions. An independent critic sees one agent, and a centralised one the team."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.contracts.types import Carry, EnvSpec, Metrics, TimeStep, Transition, Tree, Weights
from shoal.networks.architecture import Architecture
from shoal.networks.body import Head
from shoal.networks.viewpoint import Viewpoint
from shoal.ops import kernels, returns, trees
from shoal.ops.histograms import Histogram
from shoal.support.errors import UsageError

_LEAP = 2
_LOWEST_LOGIT = -8
"""Lower ones would take long to rise again."""


class QCritic:
    """An ensemble of action values Q, for continuous actions scaled to [-1, 1]. Its weights are a tuple, `critics`.

    Args:
        architecture: The shape of each, without a core.
        spec: The environment's.
        centralised: They see the global state and the joint action (Lowe et al. 2017).
        count: How many there are.
        atoms: If not 0, each learns a histogram with that many, over the range that the weight `value_range`
            gives, as `ops.widen_value_range` keeps it. Values beyond it are learnt too, by squared error.

    Example:
        >>> critic = networks.QCritic(networks.Architecture(), spec, count=3)
        >>> critic.values(critic.init(key), steps.before, steps.action).shape
        (3, 4, 2, 1)
    """

    def __init__(
        self, architecture: Architecture, spec: EnvSpec, centralised: bool = False, count: int = 2, atoms: int = 0
    ) -> None:
        if atoms and not 16 <= atoms <= 1024:
            raise UsageError(f"A critic can have from 16 to 1,024 atoms, or 0 for no histogram, but not {atoms}.")
        self.centralised, self._spec, self._viewpoint = centralised, spec, Viewpoint(architecture, spec, centralised)
        together = self._viewpoint.together
        heads = [Head("head", together, 0), Head("atoms", together * atoms, 0.1)] if atoms else [Head("head", together)]
        self.network = self._viewpoint.network(heads, together * spec.action.action_shape[0])
        self._count, self._valid = count, spec.full_mask
        self._histogram = Histogram(atoms) if atoms else None

    def init(self, key: Array) -> Weights:
        """New weights, different for each of the ensemble."""
        stacked = jax.vmap(self.network.init)(jax.random.split(key, self._count))
        critics = tuple(trees.take(stacked, index) for index in range(self._count))
        ends = {"value_range": jnp.zeros(2)} if self._histogram else {}
        return {"critics": critics} | ends | self._viewpoint.init_statistics()

    def initial_carry(self) -> Carry:
        """What it remembers when an episode starts."""
        return self.network.initial_carry()

    def values(
        self, weights: Weights, timestep: TimeStep, action: Float[Array, "*batch agent size"]
    ) -> Float[Array, "critic *batch agent"]:
        """Q of a batch. Padding and the actions of dead agents are hidden from the critics."""
        if not (histogram := self._histogram):
            return self._each(lambda _, value: value, weights, timestep, action)
        centre, radius = _span(weights["value_range"])
        # The product comes last. XLA may compute a product and then a sum twice, once fused, and if the two round
        # differently, no critic equals their minimum, whose gradient is then 0 / 0.
        return (self._each(histogram.value, weights, timestep, action) + centre / radius) * radius

    def regression(
        self, weights: Weights, timestep: TimeStep, action: Array, target: Float[Array, "*batch agent"]
    ) -> tuple[Array, Metrics]:
        """A loss that draws each critic's Q toward `target`, and the metrics of `ops.critic_regression`."""
        if not (histogram := self._histogram):
            return returns.critic_regression(self.values(weights, timestep, action), target)
        centre, radius = _span(weights["value_range"])

        def fit(logits: Array, excess: Array) -> tuple[Array, Array]:
            loss = histogram.loss(logits, excess, (jax.lax.stop_gradient(target) - centre) / radius)
            return loss.mean(), histogram.value(logits, excess)

        losses, values = self._each(fit, weights, timestep, action)
        return losses.sum(), returns.critic_regression(centre + radius * values, target)[1]

    def moved(self, critics: Tree, old_range: Array, new_range: Array) -> Tree:
        """The parameters of critics that have atoms, for a wider `value_range`.

        The excess keeps its value in the reward's units. The histogram stretches with the range, unless that has leapt,
        as at a first prize. Stretching would then multiply every value, so all start again from the old range's centre.
        """
        assert self._histogram
        (old_centre, old_radius), (centre, radius) = _span(old_range), _span(new_range)
        leapt = radius > _LEAP * old_radius
        bell = jnp.maximum(self._histogram.bell_logits((old_centre - centre) / radius), _LOWEST_LOGIT)
        restarted = {"kernel": jnp.zeros(()), "bias": jnp.tile(bell, self._viewpoint.together)}
        return tuple(
            params
            | {"head": jax.tree.map(lambda leaf: leaf * (old_radius / radius), params["head"])}
            | {"atoms": {name: jnp.where(leapt, restarted[name], leaf) for name, leaf in params["atoms"].items()}}
            for params in critics
        )

    def _each(self, read: Callable[[Any, Array], Tree], weights: Weights, timestep: TimeStep, action: Array) -> Tree:
        """What `read` makes of each critic's logits, if it has atoms, and its plain output. They are stacked."""
        action = jnp.where(self._valid & timestep.alive[..., None], action, 0)
        context = action.reshape(*action.shape[:-2], 1, -1) if self.centralised else action
        view, shape = self._viewpoint.view(weights, timestep), action.shape[:-1]

        def one(params: Tree) -> Tree:
            heads = self.network.apply(params, view, context).heads
            return read(heads["atoms"].reshape(*shape, -1) if self._histogram else None, heads["head"].reshape(shape))

        if kernels.on_cpu():
            return trees.stack([one(params) for params in weights["critics"]])
        return jax.vmap(one)(trees.stack(list(weights["critics"])))

    def values_if(
        self, weights: Weights, timestep: TimeStep, taken: Array, instead: Array
    ) -> Float[Array, "critic batch agent"]:
        """Each agent's value if it alone had acted `instead`, while its teammates kept the actions `taken`."""
        agents = taken.shape[-2]
        if not self.centralised or agents == 1:
            return self.values(weights, timestep, instead)
        alone = jnp.eye(agents, dtype=bool)
        joint = jnp.where(alone[:, None, :, None], instead, taken)
        values = self.values(weights, trees.repeat(timestep, agents), joint)
        return jnp.where(alone[:, None], values, 0).sum(1)

    def estimate(self, weights: Weights, steps: Transition, carry: Carry | None) -> tuple[Array, Carry]:
        """For recordings: the lowest Q of each step's action. The carry stays empty."""
        return self.values(weights, steps.before, self._spec.action.to_unit(steps.action)).min(0), {}


def _span(value_range: Array) -> tuple[Array, Array]:
    """The centre and the radius of a histogram: `value_range` widened by a quarter, or [-1, 1] while that is empty."""
    low, high = jax.lax.stop_gradient(value_range)
    return (low + high) / 2, jnp.where(high > low, 1.25 * (high - low) / 2, 1)
