"""Two fixed, one-dimensional retinas. Each counts ultraviolet photons from the water, and red ones from the floor.

An eye's angles run from its nasal edge to its temporal one, and are positive toward its own side. So the left eye's
view of a scene is the right eye's view of its mirror image.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import Field
from scipy.special import expit

from shoal import UsageError
from shoal.settings import NonNegative, Positive, Section

from .arena import Arena
from .body import Fish
from .geometry import Vector, unit

SIDES = np.array([1.0, -1.0])
"""The sign of an angle toward each eye's own side: left, then right."""
_MILLIRADIANS = 1000


class Discs(NamedTuple):
    """Round things that each fish may see, with axes `fish disc`."""

    centre: Vector
    radius: float
    present: Bool[Array, "fish disc"]


class Gaze(NamedTuple):
    """Where the eyes are, with axes `fish eye`."""

    origin: Vector
    forward: Vector

    def rays(self, degrees: np.ndarray) -> Vector:
        """Unit vectors from each eye at those angles, which make a further axis."""
        angles = np.radians(np.outer(SIDES, degrees), dtype=np.float32)
        return self.forward[..., None].turned(Vector(np.cos(angles), np.sin(angles)))

    def offsets(self, discs: Discs) -> Vector:
        """The vector from each eye to each disc's centre, with axes `fish eye disc`."""
        return discs.centre[:, None] - self.origin[..., None]


