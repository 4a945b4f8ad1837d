"""The fish's encoder."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_BYTE = 255
_TYPICAL_COUNT = 10.0


class Retina(nn.Module):
    """One layer that both eyes share, after fixed filters. Use it with `algo.normalise_observations=false`.

    A prey is a few photons above a noisy background, which a network is slow to find in raw counts. So each UV
    receptor reports how far it stands above its surround, in deviations of the photon noise. Every channel also
    reports its brightness in a few broad sectors, which is what walls, the dark and a predator change.

    Args:
        features: Units for each eye. `--layers encoder.ganglion` records their input, with axes `eye unit`.
        sectors: How many overlapping sectors each channel is pooled into.
        threshold: A receptor reports only what exceeds this many deviations.
        parent: Set by Flax.
        name: Likewise.

    Example:
        >>> seen = jax.tree.map(lambda leaf: leaf[0], shoal.make_env("zebrafish/hunt").reset(key)[1].observation)
        >>> seen |= {"uv": seen["uv"] / 255, "red": seen["red"] / 255}  # As a policy scales bytes.
        >>> shoal.zebrafish.Retina(features=8).init_with_output(key, seen)[0].shape
        (41,)
    """

    features: int = 32
    sectors: int = 7
    threshold: float = 1.0

    @nn.compact
    def __call__(self, observation: dict[str, Array]) -> Array:
        uv, red = _BYTE * observation["uv"], _BYTE * observation["red"]
        spread = _sectors(self.sectors, uv.shape[-1])
        pool = spread.T / np.maximum(spread.sum(1), 1e-6)
        surround = (uv @ pool) @ spread
        spots = nn.relu((uv - surround) / jnp.sqrt(nn.relu(surround) + 1) - self.threshold)
        brightness = jnp.concatenate([uv @ pool, (red @ pool).reshape(len(red), -1)], -1)
        filtered = jnp.concatenate([spots, jnp.sqrt(nn.relu(brightness) / _TYPICAL_COUNT) - 1], -1)
        ganglion = nn.Dense(self.features, kernel_init=nn.initializers.orthogonal(2**0.5), name="ganglion")
        return jnp.concatenate(
            [nn.relu(ganglion(filtered)).ravel(), jnp.tanh(observation["body"]), observation["bout"]]
        )


def _sectors(count: int, receptors: int) -> np.ndarray:
    """Triangular weights with axes `sector receptor`, which sum to 1 at each receptor."""
    return np.maximum(1 - abs(np.linspace(0, count - 1, receptors) - np.arange(count)[:, None]), 0)
