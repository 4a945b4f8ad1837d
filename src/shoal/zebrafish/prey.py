"""Paramecia: how they swim and jump, and when a fish catches one."""

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool
from pydantic import Field

from shoal import UsageError
from shoal.settings import Fraction, NonNegative, Positive, Section, Whole

from . import bouts
from .arena import Arena
from .body import Body, Fish, Path
from .geometry import TINY, Vector, first_contact, unit, where


class Swarm(NamedTuple):
    """The state of all the prey. Each array has an entry for each."""

    position: Vector
    forward: Vector
    fast: Bool[Array, " prey"]
    alive: Bool[Array, " prey"]


class Prey(Section):
    count: Annotated[Whole, Field(le=10_000)] = 120
    """How many prey there are at the start. Once all are eaten, the episode ends."""
    radius: Positive = 0.1
    """A prey's radius, in mm."""
    slow_speed: NonNegative = 1.0
    """The slower of a prey's two speeds, in mm/s."""
    fast_speed: NonNegative = 2.0
    """The faster of a prey's two speeds, in mm/s."""
    fast_share: Fraction = 0.2
    """The chance that a speed, when it is drawn, is the fast one."""
    speed_chance: Fraction = 0.05
    """The chance at each step that the speed is drawn again."""
    jitter: NonNegative = 8.6
    """At each step the heading changes uniformly by up to this many degrees."""
    reorient_chance: Fraction = 0.04
    """The chance at each step of a wholly new heading."""
    startle_range: NonNegative = 10.0
    """Within this many mm of a fish, a prey may jump."""
    jump_chance: Fraction = 0.3
    """The chance at each step that a prey near a fish jumps. A prey that is touched always jumps."""
    jump: NonNegative = 0.36
    """How far a prey jumps along its own heading, in mm."""
    knock: NonNegative = 0.35
    """How far a touch that is no capture also pushes a prey away from the head, in mm."""
    patches: tuple[tuple[float, float], ...] = ()
    """The centres `[[x,y],...]` of squares, among which the prey are shared out and which they never leave."""
    patch_size: Positive = 20.0
    """The side of each square of `env.prey.patches`, in mm."""
    respawn: bool = False
    """An eaten prey is replaced at once, at a random place."""

    def check(self, arena: Arena) -> None:
        for x, y in self.patches:
            if max(abs(x), abs(y)) + self.patch_size / 2 > arena.half:
                raise UsageError(
                    f"The patch at [{x:g},{y:g}], {self.patch_size:g} mm wide, reaches outside the arena, whose walls "
                    f"are at -{arena.half:g} and {arena.half:g}. Change env.prey.patches or env.arena.size."
                )

    @property
    def slots(self) -> int:
        """The length of the prey's arrays. A world without prey has a dead one, so that no array is empty."""
        return max(self.count, 1)

    def scatter(self, arena: Arena, key: Array) -> Swarm:
        numbers = jax.random.uniform(key, (4, self.slots))
        forward, fast = unit(2 * np.pi * numbers[2]), numbers[3] < self.fast_share
        return Swarm(self._places(arena, numbers[:2]), forward, fast, jnp.arange(self.slots) < self.count)

    def step(
        self, swarm: Swarm, fish: Fish, path: Path, body: Body, arena: Arena, seconds: float, key: Array
    ) -> tuple[Swarm, Bool[Array, "fish prey"]]:
        """The prey after a step in which the fish take `path`, and which fish ate which."""
        numbers = jax.random.uniform(key, (5 if self.respawn else 3, self.slots))
        forward = swarm.forward
        offset, present = swarm.position - path.start[:, None], fish.alive[:, None] & swarm.alive
        startled = (present & (offset.dot(offset) <= self.startle_range**2)).any(0) & (numbers[2] < self.jump_chance)

        def travel(time: float) -> Vector:
            """How far each prey has moved by that time in the step. A jump dies away as a fish's glide does."""
            jumped = self.jump * body.glided(time) / body.glided(seconds)
            return forward * (jnp.where(swarm.fast, self.fast_speed, self.slow_speed) * time + jumped * startled)

        striking = present & bouts.is_capture_swim(fish.bout)[:, None]
        eaten = self._captures(offset, travel(body.capture_time), path, body, striking)
        relative = travel(seconds) - path.moved(body.glided(seconds))[:, None]
        touch = first_contact(offset, relative, body.head_radius + self.radius)
        touched = touch.happens & present
        pushed = (touch.offset * (touched * self.knock / jnp.maximum(touch.offset.length, TINY))).map(sum)
        position = swarm.position + travel(seconds) + pushed + forward * (self.jump * (touched.any(0) & ~startled))
        swarm = self._steer(self._bounce(swarm._replace(position=position), arena), numbers[0], numbers[1])
        if self.respawn:
            replaced = where(eaten.any(0), self._places(arena, numbers[3:]), swarm.position)
            return swarm._replace(position=replaced), eaten
        return swarm._replace(alive=swarm.alive & ~eaten.any(0)), eaten

    def _steer(self, swarm: Swarm, for_speed: Array, for_heading: Array) -> Swarm:
        """Draws each prey's changes of speed and heading.

        A uniform number that fell below a chance is uniform below it, so one both decides a change and makes it.
        """
        fast = jnp.where(for_speed < self.speed_chance, for_speed < self.speed_chance * self.fast_share, swarm.fast)
        chance = self.reorient_chance
        anew = np.pi * (2 * for_heading / max(chance, TINY) - 1)
        jitter = math.radians(self.jitter) * (2 * (for_heading - chance) / max(1 - chance, TINY) - 1)
        turn = jnp.where(for_heading < chance, anew, jitter)
        return swarm._replace(forward=swarm.forward.turned(unit(turn)), fast=fast)

    def _captures(self, offset: Vector, travel: Vector, path: Path, body: Body, striking: Array) -> Array:
        """Which fish catches which prey. Of several fish that would take one, the first to reach it does."""
        relative = travel - path.moved(body.glided(body.capture_time))[:, None]
        contact = first_contact(offset, relative, body.mouth_radius + self.radius)
        least = math.cos(math.radians(body.capture_angle)) * contact.offset.length
        caught = striking & contact.happens & (contact.offset.dot(path.forward[:, None]) >= least)
        if body.count == 1:
            return caught
        return caught & (jnp.arange(body.count)[:, None] == jnp.where(caught, contact.share, jnp.inf).argmin(0))

    def _home(self, arena: Arena, margin: float) -> tuple[Vector, float]:
        """The centre of each prey's square, and half its side."""
        if not self.patches:
            return Vector(0.0, 0.0), arena.half - margin
        return Vector(*np.array(self.patches).T)[np.arange(self.slots) % len(self.patches)], self.patch_size / 2

    def _places(self, arena: Arena, numbers: Array) -> Vector:
        centre, half = self._home(arena, arena.margin)
        return centre + Vector(*(2 * numbers - 1)) * half

    def _bounce(self, swarm: Swarm, arena: Arena) -> Swarm:
        centre, half = self._home(arena, self.radius)
        free = swarm.position - centre
        reflected = free.map(lambda along: jnp.clip(2 * jnp.clip(along, -half, half) - along, -half, half))
        forward = swarm.forward.map(lambda part, along: jnp.where(abs(along) > half, -part, part), free)
        return swarm._replace(position=centre + reflected, forward=forward)
