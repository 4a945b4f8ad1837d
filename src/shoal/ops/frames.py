"""Images in replay, each stored once although it ends one step and begins the next."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt

from shoal.contracts.stored import stored_as
from shoal.contracts.types import TimeStep, Transition, Tree
from shoal.ops import trees
from shoal.ops.ring import Ring

_SMALLEST_IMAGE = 64
_SHORT_EPISODE = 16


def has_images(specs: Tree) -> bool:
    return any(
        math.prod(leaf.shape) >= _SMALLEST_IMAGE and (len(leaf.shape) > 1 or leaf.dtype == "uint8")
        for leaf in jax.tree.leaves(specs)
    )


@stored_as("ring", "written", "latest")
class Frames(NamedTuple):
    """A store of observations, numbered as they arrive. An episode of n steps has n + 1."""

    ring: Ring
    """Rows of `(observation, global_state)`."""
    written: UInt[Array, ""]
    """The next frame's number. Only differences are used, so it may wrap."""
    latest: UInt[Array, " env"]
    """The number of each environment's newest frame."""

    @classmethod
    def empty(cls, seen: TimeStep, envs: int, steps: int, time_limit: int, fewest: int) -> "Frames":
        """Room for `steps` steps unless episodes end much sooner than they could, and for `fewest` frames anyway."""
        capacity = max(steps + steps // min(time_limit, _SHORT_EPISODE), fewest) + 3 * envs
        return cls(Ring.empty(_frame(seen), capacity), jnp.uint32(0), jnp.zeros(envs, jnp.uint32))

    def add(self, steps: Transition, valid: Bool[Array, "time env"] | None = None) -> tuple["Frames", Transition]:
        """Stores what is new in the `valid` steps, and gives them back with numbers for observations."""
        valid = jnp.ones_like(steps.first) if valid is None else valid
        unseen = steps.first.at[0].set(steps.first[0] | (self.ring.size == 0))
        new = jnp.stack([unseen & valid, valid], -1)
        frames = jax.tree.map(lambda *pair: jnp.stack(pair, 2), _frame(steps.before), _frame(steps.after))
        numbers = self.written + jnp.cumsum(new, dtype=jnp.uint32).reshape(new.shape) - 1
        after = numbers[..., 1]
        before = jnp.where(unseen, numbers[..., 0], jnp.concatenate([self.latest[None], after[:-1]]))
        added = Frames(self.ring.add(trees.merge_axes(frames, 3), new.ravel()), after[-1, -1] + 1, after[-1])
        return added, numbered(steps, before, after)

    def holds(self, numbers: Array) -> Bool[Array, "..."]:
        """Whether each of these frames has not yet been overwritten."""
        return self.written - numbers <= self.ring.capacity

    def fetch(self, timestep: TimeStep) -> TimeStep:
        """The time step with its observation and global state in place of their number."""
        age = (self.written - timestep.observation).astype(jnp.int32)
        observation, global_state = self.ring.take((self.ring.head - age) % self.ring.capacity)
        return timestep._replace(observation=observation, global_state=global_state)


def _frame(timestep: TimeStep) -> Tree:
    return timestep.observation, timestep.global_state


def numbered(steps: Transition, before: Array, after: Array) -> Transition:
    """The steps with frame numbers in place of their observations and global states."""
    return steps._replace(
        before=steps.before._replace(observation=before, global_state=None),
        after=steps.after._replace(observation=after, global_state=None),
    )
