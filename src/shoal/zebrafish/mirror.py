"""Training on mirrored episodes. Left and right are alike to a fish, so each is as real as its original."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal import TimeStep
from shoal.ops import trees

from .bouts import MIRROR


def mirrored(batch: Any, key: Array) -> Any:
    """Swaps left and right in a random half of the sequences. It is an `algo.transform`, for R2D2 and PPO.

    A memory cannot be mirrored, so each of those sequences starts from a blank one, as an episode does.

    Args:
        batch: `ops.Sequences` or a `PPOBatch`, from a zebrafish task.
        key: The random key that picks the sequences.

    Returns:
        The batch, with other observations and actions.

    Example:
        >>> settings = {"algo.transform": "shoal.zebrafish:mirrored"}
        >>> shoal.make_algorithm("r2d2", "zebrafish/hunt", settings).settings.transform
        'shoal.zebrafish:mirrored'
    """
    chosen = jnp.broadcast_to(jax.random.bernoulli(key, shape=batch.first.shape[1:]), batch.first.shape)
    actions = {name: jnp.asarray(MIRROR)[getattr(batch, name)] for name in ("action", "sample") if hasattr(batch, name)}
    image = {"before": _swapped(batch.before), "after": _swapped(batch.after), "first": batch.first.at[0].set(True)}
    return batch._replace(
        **{name: trees.select(chosen, value, getattr(batch, name)) for name, value in (image | actions).items()}
    )


def _swapped(timestep: TimeStep) -> TimeStep:
    seen = timestep.observation
    eyes = {"uv": jnp.flip(seen["uv"], -2), "red": jnp.flip(seen["red"], -3)}
    return timestep._replace(observation=seen | eyes | {"bout": seen["bout"][..., MIRROR]})
