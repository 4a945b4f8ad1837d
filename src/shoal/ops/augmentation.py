"""Applies a user's function to each batch that a learner draws."""

from collections.abc import Callable

import jax
from jaxtyping import Array

from shoal.contracts.types import Tree
from shoal.ops import parallel
from shoal.support.errors import UsageError, located


def augmented(batch: Tree, transform: Callable[[Tree, Array], Tree], key: Array) -> Tree:
    """Applies an `algo.transform`, and checks that it keeps the batch's form.

    Args:
        batch: Any pytree of arrays.
        transform: A JAX function `(batch, key) -> batch`.
        key: The function's random key. If the batch is split over devices, each gets its own.

    Returns:
        The transformed batch, in the batch's own types.

    Example:
        >>> ops.augmented(jnp.arange(3), lambda batch, key: batch[::-1], key).tolist()
        [2, 1, 0]
    """
    key = jax.random.fold_in(key, parallel.device_index()) if parallel.device_count() > 1 else key
    try:
        return jax.tree.map(_same_form, batch, transform(batch, key))
    except Exception as error:
        raise UsageError(
            f"algo.transform must return sequences like those it is given, but failed with {located(error)}"
        ) from error


def _same_form(old: Array, new: Array) -> Array:
    if new.shape != old.shape:
        raise ValueError(f"an array of shape {old.shape} became {new.shape}")
    return new.astype(old.dtype)
