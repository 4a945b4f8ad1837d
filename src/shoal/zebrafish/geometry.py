"""Vectors in the plane."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

TINY = 1e-12


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vector:
    """Vectors in the plane, as two arrays that broadcast. XLA would not vectorise across an axis of length two."""

    x: Any
    y: Any

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(self.x + other.x, self.y + other.y)

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(self.x - other.x, self.y - other.y)

    def __mul__(self, factor: Any) -> "Vector":
        return Vector(self.x * factor, self.y * factor)

    def __getitem__(self, index: Any) -> "Vector":
        return Vector(self.x[index], self.y[index])

    def map(self, function: Callable[..., Any], *others: "Vector") -> "Vector":
        """Applies the function to each component, together with the same component of any others."""
        return jax.tree.map(function, self, *others)

    def dot(self, other: "Vector") -> Array:
        return self.x * other.x + self.y * other.y

    def cross(self, other: "Vector") -> Array:
        """The cross product, which is positive if `other` points to the left of this vector."""
        return self.x * other.y - self.y * other.x

    def angle_to(self, other: "Vector") -> Array:
        """The angle from this vector to `other`, in radians and positive to the left."""
        return jnp.arctan2(self.cross(other), self.dot(other))

    @property
    def length(self) -> Array:
        return jnp.sqrt(self.dot(self))

    @property
    def left(self) -> "Vector":
        return Vector(-self.y, self.x)

    def turned(self, by: "Vector") -> "Vector":
        """This vector, rotated through the angle of the unit vector `by`."""
        return self * by.x + self.left * by.y

    def stacked(self) -> Array:
        """The vectors as one array, with a last axis `xy`."""
        return jnp.stack([self.x, self.y], -1)


def where(condition: Any, chosen: Vector, otherwise: Vector) -> Vector:
    return chosen.map(lambda first, second: jnp.where(condition, first, second), otherwise)


def wrapped(angle: Array) -> Array:
    """The angle of the same direction, from -pi to pi."""
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))


def unit(angle: Array) -> Vector:
    """The unit vector at an angle, to within 1e-6, by Taylor's series. XLA's cosine and sine are ten times as slow."""
    half = wrapped(angle) / 2
    cosine = sine = jnp.ones_like(half)
    for power in range(12, 0, -2):
        cosine = 1 - cosine * half**2 * (1 / (power * (power - 1)))
        sine = 1 - sine * half**2 * (1 / (power * (power + 1)))
    return Vector(cosine**2 - (sine * half) ** 2, 2 * sine * half * cosine)


class Contact(NamedTuple):
    happens: Bool[Array, "..."]
    share: Array
    """The share of the motion that is over when the contact begins."""
    offset: Vector
    """The vector from the one body to the other when the contact begins."""


def first_contact(offset: Vector, motion: Vector, reach: float) -> Contact:
    """Whether and when a body comes within `reach` of another, from `offset` and by a straight relative `motion`."""
    gap, closing, speed = offset.dot(offset) - reach**2, -offset.dot(motion), motion.dot(motion)
    discriminant = closing**2 - speed * gap
    share = jnp.where(gap <= 0, 0, (closing - jnp.sqrt(jnp.maximum(discriminant, 0))) / jnp.maximum(speed, TINY))
    happens = (gap <= 0) | ((closing > 0) & (discriminant >= 0) & (share <= 1))
    return Contact(happens, share, offset + motion * share)
