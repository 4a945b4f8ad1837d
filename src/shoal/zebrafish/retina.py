"""The fish's encoder."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_BYTE = 255
_TYPICAL_COUNT = 10.0
_SURROUNDS = 3
"""How many sectors estimate the background: so wide that a prey hardly raises one, yet they follow walls and dark."""
_SPOT_GAIN = 1.5


class Retina(nn.Module):
    """The fish's encoder: fixed filters, then one layer for both eyes. It needs `algo.normalise_observations=false`.

    A prey is a few photons above a noisy background, which a network is slow to find in raw counts. So each UV
    receptor reports how far it stands above its surround, in deviations of the photon noise. Every channel also
    reports its brightness in a few broad sectors, which is what walls, the dark and a predator change.

    Args:
        features: Units for each eye. `--layers encoder.ganglion` records their input, with axes `eye unit`.
        sectors: How many overlapping sectors each channel's brightness is pooled into. Spots are summed in twice as
            many, so that what is learnt of one receptor carries over to its neighbours.
        threshold: A receptor reports only what exceeds this many deviations.
        parent: Set by Flax.
        name: Set by Flax.

    Example:
        >>> seen = jax.tree.map(lambda leaf: leaf[0], shoal.make_env("zebrafish/hunt").reset(key)[1].observation)
        >>> seen |= {"uv": seen["uv"] / 255, "red": seen["red"] / 255}  # As a policy scales bytes.
        >>> shoal.zebrafish.Retina(features=8).init_with_output(key, seen)[0].shape
        (41,)
    """

    features: int = 32
    sectors: int = 7
    threshold: float = 1.75

    @nn.compact
    def __call__(self, observation: dict[str, Array]) -> Array:
        uv, red = _BYTE * observation["uv"], _BYTE * observation["red"]
        receptors = uv.shape[-1]
        surround = uv @ _pooling(_SURROUNDS, receptors) @ _sectors(_SURROUNDS, receptors)
        spots = _SPOT_GAIN * nn.relu((uv - surround) / jnp.sqrt(nn.relu(surround) + 1) - self.threshold)
        pool = _pooling(self.sectors, receptors)
        brightness = jnp.concatenate([uv @ pool, (red @ pool).reshape(len(red), -1)], -1)
        filtered = jnp.concatenate(
            [
                spots,
                spots @ _sectors(2 * self.sectors, receptors).T,
                jnp.sqrt(nn.relu(brightness) / _TYPICAL_COUNT) - 1,
            ],
            -1,
        )
        ganglion = nn.Dense(self.features, kernel_init=nn.initializers.orthogonal(2**0.5), name="ganglion")
        return jnp.concatenate(
            [nn.relu(ganglion(filtered)).ravel(), jnp.tanh(observation["body"]), observation["bout"]]
        )


def _sectors(count: int, receptors: int) -> np.ndarray:
    """Triangular weights with axes `sector receptor`, which sum to 1 at each receptor."""
    return np.maximum(1 - abs(np.linspace(0, count - 1, receptors) - np.arange(count)[:, None]), 0)


def _pooling(count: int, receptors: int) -> np.ndarray:
    """Weights with axes `receptor sector`, which give each sector's mean."""
    weights = _sectors(count, receptors).T
    return weights / np.maximum(weights.sum(0), 1e-6)
