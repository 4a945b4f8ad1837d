"""From a network's outputs to an action, whichever policy they belong to. Continuous actions are in [-1, 1]."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.spaces import ActionSpace, MultiDiscrete
from shoal.contracts.types import EnvSpec
from shoal.networks.body import Head
from shoal.ops import trees
from shoal.ops.distributions import Categorical, TanhNormal

Extras = dict[str, Array]
LOG_STD = "spread"
"""The stored name of the head that gives a continuous action's log deviation."""
_MAX_LOG_STD = 2.0


def action_head(spec: EnvSpec, gain: float) -> Head:
    """One output for each entry of the action mask: a logit, or the mean before the tanh."""
    return Head("head", spec.action.full_mask.size, gain)


def stochastic_heads(spec: EnvSpec, state_dependent_std: bool = False) -> list[Head]:
    head = action_head(spec, 0.01)
    if not spec.action.continuous:
        return [head]
    return [head, Head(LOG_STD, head.size, 0.01 if state_dependent_std else None)]


def distribution_of(
    space: ActionSpace, heads: dict[str, Array], mask: Array, min_log_std: float
) -> Categorical | TanhNormal:
    if space.continuous:
        return TanhNormal(heads["head"], jnp.clip(heads[LOG_STD], min_log_std, _MAX_LOG_STD), mask)
    return Categorical(heads["head"].reshape(mask.shape), mask, isinstance(space, MultiDiscrete))


def drawn(distribution: Categorical | TanhNormal, key: Array, greedy: bool) -> tuple[Array, Extras]:
    sample = distribution.mode() if greedy else distribution.sample(key)
    extras = {"sample": sample, "log_prob": distribution.log_prob(sample)}
    if isinstance(distribution, Categorical):
        return sample, extras | {"logits": distribution.logits}
    return jnp.tanh(sample), extras | {"action_mean": distribution.mean, "action_std": jnp.exp(distribution.log_std)}


def explored(space: ActionSpace, action: Array, mask: Array, key: Array, epsilon: Array) -> Array:
    """Each agent takes a uniformly random legal action with that chance. `key` may be the one that chose `action`."""
    coin, draw = jax.random.split(jax.random.fold_in(key, 1))
    if space.continuous:
        uniform = jax.random.uniform(draw, action.shape, minval=-1)
    else:
        uniform = Categorical(jnp.zeros(mask.shape), mask).sample(draw)
    return trees.select(jax.random.uniform(coin, (len(action),)) < epsilon, uniform, action)