class Eyes(Section):
    offset: NonNegative = 0.25
    """The distance from the midline to each eye, in mm."""
    field: Annotated[Positive, Field(le=270)] = 163.0
    """Each eye's field of view, in degrees."""
    vergence: float = 77.0
    """Each eye is turned forward from the side by half of this many degrees."""
    receptor_width: Positive = 0.76
    """The width of a receptor's field, in degrees."""
    fine_spacing: Annotated[Positive, Field(ge=0.1)] = 2.3
    """The degrees between UV receptors at the nasal edge. Red ones are as many, and evenly spaced."""
    coarse_spacing: Annotated[Positive, Field(ge=0.1)] = 5.7
    """The degrees between UV receptors at the temporal edge."""
    fine_zone: NonNegative = 60.0
    """The midpoint of the sigmoid from the fine spacing to the coarse, in degrees from the nasal edge."""
    steepness: NonNegative = 5.0
    """The steepness of the sigmoid from the fine spacing to the coarse, per radian."""
    background: NonNegative = 1.0
    """UV photons for each mm of lit, attenuated ray."""
    prey_brightness: NonNegative = 1.2
    """UV photons for each milliradian by which a prey overlaps a receptor, before light and attenuation."""
    rings: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=8)] = (6.0, 18.7)
    """The radii on the floor at which the red channels look, in mm."""
    noise: bool = True
    """Draw Poisson counts. If false, each count is its mean, rounded down."""
    interpolate: bool = False
    """Interpolate every channel over the UV receptors' span, at half the fine spacing, as Simfish does."""
    uv: bool = True
    """Whether the eyes see UV. If false, that channel is blank."""
    red: bool = True
    """Whether the eyes see red. If false, those channels are blank."""

    def check(self) -> None:
        if len(set(self.rings)) < len(self.rings):
            raise UsageError("env.eyes.rings has the same radius twice. Give each once.")
        if len(self.uv_angles) < 2:
            raise UsageError(f"env.eyes.field={self.field:g} holds only one receptor. Widen it, or lower the spacings.")
        if self.uv_angles[0] < -180 or self.red_angles[-1] > 180:
            raise UsageError(
                f"env.eyes.field={self.field:g} and env.eyes.vergence={self.vergence:g} make each eye look from "
                f"{self.uv_angles[0]:g} to {self.red_angles[-1]:g} degrees. Keep that within -180 to 180."
            )

    @property
    def uv_angles(self) -> np.ndarray:
        """The direction in which each UV receptor looks, in degrees."""
        places = [0.0]
        while places[-1] <= self.field:
            outward = expit(self.steepness * math.radians(places[-1] - self.fine_zone))
            places.append(places[-1] + self.fine_spacing + (self.coarse_spacing - self.fine_spacing) * outward)
        return np.array(places[:-1]) + 90 - (self.field + self.vergence) / 2

    @property
    def red_angles(self) -> np.ndarray:
        return self.uv_angles[0] + np.linspace(0, self.field, len(self.uv_angles))

    def given_at(self, receptors: np.ndarray) -> np.ndarray:
        """The angles at which the observation holds the counts of those receptors."""
        step = self.fine_spacing / 2
        return np.arange(self.uv_angles[0], self.uv_angles[-1] + step, step) if self.interpolate else receptors

    def gaze(self, fish: Fish) -> Gaze:
        forward = unit(fish.heading)[..., None]
        return Gaze(fish.position[..., None] + forward.left * (self.offset * SIDES), forward)

    def mean_uv(self, gaze: Gaze, prey: Discs, arena: Arena) -> Float[Array, "fish eye receptor"]:
        """Mean UV counts: what the water scatters along each ray, and what the prey add. Nothing hides anything."""
        water = self.background * arena.lit_length(gaze.origin[..., None], gaze.rays(self.uv_angles))
        offset = gaze.offsets(prey)
        distance, angle = offset.length, SIDES[:, None] * gaze.forward[..., None].angle_to(offset)
        half_width = jnp.arctan2(prey.radius, distance)
        brightness = (prey.present * arena.light(prey.centre.x))[:, None] * arena.transmitted(distance)
        nasal, temporal = (np.float32(np.radians(self.uv_angles + side * self.receptor_width / 2)) for side in (-1, 1))
        overlap = jnp.minimum((angle + half_width)[..., None], temporal)
        overlap -= jnp.maximum((angle - half_width)[..., None], nasal)
        bins = jnp.where(overlap > 0, _MILLIRADIANS * overlap + 1, 0)  # Simfish counts the bins at both ends.
        return (water + self.prey_brightness * (bins * brightness[..., None]).sum(2)) * self.uv

    def mean_red(
        self, gaze: Gaze, bodies: list[Discs], sediment: Callable[[Vector], Array], arena: Arena
    ) -> Float[Array, "fish eye ring receptor"]:
        """Mean red counts: the lit floor on each ring, apart from what bodies hide."""
        rays, rings = gaze.rays(self.red_angles), jnp.array(self.rings)[:, None]
        places = gaze.origin[..., None, None] + rays[..., None, :] * rings
        seen = (arena.clearance(places) >= 0) & self.red
        for discs in bodies:
            seen &= _nearest_edge(gaze, rays, discs)[..., None, :] >= rings
        return jnp.where(seen, sediment(places) * arena.light(places.x) * arena.transmitted(rings), 0)

    def as_bytes(self, counts: Array, receptors: np.ndarray) -> Array:
        if self.interpolate:
            place = np.interp(self.given_at(receptors), receptors, np.arange(len(receptors)))
            lower, upper = counts[..., np.floor(place).astype(int)], counts[..., np.ceil(place).astype(int)]
            counts = lower + (upper - lower) * np.float32(place % 1)
        return jnp.clip(counts, 0, 255).astype(jnp.uint8)


def _nearest_edge(gaze: Gaze, rays: Vector, discs: Discs) -> Float[Array, "fish eye receptor"]:
    """The distance to the near edge of the nearest disc whose angular extent holds each ray, or infinity."""
    offset, rays = gaze.offsets(discs)[..., None], rays[..., None, :]
    edge = offset.length - discs.radius
    covers = (edge < 0) | ((rays.dot(offset) > 0) & (abs(rays.cross(offset)) <= discs.radius))
    return jnp.where(covers & discs.present[:, None, :, None], edge, jnp.inf).min(2)
