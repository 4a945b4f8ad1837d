"""A dark disc that appears beside a fish, and moves to where it was."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from shoal import UsageError
from shoal.ops import trees
from shoal.settings import Fraction, NonNegative, Positive, Section, Whole

from .arena import Arena
from .body import Body, Fish, Path
from .geometry import TINY, Vector, first_contact, unit

_PIECES = np.linspace(0, 1, 7) ** 2
"""Shares of a step that cut a fish's path relative to the predator into straight pieces, since only the fish slows."""


class Attack(NamedTuple):
    active: Bool[Array, ""]
    position: Vector
    target: Vector
    victim: Int[Array, ""]
    epochs: Float[Array, " epoch"]
    """When each of this episode's periods of danger begins, in seconds."""


class Outcome(NamedTuple):
    """Which fish escaped, and which were caught by, an attack that ended in this step."""

    escaped: Bool[Array, " fish"]
    caught: Bool[Array, " fish"]


class Predator(Section):
    epochs: Annotated[Whole, Field(le=1000)] = 5
    """How many periods of danger an episode has. They may overlap. With 0 there is no predator."""
    epoch_length: Positive = 10.0
    """The length of each period of danger, in seconds."""
    earliest: NonNegative = 40.0
    """Each period of danger begins at a random time after this many seconds, and ends within the episode."""
    chance: Fraction = 0.07
    """The chance at each step of a period of danger that an attack begins, unless one is under way."""
    wall_refuge: NonNegative = 9.6
    """No attack begins on a fish within this many mm of a wall."""
    radius: Positive = 6.4
    """The predator's radius, in mm."""
    distance: Positive = 18.0
    """The distance from the fish to the predator's centre when it appears, in mm."""
    speed: Positive = 9.0
    """The predator's speed, in mm/s."""
    visible: bool = True
    """Whether fish see the predator. False is a control that leaves the rest of their view as it was."""

    def check(self, arena: Arena, body: Body, duration: float) -> None:
        if not self.epochs:
            return
        if self.distance <= self.radius + body.head_radius:
            raise UsageError(
                f"A predator of env.predator.radius={self.radius:g} that appears env.predator.distance="
                f"{self.distance:g} away already touches the fish. Raise the distance."
            )
        if self.earliest + self.epoch_length > duration:
            raise UsageError(
                f"The predator's first epoch cannot end before {self.earliest + self.epoch_length:g} s, but an episode "
                f"ends at {duration:g} s. Raise env.time_limit, lower env.predator.earliest, or set "
                "env.predator.epochs=0."
            )
        if arena.half <= self.wall_refuge or arena.half < self.distance:
            raise UsageError(
                f"env.arena.size={arena.size:g} leaves no room for an attack from env.predator.distance="
                f"{self.distance:g}, beyond env.predator.wall_refuge={self.wall_refuge:g}. Raise the size, or set "
                "env.predator.epochs=0."
            )

    def lurk(self, duration: float, key: Array) -> Attack:
        epochs = jax.random.uniform(key, (self.epochs,), minval=self.earliest, maxval=duration - self.epoch_length)
        nowhere = Vector(jnp.zeros(()), jnp.zeros(()))
        return Attack(jnp.array(False), nowhere, nowhere, jnp.array(0), epochs)

    def advance(self, attack: Attack, fish: Fish, path: Path, body: Body, seconds: float) -> tuple[Attack, Outcome]:
        """Moves the predator through one step. It vanishes once it touches any fish or reaches its target."""
        ahead = attack.target - attack.position

        def place(time: Any) -> Vector:
            return attack.position + ahead * jnp.minimum(self.speed * time / jnp.maximum(ahead.length, TINY), 1)

        times = seconds * _PIECES[:, None]
        offset = place(times) - path.start - path.moved(body.glided(times))
        contact = first_contact(offset[:-1], offset[1:] - offset[:-1], self.radius + body.head_radius)
        caught = attack.active & contact.happens.any(0) & fish.alive
        arrives = attack.active & (ahead.length <= self.speed * seconds * 1.001)
        escaped = arrives & (jnp.arange(body.count) == attack.victim) & ~caught & fish.alive
        goes_on = attack.active & ~arrives & ~caught.any()
        return attack._replace(active=goes_on, position=place(seconds)), Outcome(escaped, caught)

    def begin(self, attack: Attack, fish: Fish, body: Body, arena: Arena, time: Array, key: Array) -> Attack:
        """May start an attack on a random living fish, from a random direction that is inside the walls."""
        coin, choice, direction = jax.random.uniform(key, (3,))
        victim = (fish.alive.cumsum() > choice * fish.alive.sum()).argmax()
        target, offset = fish.position[victim], unit(2 * np.pi * direction) * self.distance
        position = target.map(lambda at, by: jnp.where(abs(at + by) > arena.half, at - by, at + by), offset)
        in_epoch = ((attack.epochs <= time) & (time < attack.epochs + self.epoch_length)).any()
        exposed = fish.alive[victim] & (arena.clearance(target) > self.wall_refuge)
        occupied = (fish.alive & ((fish.position - position).length <= self.radius + body.head_radius)).any()
        begins = ~attack.active & in_epoch & exposed & ~occupied & (coin < self.chance)
        return trees.select(begins, Attack(begins, position, target, victim, attack.epochs), attack)
