"""What a recording holds of the world at each step: its info."""

import jax.numpy as jnp
from jaxtyping import Array

from .facts import Facts
from .geometry import Vector, unit, where
from .state import State

UNITS = {
    "observation.uv": "photons",
    "observation.red": "photons",
    "info.seconds": "s",
    "info.position": "mm",
    "info.heading": "rad",
    "info.bout_distance": "mm",
    "info.bout_turn": "rad",
    "info.prey_angle": "rad",
    "info.prey_distance": "mm",
    "info.prey_position": "mm",
    "info.predator_angle": "rad",
    "info.predator_distance": "mm",
    "info.predator_position": "mm",
}
_NOWHERE = Vector(float("nan"), float("nan"))
_XY = {"xy": ["x", "y"]}
_OF_THE_WORLD = {"seconds": {}, "prey_position": {"prey": None, **_XY}, "predator_position": _XY}
_OF_EACH_FISH = (
    "heading bout bout_distance bout_turn at_wall light energy salt nearest_prey prey_angle prey_distance captured "
    "captures predator_angle predator_distance escaped escapes caught attacks"
)
AXIS_NAMES = {
    f"info.{name}": axes
    for name, axes in (
        _OF_THE_WORLD | {"position": {"agent": None, **_XY}} | dict.fromkeys(_OF_EACH_FISH.split(), ("agent",))
    ).items()
}


def measure(state: State, facts: Facts) -> dict[str, Array]:
    """The step's info. Whatever is absent, such as an eaten prey or the predator between attacks, is NaN."""
    fish, swarm, attack = state.fish, state.swarm, state.attack
    prey = where(swarm.alive, swarm.position, _NOWHERE)
    nearest = jnp.where(swarm.alive, (swarm.position - fish.position[:, None]).length, jnp.inf).argmin(-1)
    predator = where(attack.active, attack.position, _NOWHERE)

    def seen_from_the_fish(name: str, place: Vector) -> dict[str, Array]:
        offset = place - fish.position
        return {f"{name}_angle": unit(fish.heading).angle_to(offset), f"{name}_distance": offset.length}

    return {
        "seconds": state.time * facts.step_seconds,
        "position": fish.position.stacked(),
        "heading": fish.heading,
        "bout": fish.bout,
        "bout_distance": fish.distance,
        "bout_turn": fish.turn,
        "at_wall": facts.fish.touches_wall(fish, facts.arena),
        "light": facts.arena.light(fish.position.x),
        "energy": fish.energy,
        "salt": facts.arena.salt_at(fish.position, state.salt_source),
        "prey_position": prey.stacked(),
        "nearest_prey": jnp.where(swarm.alive.any(), nearest, jnp.nan),
        **seen_from_the_fish("prey", prey[nearest]),
        "captured": state.latest.captured,
        "captures": state.total.captured,
        "predator_position": predator.stacked(),
        **seen_from_the_fish("predator", predator),
        "escaped": state.latest.escaped,
        "escapes": state.total.escaped,
        "caught": state.latest.caught,
        "attacks": state.total.escaped + state.total.caught,
    }
