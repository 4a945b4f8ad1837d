"""An assay: a paralysed fish at the arena's centre, which is shown scripted dots and looms."""

from collections.abc import Mapping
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
_ONLY_USES = {
    "bouts": (),
    "energy": (),
    "rewards": (),
    "fish": ("head_radius", "tail"),
    "prey": ("radius",),
    "predator": ("radius", "speed", "visible"),
}


def refuse_unused(settings: Mapping[str, Any]) -> None:
    for group, used in _ONLY_USES.items():
        for name in settings.get(group, {}).keys() - used:
            raise UsageError(f"env.{group}.{name} has no effect on a tethered fish, alone with env.stimuli. Remove it.")


def _as_pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _in_order(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("should be one number, or [lowest,highest]")
    return pair


_RANGE = BeforeValidator(_as_pair), AfterValidator(_in_order)


class Stimulus(Section):
    kind: Literal["dot", "loom"] = "dot"
    """A dot looks like a prey. A loom is the predator, which comes straight at the fish until it touches."""
    start: NonNegative
    """When it first appears, in seconds."""
    duration: Positive
    """How long it stays, in seconds."""
    angle: Annotated[tuple[Number, Number], *_RANGE]
    """Where it appears, in degrees to the left. With `[lowest,highest]`, each showing of each episode draws its own."""
    distance: Annotated[tuple[Positive, Positive], *_RANGE]
    """From the mouth to its centre, in mm, or likewise a range."""
    sweep: Number = 0.0
    """How fast it circles the fish to the left, in degrees a second."""
    repeat: Count = 1
    """How many times it is shown."""
    every: Positive | None = None
    """Seconds from one showing's start to the next's. Default: twice the duration."""


class Showing(NamedTuple):
    stimulus: Stimulus
    first: int
    """The first step at which it is seen."""
    end: int
    """The first at which it is gone."""


class TetheredFacts(Facts):
    stimuli: tuple[Stimulus, ...] = (
        Stimulus(start=1, duration=0.6, every=1, repeat=50, angle=(-135, 135), distance=(1, 9)),
        Stimulus(kind="loom", start=52, duration=2, repeat=2, angle=(-180, 180), distance=(18, 18)),
    )
    """What `zebrafish/tethered` shows."""

    def showings(self) -> list[Showing]:
        def step(seconds: float) -> int:
            return int(np.ceil(round(seconds / self.step_seconds, 6)))

        starts = [
            (each, each.start + count * (each.every or 2 * each.duration))
            for each in self.stimuli
            for count in range(each.repeat)
        ]
        return [Showing(each, step(start), step(start + each.duration)) for each, start in starts]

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
        name = f"The {stimulus.kind} of env.stimuli that starts at {stimulus.start:g} s"
        if end > self.time_limit:
            raise UsageError(
                f"{name} is shown until {end * self.step_seconds:g} s, but the episode ends at {self.duration:g} s. "
                f"Show it earlier, or raise env.time_limit to {max(each.end for each in self.showings())} steps."
            )
        if first == end:
            raise UsageError(f"{name} falls between two steps of {self.step_seconds:g} s. Make it last longer.")
        if stimulus.distance[1] > min(self.arena.half, self.arena.sight):
            raise UsageError(f"{name} is {stimulus.distance[1]:g} mm away: beyond a wall, or out of sight.")


class Tethered(World):
    """The fish's choice of bout comes back to it as an input, and does nothing else."""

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
        touching = jnp.minimum(distance, predator.radius + self.facts.fish.head_radius)
        distance = jnp.where(self._is_loom, jnp.maximum(distance - predator.speed * seconds, touching), distance)
        position, looming = unit(angle + self._sweep * seconds) * distance, shown & self._is_loom
        state = state._replace(
            swarm=Swarm(position, position * 0, jnp.zeros_like(shown), shown & ~self._is_loom),
            attack=state.attack._replace(active=looming.any(), position=(position * looming).map(jnp.sum)),
        )
        return state, self.timestep(state)
