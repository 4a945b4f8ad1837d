"""A fish's shape, how a bout moves it, and what that costs."""

import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from pydantic import Field

from shoal.settings import Count, Fraction, NonNegative, Positive, Section

from . import bouts
from .arena import Arena
from .geometry import Vector, unit, wrapped

_TOUCHING = 1e-3
"""A mouth this many mm from a wall touches it, whatever the rounding."""
_MOST_DISCS = 32


class Fish(NamedTuple):
    """The state of all the fish. Each array has an entry for each."""

    position: Vector
    """Where the mouth is, which is the centre of the head."""
    heading: Array
    coast: Vector
    """The displacement that is left over from earlier glides."""
    energy: Array
    bout: Int[Array, " fish"]
    """The last bout's action. `distance` and `turn` are what it drew."""
    distance: Array
    turn: Array

    @property
    def alive(self) -> Bool[Array, " fish"]:
        return self.energy >= 0


class Path(NamedTuple):
    """Where the fish go in one step."""

    start: Vector
    forward: Vector
    glide: Vector
    """How far each fish would go in the end, if no wall were in the way."""
    room: Array
    """The share of the glide that the walls allow."""

    def moved(self, share: Any) -> Vector:
        """Each fish's displacement, once that share of its glide is over."""
        return self.glide * jnp.minimum(self.room, share)


class Body(Section):
    count: Annotated[Count, Field(le=64)] = 1
    """How many fish there are. Each is an agent."""
    mouth_radius: Positive = 0.2
    """The mouth's radius, in mm."""
    head_radius: Positive = 0.25
    """The head's radius, in mm."""
    tail: NonNegative = 4.1
    """The tail's length, in mm. Other fish see it, and nothing touches it."""
    glide_time: Positive = 0.056
    """The time constant with which a bout's speed decays, in seconds."""
    capture_time: Positive = 0.1
    """A capture swim takes prey that the mouth meets within this many seconds."""
    capture_angle: Annotated[NonNegative, Field(le=180)] = 45.0
    """A capture needs the prey within this many degrees of the heading when the mouth meets it."""

    def hatch(self, arena: Arena, key: Array) -> Fish:
        place_key, heading_key = jax.random.split(key)
        heading = jax.random.uniform(heading_key, (self.count,), minval=-np.pi, maxval=np.pi)
        position, zeros = arena.random_places(place_key, self.count), jnp.zeros(self.count)
        return Fish(position, heading, Vector(zeros, zeros), zeros + 1, jnp.full(self.count, bouts.NULL), zeros, zeros)

    def glided(self, seconds: Any) -> Any:
        """The share of a glide that is over after that many seconds."""
        return 1 - np.exp(-seconds / self.glide_time)

    def swim(self, fish: Fish, arena: Arena, seconds: float) -> tuple[Fish, Path]:
        """Carries out `fish.bout`: the turn at once, and then the glide, which a wall stops."""
        heading = wrapped(fish.heading + fish.turn)
        forward = unit(heading)
        glide = fish.coast + forward * fish.distance
        path = Path(fish.position, forward, glide, arena.room(fish.position, glide, self.mouth_radius))
        share = self.glided(seconds)
        coast = glide * ((1 - share) * (path.room >= share))
        return fish._replace(position=fish.position + path.moved(share), heading=heading, coast=coast), path

    def touches_wall(self, fish: Fish, arena: Arena) -> Bool[Array, " fish"]:
        return arena.clearance(fish.position) <= self.mouth_radius + _TOUCHING

    def outline(self, fish: Fish) -> Vector:
        """The centres of a chain of discs as wide as the head, from there to the tail's tip: `fish disc`."""
        behind = np.linspace(0, self.tail, min(1 + math.ceil(self.tail / (2 * self.head_radius)), _MOST_DISCS))
        return fish.position[..., None] - unit(fish.heading)[..., None] * behind


class Energy(Section):
    """What swimming costs and a meal restores. A fish starts with an energy of 1, and dies below 0."""

    per_mm: NonNegative = 0.00023
    """The energy that each mm of a bout costs."""
    per_radian: NonNegative = 0.0001
    """The energy that each radian of a bout's turn costs."""
    per_step: NonNegative = 0.00002
    """The energy that being alive costs at each step."""
    capture_factor: NonNegative = 5.0
    """A capture swim multiplies the step's whole cost by this."""
    meal: Fraction = 1.0
    """The energy that one prey restores. Energy never exceeds 1."""
    clamped: bool = False
    """Hold the energy at 1. What a bout would have used still lowers the reward."""

    def cost(self, fish: Fish) -> Array:
        plain = self.per_mm * fish.distance + self.per_radian * abs(fish.turn) + self.per_step
        return plain * jnp.where(bouts.is_capture_swim(fish.bout), self.capture_factor, 1) * fish.alive

    def after(self, energy: Array, cost: Array, meals: Array) -> Array:
        if self.clamped:
            return energy
        gain = self.meal * meals
        return jnp.where(gain > 0, jnp.minimum(jnp.maximum(energy - cost, 0) + gain, 1), energy - cost)
