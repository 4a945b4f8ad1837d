"""The state of a `SequenceBuffer`, which keeps a priority for each sequence, and sampling by those priorities."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from shoal.contracts.stored import stored_as
from shoal.contracts.types import Tree
from shoal.ops.frames import Frames
from shoal.ops.replay import Ring


@stored_as("ring", "frames")
class SequenceReplay(NamedTuple):
    """Each addition is one block of steps from every environment. A sequence is `span` successive blocks of one.

    A block's priority is that of the sequence that starts there. It is zero until that sequence is complete, and
    since the ring overwrites oldest first, no sequence with a priority crosses the write head.
    """

    ring: Ring
    """Its rows are `(block, priority)`."""
    frames: Frames | None = None
    """Where the blocks' observations are, if they are images."""

    @classmethod
    def empty(cls, block: Tree, additions: int, envs: int) -> "SequenceReplay":
        return cls(Ring.empty((block, jax.ShapeDtypeStruct((), jnp.float32)), additions * envs))

    @property
    def priorities(self) -> Float[Array, " place"]:
        return self.ring.rows[1]

    def add(self, blocks: Tree, span: int) -> "SequenceReplay":
        """Sequences that this completes get the highest priority in the buffer."""
        envs, highest = len(jax.tree.leaves(blocks)[0]), self.priorities.max()
        added = self._replace(ring=self.ring.add((blocks, jnp.zeros(envs))))
        completed = (added.ring.head - span * envs + jnp.arange(envs)) % added.ring.capacity
        return added.reprioritised(completed, jnp.where(highest > 0, highest, 1.0) * (added.ring.size >= span * envs))

    def reprioritised(self, places: Int[Array, " batch"] | slice, priorities: Array) -> "SequenceReplay":
        blocks, old = self.ring.rows
        return self._replace(ring=self.ring._replace(rows=(blocks, old.at[places].set(priorities))))

    def take(self, places: Int[Array, " batch"], span: int, envs: int) -> Tree:
        """With leading axes `batch block`."""
        return self.ring.take((places[:, None] + envs * jnp.arange(span)) % self.ring.capacity)[0]


def sample(priorities: Array, key: Array, count: int, exponent: float, importance: float) -> tuple[Array, Array]:
    """Places with P(i) proportional to p_i^exponent, and weights P(i)^-importance over their largest.

    This follows Schaul et al. 2016. The total is summed afresh each time, so it cannot drift.
    """
    mass = jnp.where(priorities > 0, priorities**exponent, 0)
    places = jax.random.choice(key, len(mass), (count,), p=mass)
    places = jnp.where(mass[places] > 0, places, mass.argmax())  # Rounding in a parallel sum can leave a sliver.
    return places, (mass[places].min() / mass[places]) ** importance
