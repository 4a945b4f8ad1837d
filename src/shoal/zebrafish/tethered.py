"""An assay: a paralysed fish at the arena's centre, which is shown scripted dots and looms."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import AfterValidator, BeforeValidator

from shoal import TimeStep, UsageError
from shoal.settings import Count, NonNegative, Positive, Section

from .facts import Facts, Number
from .geometry import unit
from .prey import Swarm
from .state import State
from .world import World

MOST_SHOWINGS = 1000


def _as_pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _in_order(pair: tuple[float, ...]) -> tuple[float, ...]:
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError("should be one number, or [lowest,highest]")
    return pair


_RANGE = BeforeValidator(_as_pair), AfterValidator(_in_order)


class Stimulus(Section):
    kind: Literal["dot", "loom"] = "dot"
    """A `dot` of `env.prey.radius`, or a `loom`: the predator, which comes straight at the fish until it touches."""
    start: NonNegative
    """When the stimulus first appears, in seconds. Each showing waits for the next step."""
    duration: Positive
    """How long each showing lasts, in seconds, rounded up to whole steps."""
    angle: Annotated[tuple[Number, ...], *_RANGE]
    """Where the stimulus appears, in degrees to the left. With `[lowest,highest]`, every showing draws its own."""
    distance: Annotated[tuple[Positive, ...], *_RANGE]
    """The distance from the mouth to the stimulus's centre, in mm, or a range `[lowest,highest]`."""
    sweep: Number = 0.0
    """How fast the stimulus circles the fish to the left, in degrees a second."""
    repeat: Count = 1
    """How many times the stimulus is shown."""
    every: Positive | None = None
    """Seconds from one showing's start to the next's. Default: twice the duration."""


class Showing(NamedTuple):
    stimulus: Stimulus
    first: int
    """The first step at which the stimulus is seen."""
    end: int
    """The first step at which the stimulus is gone."""


class TetheredFacts(Facts):
    stimuli: tuple[Stimulus, ...] = (
        Stimulus(start=1, duration=0.6, every=1, repeat=50, angle=(-135, 135), distance=(1, 9)),
        Stimulus(kind="loom", start=52, duration=2, repeat=2, angle=(-180, 180), distance=(18, 18)),
    )
    """What `zebrafish/tethered` shows."""

    def showings(self) -> list[Showing]:
        def step(seconds: float) -> int:
            return math.ceil(seconds / self.step_seconds * (1 - 1e-9))

        starts = [
            (each, each.start + count * (each.every or 2 * each.duration))
            for each in self.stimuli
            for count in range(each.repeat)
        ]
        return [Showing(each, step(start), step(start) + step(each.duration)) for each, start in starts]

    def check(self) -> None:
        super().check()
        if not 0 < sum(each.repeat for each in self.stimuli) <= MOST_SHOWINGS:
            raise UsageError(f"env.stimuli must show from 1 to {MOST_SHOWINGS:,} stimuli, counting repeats.")
        for showing in self.showings():
            self._check(showing)
        looms = sorted((first, end) for stimulus, first, end in self.showings() if stimulus.kind == "loom")
        for (_, end), (first, _) in pairwise(looms):
            if first < end:
                raise UsageError(f"Two looms overlap at {first * self.step_seconds:g} s. Show one at a time.")

    def _check(self, showing: Showing) -> None:
        stimulus, first, end = showing
        name = f"The {stimulus.kind} of env.stimuli at {first * self.step_seconds:g} s"
        if end > self.time_limit:
            raise UsageError(
                f"{name} is shown until {end * self.step_seconds:g} s, but the episode ends at {self.duration:g} s. "
                f"Give other env.stimuli, or raise env.time_limit to {max(each.end for each in self.showings())} steps."
            )
        if stimulus.every and stimulus.repeat == 1:
            raise UsageError(f"{name} has `every` but is shown once. Give it a `repeat` too.")
        if stimulus.distance[1] > min(self.arena.half, self.arena.sight):
            raise UsageError(f"{name} is {stimulus.distance[1]:g} mm away: beyond a wall, or out of sight.")
        if stimulus.kind == "dot":
            return
        nearest, farthest = (distance - self.predator.radius for distance in stimulus.distance)
        if nearest <= self.fish.head_radius:
            raise UsageError(
                f"{name} already touches the fish at {stimulus.distance[0]:g} mm, since env.predator.radius is "
                f"{self.predator.radius:g}. Start it farther away."
            )
        if farthest - self.predator.speed * (end - first - 1) * self.step_seconds >= max(self.eyes.rings):
            raise UsageError(
                f"{name} is never seen from {stimulus.distance[1]:g} mm, since its edge stays outside the outer "
                f"ring of {max(self.eyes.rings):g} mm. Start it nearer, or show it for longer."
            )


class Tethered(World):
    """A paralysed fish that is shown stimuli. Its choice of bout comes back to it as an input, and moves nothing."""

    def __init__(self, facts: TetheredFacts) -> None:
        super().__init__(facts)
        stimuli, first, end = zip(*facts.showings(), strict=True)
        self._first, self._end = np.array(first), np.array(end)
        self._is_loom = np.array([each.kind == "loom" for each in stimuli])
        self._sweep = np.radians([each.sweep for each in stimuli])
        self._lowest, self._highest = np.array([[np.radians(each.angle), each.distance] for each in stimuli]).T

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        world_key, script_key = jax.random.split(key)
        state, _ = super().reset(world_key)
        fish = state.fish._replace(position=state.fish.position * 0, heading=jnp.zeros(1))
        script = jax.random.uniform(script_key, self._lowest.shape, minval=self._lowest, maxval=self._highest)
        return self._show(state._replace(fish=fish, script=script))

    def step(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        return self._show(state._replace(time=state.time + 1, fish=state.fish._replace(bout=action), photon_key=key))

    def _show(self, state: State) -> tuple[State, TimeStep]:
        assert state.script is not None
        (angle, distance), predator = state.script, self.facts.predator
        shown = (self._first <= state.time) & (state.time < self._end)
        seconds = (state.time - self._first) * self.facts.step_seconds
        touching = predator.radius + self.facts.fish.head_radius
        distance = jnp.where(self._is_loom, jnp.maximum(distance - predator.speed * seconds, touching), distance)
        position, looming = unit(angle + self._sweep * seconds) * distance, shown & self._is_loom
        state = state._replace(
            swarm=Swarm(position, position * 0, jnp.zeros_like(shown), shown & ~self._is_loom),
            attack=state.attack._replace(active=looming.any(), position=(position * looming).map(jnp.sum)),
        )
        return state, self.timestep(state)
