"""Every random stream derives from the seed and a purpose, so that no use of randomness can disturb another."""

import enum

import jax
import numpy as np
from jaxtyping import Array


class Purpose(enum.IntEnum):
    WEIGHTS = 0
    ALGORITHM = 1
    ENVIRONMENTS = 2
    ASK = 3
    TELL = 4
    EVALUATION = 5
    ABSOLUTE = 6


def base_keys(seed: int) -> np.ndarray:
    """One key for each purpose, indexed by it."""
    return np.stack([np.random.SeedSequence([seed, purpose]).generate_state(2) for purpose in Purpose])


def episode_seeds(seed: int, count: int, purpose: Purpose = Purpose.EVALUATION) -> np.ndarray:
    """A seed below 2^31 for each episode. Episode i's does not depend on `count`."""
    return np.random.SeedSequence([seed, purpose]).generate_state(count) >> 1


def from_seeds(seeds: np.ndarray) -> np.ndarray:
    """`jax.random.PRNGKey` of each seed."""
    return np.stack([np.zeros_like(seeds), seeds], -1).astype(np.uint32)


def each(key: Array, indices: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, indices)


def for_reset(episode: Array) -> Array:
    return jax.random.fold_in(episode, 0)


def for_action(episode: Array, time: Array) -> Array:
    return jax.random.fold_in(episode, 2 * time + 1)


def for_step(episode: Array, time: Array | int) -> Array:
    return jax.random.fold_in(episode, 2 * time + 2)
