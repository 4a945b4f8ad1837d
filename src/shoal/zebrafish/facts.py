"""The world's parameters, which are its `env.*` settings."""

from typing import Annotated

from pydantic import Field

from shoal import UsageError
from shoal.settings import Count, Positive, Section

from .arena import Arena
from .body import Body, Energy
from .bouts import Bouts
from .eyes import Eyes
from .predator import Predator
from .prey import Prey
from .sediment import Sediment

Number = Annotated[float, Field(strict=True)]


class Rewards(Section):
    capture: Number = 3.0
    """The reward for each prey eaten."""
    escape: Number = 2.0
    """The reward for the victim of an attack that reaches its target without touching it."""
    caught: Number = -2.0
    """The reward for being touched by the predator. The episode goes on."""
    wall: Number = -2.0
    """The reward for each step that ends with the mouth on a wall."""
    energy: Number = -10.0
    """The reward for each unit of energy used."""
    salt: Number = -0.05
    """The reward at each step for each unit of the salt's concentration."""


class Shortcuts(Section):
    nearest_prey: Count | None = 8
    """A fish sees only this many of the nearest prey, or with `null` all. It can catch any."""
    approximate_noise: bool = True
    """Draw photon counts by an approximation of Poisson's quantile."""
    tiled_sediment: bool = True
    """Repeat one tile of sediment, shifted in each episode, in place of a new floor."""


NO_SHORTCUTS = Shortcuts(nearest_prey=None, approximate_noise=False, tiled_sediment=False)


class Facts(Section):
    time_limit: Count = 1000
    """Steps in an episode."""
    step_seconds: Positive = 0.2
    """The length of a step, which is one bout, in seconds. Chances are for a step, and do not scale with this."""
    exact: bool = False
    """Take no shortcut, whatever `env.shortcuts` says."""
    shortcuts: Shortcuts = Shortcuts()
    arena: Arena = Arena()
    sediment: Sediment = Sediment()
    fish: Body = Body()
    energy: Energy = Energy()
    eyes: Eyes = Eyes()
    prey: Prey = Prey()
    predator: Predator = Predator()
    rewards: Rewards = Rewards()
    bouts: Bouts = Bouts()

    @property
    def duration(self) -> float:
        return self.time_limit * self.step_seconds

    def check(self) -> None:
        """Refuses values that are each possible, but together make no world."""
        self.arena.check()
        self.bouts.check()
        self.eyes.check()
        self.prey.check(self.arena)
        self.predator.check(self.arena, self.fish, self.duration)
        if self.fish.capture_time > self.step_seconds:
            raise UsageError(
                f"env.fish.capture_time={self.fish.capture_time:g} is longer than a step, env.step_seconds="
                f"{self.step_seconds:g}. Lower it."
            )
        if max(self.fish.mouth_radius, self.prey.radius) > self.arena.margin:
            raise UsageError(
                f"With env.arena.margin={self.arena.margin:g}, a fish or a prey could start in a wall. Raise it to "
                "env.fish.mouth_radius and env.prey.radius."
            )
