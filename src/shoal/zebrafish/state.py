"""All that changes in an episode."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from .body import Fish
from .geometry import Vector
from .predator import Attack
from .prey import Swarm
from .sediment import Floor


class Events(NamedTuple):
    """How many captures, escapes and touches by the predator each fish has had."""

    captured: Int[Array, " fish"]
    escaped: Int[Array, " fish"]
    caught: Int[Array, " fish"]

    @classmethod
    def none(cls, fish: int) -> "Events":
        return cls(*jnp.zeros((3, fish), int))


class State(NamedTuple):
    time: Int[Array, ""]
    """The steps since the episode began."""
    fish: Fish
    swarm: Swarm
    attack: Attack
    floor: Floor
    salt_source: Vector
    latest: Events
    """The events of the step that led here. `reward` is that step's too."""
    total: Events
    reward: Array
    photon_key: Array
    """The key of the photon noise, which is kept so that what the fish saw is a function of the state."""
    script: Array | None = None
    """For a tethered fish: the angle and distance at which each stimulus starts."""
