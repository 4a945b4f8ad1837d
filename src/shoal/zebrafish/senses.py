"""From a state to what each fish observes."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from . import bouts
from .eyes import Discs
from .facts import NO_SHORTCUTS, Facts
from .photons import approximate_poisson
from .state import State

BODY = ["in_light", "energy", "salt", "reward"]


class Senses:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._shortcuts = facts, NO_SHORTCUTS if facts.exact else facts.shortcuts

    @property
    def axis_names(self) -> dict[str, Any]:
        eyes = self._facts.eyes
        uv, red = (eyes.given_at(angles).round(2) for angles in (eyes.uv_angles, eyes.red_angles))
        return {
            "observation.uv": {"eye": ["left", "right"], "uv_degrees": uv},
            "observation.red": {"eye": ["left", "right"], "ring": eyes.rings, "red_degrees": red},
            "observation.body": {"sense": BODY},
            "observation.bout": {"bout": bouts.NAMES},
        }

    def observe(self, state: State) -> dict[str, Array]:
        arena, eyes, fish = self._facts.arena, self._facts.eyes, state.fish
        uv, red = self.mean_photons(state)
        if eyes.noise:
            draw = approximate_poisson if self._shortcuts.approximate_noise else jax.random.poisson
            uv_key, red_key = jax.random.split(state.photon_key)
            uv, red = draw(uv_key, uv).astype(float), draw(red_key, red).astype(float)
        salt = arena.salt_at(fish.position, state.salt_source)
        return {
            "uv": eyes.as_bytes(uv, eyes.uv_angles),
            "red": eyes.as_bytes(red, eyes.red_angles),
            "body": jnp.stack([arena.in_light(fish.position.x), fish.energy, salt, state.reward], -1),
            "bout": jax.nn.one_hot(fish.bout, len(bouts.NAMES)),
        }

    def mean_photons(self, state: State) -> tuple[Array, Array]:
        """Each receptor's mean count before noise: the UV's, and the red's."""
        facts, gaze = self._facts, self._facts.eyes.gaze(state.fish)
        sediment = partial(facts.sediment.at, state.floor, tiled=self._shortcuts.tiled_sediment)
        uv = facts.eyes.mean_uv(gaze, self._prey(state), facts.arena)
        return uv, facts.eyes.mean_red(gaze, self._bodies(state), sediment, facts.arena)

    def _prey(self, state: State) -> Discs:
        swarm, radius, nearest = state.swarm, self._facts.prey.radius, self._shortcuts.nearest_prey
        if nearest is None or nearest >= len(swarm.alive):
            return Discs(swarm.position[None], radius, swarm.alive[None])
        offset = swarm.position - state.fish.position[:, None]
        closeness, chosen = jax.lax.top_k(jnp.where(swarm.alive, -offset.dot(offset), -jnp.inf), nearest)
        return Discs(swarm.position[chosen], radius, closeness > -jnp.inf)

    def _bodies(self, state: State) -> list[Discs]:
        """The discs that can hide the floor: the predator, and the other living fish."""
        body, predator, attack = self._facts.fish, self._facts.predator, state.attack
        bodies = [Discs(attack.position[None, None], predator.radius, attack.active[None, None] & predator.visible)]
        if body.count > 1:
            outline = body.outline(state.fish)
            others = ~jnp.eye(body.count, dtype=bool) & state.fish.alive
            present = others.repeat(outline.x.shape[-1], -1)
            bodies.append(Discs(outline.map(jnp.ravel)[None], body.head_radius, present))
        return bodies
