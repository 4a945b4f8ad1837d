"""The pattern on the floor: blurred uniform noise, which each episode draws anew."""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.ndimage import gaussian_filter

from shoal.settings import NonNegative, Positive, Section

from .geometry import Vector

_EXTREME = 4.7
"""How many deviations from its mean the brightest and darkest places of a 250 mm floor lie."""
_TILE_PIXELS, _PIXELS_PER_BLUR = 256, 2.5
_WINDOW = np.arange(-3, 5)
"""The lattice points around a place that its blur reaches."""


class Floor(NamedTuple):
    """The random draws that make one episode's floor."""

    key: Array
    shift: Vector
    """How far the tile is shifted, in its pixels."""
    handedness: Array
    """1, or -1 where the pattern is mirrored in the x axis."""

    @classmethod
    def draw(cls, key: Array) -> "Floor":
        numbers = jax.random.uniform(key, (3,))
        return cls(key, Vector(*numbers[:2]) * _TILE_PIXELS, jnp.where(numbers[2] < 0.5, -1.0, 1.0))


class Sediment(Section):
    brightness: NonNegative = 60.0
    """Red photons from the floor's brightest place, before attenuation. The darkest gives none."""
    blur: Positive = 0.5
    """The deviation of the Gaussian that blurs the noise, in mm."""

    def at(self, floor: Floor, place: Vector, tiled: bool) -> Array:
        x, y = place.x / self.blur, floor.handedness * place.y / self.blur
        score = _from_tile(floor, x, y) if tiled else _from_lattice(floor, x, y)
        return self.brightness * jnp.clip(0.5 + score / (2 * _EXTREME), 0, 1)


def _from_lattice(floor: Floor, x: Array, y: Array) -> Array:
    """The pattern in standard units. Each point of an endless lattice has its own random number, from the key."""
    columns, rows = (jnp.floor(along)[..., None].astype(int) + _WINDOW for along in (x, y))

    def number(column: Array, row: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(floor.key, column * 2**16 + row), minval=-(3**0.5), maxval=3**0.5)

    noise = jnp.vectorize(number)(columns[..., None], rows[..., None, :])
    across, down = (jnp.exp(-((near - along[..., None]) ** 2) / 2) for near, along in ((columns, x), (rows, y)))
    return (across[..., None] * noise * down[..., None, :]).sum((-2, -1)) / np.sqrt(np.pi)


def _from_tile(floor: Floor, x: Array, y: Array) -> Array:
    """The pattern from one fixed, repeated tile, which an episode only shifts and turns over."""
    column, row = (
        jnp.floor(along * _PIXELS_PER_BLUR + shift).astype(int) & (_TILE_PIXELS - 1)
        for along, shift in ((x, floor.shift.x), (y, floor.shift.y))
    )
    return jnp.asarray(_tile()).at[column * _TILE_PIXELS + row].get(mode="promise_in_bounds")


@cache
def _tile() -> np.ndarray:
    noise = np.random.RandomState(0).uniform(size=(_TILE_PIXELS, _TILE_PIXELS))  # NumPy keeps this stream unchanged.
    blurred = gaussian_filter(noise, _PIXELS_PER_BLUR, mode="wrap")
    return np.float32((blurred - blurred.mean()) / blurred.std()).ravel()
