"""Cutting a rollout into minibatches."""

import jax
from jaxtyping import Array, Int

from shoal.contracts.types import Tree
from shoal.ops import kernels, parallel


def cut_sequences(rollout: Tree, length: int) -> Tree:
    """Cuts each environment's steps into consecutive pieces.

    Args:
        rollout: Arrays with axes `time env`.
        length: Steps in a piece. It must divide the time axis.

    Returns:
        The arrays with axes `time sequence`: first each environment's first piece, then the second, and so on.

    Example:
        >>> ops.cut_sequences(jnp.arange(4)[:, None], 2).T.tolist()
        [[0, 1], [2, 3]]
    """

    def pieces(leaf: Array) -> Array:
        return leaf.reshape(-1, length, *leaf.shape[1:]).swapaxes(0, 1).reshape(length, -1, *leaf.shape[2:])

    return jax.tree.map(pieces, rollout)


def shuffled_minibatches(key: Array, count: int, epochs: int, minibatches: int) -> Int[Array, "step index"]:
    """Indices for several passes over some data, in a new order for each pass and each device.

    Args:
        key: The random key for the order.
        count: How many items there are on this device. `minibatches` must divide it.
        epochs: How many passes.
        minibatches: Gradient steps in each pass.

    Returns:
        A row of indices for each gradient step.

    Example:
        >>> order = ops.shuffled_minibatches(key, 6, epochs=1, minibatches=2)
        >>> order.shape, sorted(order.ravel().tolist())
        ((2, 3), [0, 1, 2, 3, 4, 5])
    """
    noise = jax.random.bits(jax.random.fold_in(key, parallel.device_index()), (epochs, count))
    return kernels.sorting_order(noise).reshape(epochs * minibatches, -1)
