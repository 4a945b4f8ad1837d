"""The walls, the light and the salt."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array
from pydantic import Field

from shoal import UsageError
from shoal.settings import Fraction, NonNegative, Positive, Section

from .geometry import TINY, Vector


class Arena(Section):
    size: Positive = 250.0
    """The side of the walled square, in mm."""
    margin: NonNegative = 4.2
    """Fish and prey start at least this far from the walls, in mm."""
    dark_share: Fraction = 0.3
    """The share of the arena that the dark strip covers, from the wall of lowest x."""
    dark_light: Fraction = 0.1
    """The light in the dark strip, where the rest of the arena has 1."""
    dark_edge: Annotated[Positive, Field(ge=0.01)] = 2.0
    """The width over which the dark strip fades linearly into the light, in mm."""
    attenuation: Annotated[Positive, Field(le=1000)] = 10.0
    """Light falls by a factor of e over this distance, in mm."""
    sight: Positive = 69.0
    """The farthest that a fish can see, in mm."""
    salt: bool = True
    """Whether each episode has a source of salt, at a random place."""
    salt_range: Positive = 50.0
    """The salt's concentration is 1 at its source, and falls by a factor of e over this distance, in mm."""

    def check(self) -> None:
        if self.size <= 2 * self.margin:
            raise UsageError(
                f"env.arena.size={self.size:g} leaves no place to start that is env.arena.margin={self.margin:g} from "
                "every wall. Raise the size, or lower the margin."
            )

    @property
    def half(self) -> float:
        return self.size / 2

    @property
    def dark_until(self) -> float:
        """The x coordinate of the middle of the dark strip's edge."""
        return self.size * self.dark_share - self.half

    def random_places(self, key: Array, count: int) -> Vector:
        return Vector(*jax.random.uniform(key, (2, count), minval=-1)) * (self.half - self.margin)

    def clearance(self, place: Vector) -> Array:
        """The distance to the nearest wall, which is negative outside."""
        return self.half - jnp.maximum(abs(place.x), abs(place.y))

    def room(self, place: Vector, motion: Vector, radius: float = 0.0) -> Array:
        """How many times `motion` fits between a body of that radius and the wall ahead of it."""

        def along_one_axis(start: Array, move: Array) -> Array:
            return jnp.maximum(self.half - radius - jnp.sign(move) * start, 0) / jnp.maximum(abs(move), TINY)

        return jnp.minimum(along_one_axis(place.x, motion.x), along_one_axis(place.y, motion.y))

    def light(self, x: Array) -> Array:
        if self.dark_share in (0, 1):
            return jnp.full_like(x, self.dark_light if self.dark_share else 1)
        return self.dark_light + (1 - self.dark_light) * jnp.clip((x - self.dark_until) / self.dark_edge + 0.5, 0, 1)

    def in_light(self, x: Array) -> Array:
        return x >= self.dark_until

    def transmitted(self, distance: Array) -> Array:
        return jnp.where(distance <= self.sight, jnp.exp(-distance / self.attenuation), 0)

    def lit_length(self, origin: Vector, ray: Vector) -> Array:
        """The integral of light times attenuation along a unit `ray`, up to the wall or the limit of sight.

        By parts, it is a term for each end, and one for the stretch that crosses the strip's edge. They nearly
        cancel, which is why the edge's width and the attenuation are bounded.
        """
        scale, length = self.attenuation, jnp.minimum(self.room(origin, ray), self.sight)
        ends = self.light(origin.x) - self.light(origin.x + length * ray.x) * jnp.exp(-length / scale)
        if self.dark_share in (0, 1):
            return scale * ends
        across = jnp.where(abs(ray.x) > TINY, ray.x, TINY)
        to_dark, to_light = (
            jnp.clip((self.dark_until + side * self.dark_edge / 2 - origin.x) / across, 0, length) for side in (-1, 1)
        )
        slope = (1 - self.dark_light) / self.dark_edge * abs(ray.x)
        return scale * (ends + scale * slope * (jnp.exp(-to_dark / scale) - jnp.exp(-to_light / scale)))

    def salt_at(self, place: Vector, source: Vector) -> Array:
        return jnp.exp(-(place - source).length / self.salt_range) * self.salt
