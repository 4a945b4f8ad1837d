"""Images in replay, each stored once although it ends one step and begins the next."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt

from shoal.contracts.stored import stored_as
from shoal.contracts.types import TimeStep, Transition, Tree
from shoal.ops import trees
from shoal.ops.replay import Ring

_SMALLEST_IMAGE = 64
_SHORT_EPISODE = 16
NUMBER = jax.ShapeDtypeStruct((), jnp.uint32)
"""What stands in a time step for its observation and global state, once `Frames` holds them."""


def has_images(specs: Tree) -> bool:
    return any(
        math.prod(leaf.shape) >= _SMALLEST_IMAGE and (len(leaf.shape) > 1 or leaf.dtype == "uint8")
        for leaf in jax.tree.leaves(specs)
    )


@stored_as("ring", "written", "latest")
class Frames(NamedTuple):
    """Observations, numbered as they arrive. An episode of n steps has n + 1."""

    ring: Ring
    """Its rows are `(observation, global_state)`."""
    written: UInt[Array, ""]
    """The next number. Only differences are used, so it may wrap."""
    latest: UInt[Array, " env"]

    @classmethod
    def empty(cls, seen: TimeStep, envs: int, steps: int, time_limit: int, fewest: int) -> "Frames":
        """Room for `steps` steps unless episodes end much sooner than they could, and for `fewest` frames anyway."""
        capacity = max(steps + steps // min(time_limit, _SHORT_EPISODE), fewest) + 3 * envs
        return cls(Ring.empty(_frame(seen), capacity), jnp.uint32(0), jnp.zeros(envs, jnp.uint32))

    def add(self, steps: Transition, real: Bool[Array, "time env"] | None = None) -> tuple["Frames", Transition]:
        """Stores what is new in the `real` steps, and gives them back with numbers for observations."""
        real = jnp.ones_like(steps.first) if real is None else real
        unseen = steps.first.at[0].set(steps.first[0] | (self.ring.size == 0))
        new = jnp.stack([unseen & real, real], -1)
        frames = jax.tree.map(lambda *pair: jnp.stack(pair, 2), _frame(steps.before), _frame(steps.after))
        numbers = self.written + jnp.cumsum(new, dtype=jnp.uint32).reshape(new.shape) - 1
        after = numbers[..., 1]
        before = jnp.where(unseen, numbers[..., 0], jnp.concatenate([self.latest[None], after[:-1]]))
        added = Frames(self.ring.add(trees.merge_axes(frames, 3), new.ravel()), after[-1, -1] + 1, after[-1])
        return added, steps._replace(before=numbered(steps.before, before), after=numbered(steps.after, after))

    def holds(self, numbers: Array) -> Bool[Array, "..."]:
        return self.written - numbers <= self.ring.capacity

    def fetch(self, timestep: TimeStep) -> TimeStep:
        """With its observations back in place of their numbers."""
        age = (self.written - timestep.observation).astype(jnp.int32)
        observation, global_state = self.ring.take((self.ring.head - age) % self.ring.capacity)
        return timestep._replace(observation=observation, global_state=global_state)


def _frame(timestep: TimeStep) -> Tree:
    return timestep.observation, timestep.global_state


def numbered(timestep: TimeStep, numbers: Tree) -> TimeStep:
    return timestep._replace(observation=numbers, global_state=None)


@stored_as("steps", "frames")
class FrameReplay(NamedTuple):
    """Sampled like a `Ring` of rows with a `before` and an `after`, whose observations are in `frames`."""

    steps: Ring
    frames: Frames

    @property
    def size(self) -> Int[Array, ""]:
        return self.steps.size

    @property
    def additions(self) -> Int[Array, ""]:
        return self.steps.additions

    @property
    def usable(self) -> Int[Array, ""]:
        """How many of the newest rows still have both frames. The first came at most two to an environment earlier."""
        rows, in_one_step = self.steps.rows, 2 * len(self.frames.latest)
        earliest = rows.after.observation - in_one_step
        if rows.following is not None:  # Its `after` may be far ahead. A later row's `before` is at most this far back.
            earliest = rows.before.observation - 2 * in_one_step
        return (self.frames.holds(earliest) & (jnp.arange(self.steps.capacity) < self.size)).sum()

    def sample(self, key: Array, shape: tuple[int, ...]) -> Int[Array, "..."]:
        usable = self.usable
        offsets = jax.random.randint(key, shape, 0, jnp.maximum(usable, 1))
        return (self.steps.head - usable + offsets) % self.steps.capacity

    def take(self, places: Int[Array, "..."]) -> Tree:
        rows = self.steps.take(places)
        return rows._replace(before=self.frames.fetch(rows.before), after=self.frames.fetch(rows.after))
