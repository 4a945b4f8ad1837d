"""The first steps of JAX environments' next episodes, computed ahead.

Under `vmap` a conditional reset would be computed for every environment at every step, and a reset may cost hundreds of
steps. Start n of an environment depends on nothing but its key and n, so when it is computed changes no episode.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from shoal.contracts.types import Tree
from shoal.ops import parallel, trees

Compute = Callable[[Int[Array, " env"]], Tree]
"""From the number of an episode for each environment, to those episodes' starts."""
_DEEPEST = 128
_MOST_QUEUED_BYTES = 2**29


class Spare(NamedTuple):
    """One start for each environment. All are renewed when one is needed and missing, by a branch in the step."""

    start: Tree
    held: Bool[Array, " env"]

    @classmethod
    def empty(cls, blank: Tree, count: int) -> "Spare":
        return cls(blank, jnp.zeros(count, bool))

    def take(self, wanted: Array, started: Array, compute: Compute) -> tuple["Spare", Tree]:
        """What is left once the environments that are `wanted` have used theirs, and everyone's next start."""
        missing = parallel.across_seeds((wanted & ~self.held).any())
        start = jax.lax.cond(missing, lambda: compute(started), lambda: self.start)
        return Spare(start, (self.held | missing) & ~wanted), start


class Queue(NamedTuple):
    """Several starts for each environment, renewed between runs of steps, so that a step waits for no host.

    How many a run will use is not known before it. `play` stocks what the last run suggests, and in the rare case that
    an environment used more, stocks more and plays the run again.
    """

    starts: Tree
    """With axes `env slot`. Start n lies in slot n modulo the depth."""
    computed: Int[Array, " env"]
    """The number of the first start that has not been computed. If it is below `started`, the queue is empty."""
    used: Int[Array, " env"]
    """How many the last run of steps took."""

    @classmethod
    def empty(cls, blank: Tree, count: int) -> "Queue":
        depth = int(np.clip(_MOST_QUEUED_BYTES // trees.size_in_bytes(blank), 1, _DEEPEST))
        slots = jax.tree.map(lambda leaf: jnp.zeros((count, depth, *leaf.shape[1:]), leaf.dtype), blank)
        return cls(slots, jnp.zeros(count, jnp.int32), jnp.zeros(count, jnp.int32))

    @property
    def depth(self) -> int:
        return jax.tree.leaves(self.starts)[0].shape[1]

    def take(self, wanted: Array, started: Array, compute: Compute) -> tuple["Queue", Tree]:
        """The queue itself, and everyone's next start.

        One that has not been stocked is the last that has. A blank state could make a loop in `step` run for ever.
        """
        slot = jnp.minimum(started, self.computed - 1) % self.depth
        return self, trees.take(self.starts, (jnp.arange(len(started)), slot))

    def play(
        self, run: Callable[["Queue"], tuple[Tree, Array]], length: int, started: Array, compute: Compute
    ) -> tuple["Queue", Tree]:
        """Calls `run`, which takes `length` steps, at most the depth, and gives its result and the new `started`."""

        def attempt(last: tuple[Queue, Tree]) -> tuple[Queue, Tree]:
            queue = last[0]._stocked(jnp.minimum(last[0].used.max() * 3 // 2 + 1, length), started, compute)
            result, after = run(queue)
            return queue._replace(used=after - started), result

        def unsound(loop: tuple[Any, tuple[Queue, Tree]]) -> Array:
            untried, (queue, _) = loop
            return untried | parallel.across_seeds((started + queue.used > queue.computed).any())

        start = self._replace(computed=jnp.maximum(self.computed, started)), trees.zeros(jax.eval_shape(run, self)[0])
        return jax.lax.while_loop(unsound, lambda loop: (False, attempt(loop[1])), (True, start))[1]

    def _stocked(self, fewest: Array, started: Array, compute: Compute) -> "Queue":
        """With at least that many for each. In each round, every environment that has room computes one more."""
        everyone = jnp.arange(len(started))

        def add_one(queue: Queue) -> Queue:
            has_room = queue.computed - started < self.depth
            slot, new = jnp.where(has_room, queue.computed % self.depth, self.depth), compute(queue.computed)
            starts = jax.tree.map(
                lambda slots, rows: slots.at[everyone, slot].set(rows, mode="drop"), queue.starts, new
            )
            return queue._replace(starts=starts, computed=queue.computed + has_room)

        def is_short(queue: Queue) -> Array:
            return parallel.across_seeds((queue.computed - started < fewest).any())

        return jax.lax.while_loop(is_short, add_one, self)
