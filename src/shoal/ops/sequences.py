"""Replay of sequences, uniformly or by priority. They may be one step long, and the policy need have no core."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from shoal.contracts.spaces import Box
from shoal.contracts.stored import stored_as
from shoal.contracts.types import Carry, EnvSpec, TimeStep, Transition, Tree
from shoal.ops import frames, priorities, trees
from shoal.ops.frames import Frames
from shoal.ops.priorities import SequenceReplay
from shoal.ops.transitions import without_turns


@stored_as("carry", "first", "before", "action", "after")
class Sequences(NamedTuple):
    """Replayed sequences, which run on across the ends of episodes. All but `carry` have axes `time sequence`.

    Args:
        carry: The policy's, from before the first step, with axes `sequence agent`.
        first: Whether each step began an episode.
        before: What the agents saw.
        action: What they did.
        after: What followed, from before any reset.

    Example:
        >>> buffer = ops.SequenceBuffer(spec, {}, capacity=64, num_envs=2, period=4, length=3)
        >>> batch = buffer.take(buffer.add(buffer.init(), steps), jnp.arange(2))
        >>> isinstance(batch, ops.Sequences), batch.first.shape
        (True, (3, 2))
    """

    carry: Carry
    first: Array
    before: TimeStep
    action: Array
    after: TimeStep

    def during(self, times: slice) -> "Sequences":
        """Only those steps. The carry stays as it is."""
        return trees.take(self._replace(carry={}), times)._replace(carry=self.carry)


@dataclass(frozen=True)
class SequenceBuffer:
    """Overlapping sequences from each environment's stream, to sample by priority (Kapturowski et al. 2019).

    You keep its state in your own. That has the `priorities` of its places, and a new sequence gets the highest.

    Args:
        spec: The environment's.
        carry: The policy's initial carry, or its shapes.
        capacity: How many steps.
        num_envs: Environments in each addition.
        period: Steps of each in each addition, and so between the starts of sequences.
        length: Steps in a sequence.
        frames_once: If false, an image is stored with both steps that it belongs to.
        global_state: Whether to keep that too.

    Example:
        >>> buffer = ops.SequenceBuffer(spec, {}, capacity=64, num_envs=2, period=4, length=3)
        >>> replay = buffer.add(buffer.init(), steps)
        >>> places, importance = buffer.sample(replay.priorities, key, 5, 0.9, 0.6)
        >>> buffer.take(replay, places).action.shape
        (3, 5, 1, 1)
    """

    spec: EnvSpec
    carry: Carry
    capacity: int
    num_envs: int
    period: int
    length: int
    frames_once: bool = True
    global_state: bool = False

    @property
    def _span(self) -> int:
        return -(-self.length // self.period)

    @property
    def fewest_steps(self) -> int:
        """How many steps it must hold before any sequence is complete."""
        return self._span * self.num_envs * self.period

    def init(self) -> SequenceReplay:
        """The state with no steps."""
        spec, agents, flag = self.spec, self.spec.num_agents, jnp.zeros((), bool)
        observation = trees.zeros(spec.observation, (agents,))
        alive, mask = jnp.zeros(agents, bool), jnp.asarray(spec.full_mask)
        state = trees.zeros(spec.global_state) if self.global_state else None
        seen = TimeStep(
            observation, jnp.zeros(agents), flag, flag, alive, mask, state, acting=alive if spec.turns else None
        )
        images = None
        if self.frames_once and frames.has_images((spec.observation, spec.global_state if self.global_state else None)):
            images = Frames.empty(seen, self.num_envs, self.capacity, spec.time_limit, 2 * self.fewest_steps)
            seen = frames.numbered(seen, trees.zeros(frames.NUMBER))
        action = jnp.zeros((agents, *spec.action.action_shape), float if isinstance(spec.action, Box) else int)
        step = Transition(seen, flag, trees.zeros(self.carry), action, {}, seen)
        block = trees.take(_blocks(trees.repeat(trees.repeat(step, 1), self.period)), 0)
        additions = self.capacity // (self.num_envs * self.period)
        return SequenceReplay.empty(block, additions, self.num_envs)._replace(frames=images)

    def add(self, replay: SequenceReplay, steps: Transition) -> SequenceReplay:
        """The state with the collected `steps` in it."""
        steps = steps if self.global_state else steps.without_global_state()
        steps = steps if self.spec.turns else without_turns(steps)
        if replay.frames is None:
            return replay.add(_blocks(steps), self._span)
        images, steps = replay.frames.add(steps)
        replay = replay._replace(frames=images).add(_blocks(steps), self._span)
        blocks, priority = replay.ring.rows
        return self.with_priorities(replay, priority * images.holds(blocks.before.observation[:, 0]))

    def steps_in(self, replay: SequenceReplay) -> Int[Array, ""]:
        """How many steps it holds."""
        return replay.ring.size * self.period

    def sample(
        self, priority: Float[Array, " place"], key: Array, count: int, exponent: float, importance_exponent: float
    ) -> tuple[Int[Array, " sequence"], Float[Array, " sequence"]]:
        """Places in proportion to `priority ** exponent`, and their importance weights (Schaul et al. 2016)."""
        return priorities.sample(priority, key, count, exponent, importance_exponent)

    def sample_uniformly(self, replay: SequenceReplay, key: Array, count: int) -> Int[Array, " sequence"]:
        """Places of whole sequences, whatever their priorities. Unless it holds images, the cost is not its size."""
        ring, unfinished = replay.ring, (self._span - 1) * self.num_envs
        newest, usable = ring.head - unfinished - 1, ring.size - unfinished
        if replay.frames:  # Those of the oldest sequences may have been overwritten.
            age = (newest - jnp.arange(ring.capacity)) % ring.capacity
            usable = jnp.min(age, where=replay.priorities == 0, initial=ring.capacity)
        return (newest - jax.random.randint(key, (count,), 0, jnp.maximum(usable, 1))) % ring.capacity

    def take(self, replay: SequenceReplay, places: Int[Array, " sequence"]) -> Sequences:
        """The sequences that start at those places."""
        blocks = replay.take(places, self._span, self.num_envs)

        def joined(leaf: Array) -> Array:
            return leaf.reshape(len(leaf), -1, *leaf.shape[3:]).swapaxes(0, 1)[: self.length]

        batch = jax.tree.map(joined, blocks._replace(carry={}))
        if replay.frames:
            batch = batch._replace(before=replay.frames.fetch(batch.before), after=replay.frames.fetch(batch.after))
        return batch._replace(carry=trees.take(blocks.carry, (slice(None), 0)))

    def with_priorities(self, replay: SequenceReplay, priority: Float[Array, " place"]) -> SequenceReplay:
        """The state with these priorities for all of its places."""
        return replay.reprioritised(slice(None), priority)


def _blocks(steps: Transition) -> Sequences:
    """One addition as a row for each environment, with the carry from before its first step."""
    before = steps.before._replace(terminated=None, truncated=None, info=None)
    timed: Tree = Sequences({}, steps.first, before, steps.action, steps.after._replace(info=None))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), timed)._replace(carry=trees.take(steps.carry, 0))
