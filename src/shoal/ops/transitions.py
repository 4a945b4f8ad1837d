"""Uniform replay of single steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool

from shoal.contracts.spaces import ArraySpec, Box
from shoal.contracts.stored import stored_as
from shoal.contracts.types import EnvSpec, TimeStep, Transition
from shoal.ops import frames, trees
from shoal.ops.frames import FrameReplay, Frames
from shoal.ops.replay import Ring

ReplayState = Ring | FrameReplay


@stored_as("before", "action", "after")
class Batch(NamedTuple):
    """Replayed steps, with axes `batch agent`.

    Args:
        before: What the agents saw: `observation`, `alive`, and `action_mask` and `global_state` where they are kept.
        action: What they did. Continuous actions are scaled to [-1, 1].
        after: The same fields from before any reset, with `reward` and `terminated`.

    Example:
        >>> buffer = ops.ReplayBuffer(spec, 100, num_envs=2, length=4)
        >>> batch = buffer.sample(buffer.add(buffer.init(), steps), key, 7)
        >>> isinstance(batch, ops.Batch), batch.after.reward.shape
        (True, (7, 1))
    """

    before: TimeStep
    action: Array
    after: TimeStep


@dataclass(frozen=True)
class ReplayBuffer:
    """Holds the newest steps on the device, and each image only once (Lin 1992).

    Its state is a value that you keep in your own, and checkpoints store only its filled rows. The state has `size`,
    `usable` (fewer, if images of very short episodes have been overwritten) and `additions`.

    Args:
        spec: The environment's.
        capacity: How many steps.
        num_envs: Environments in each addition.
        length: Steps of each in each addition.
        global_state: Whether to keep that too.
        frames_once: If false, an image is stored with both steps that it belongs to.

    Example:
        >>> buffer = ops.ReplayBuffer(spec, capacity=100, num_envs=2, length=4)
        >>> replay = buffer.add(buffer.init(), steps)
        >>> int(replay.size), buffer.sample(replay, key, 32).before.observation.shape
        (8, (32, 1, 3))
    """

    spec: EnvSpec
    capacity: int
    num_envs: int
    length: int
    global_state: bool = False
    frames_once: bool = True

    def init(self) -> ReplayState:
        """The state with no steps."""
        spec, agents = self.spec, self.spec.num_agents
        seen = TimeStep(
            jax.tree.map(lambda leaf: ArraySpec((agents, *leaf.shape), leaf.dtype), spec.observation),
            ArraySpec((agents,)),
            ArraySpec((), "bool"),
            alive=ArraySpec((agents,), "bool"),
            action_mask=ArraySpec(spec.full_mask.shape, "bool"),
            global_state=spec.global_state if self.global_state else None,
        )
        action = ArraySpec((agents, *spec.action.action_shape), "float32" if isinstance(spec.action, Box) else "int32")
        if not (self.frames_once and frames.has_images((spec.observation, seen.global_state))):
            return Ring.empty(self._row(seen, action, seen), self.capacity)
        numbered, at_once = frames.numbered(seen, frames.NUMBER), 2 * self.num_envs * self.length
        return FrameReplay(
            Ring.empty(self._row(numbered, action, numbered), self.capacity),
            Frames.empty(seen, self.num_envs, self.capacity, spec.time_limit, at_once),
        )

    def add(self, replay: ReplayState, steps: Transition, real: Bool[Array, "time env"] | None = None) -> ReplayState:
        """The state with the collected `steps` in it, or only those that are `real`."""
        steps = steps if self.global_state else steps.without_global_state()
        kept = None if real is None else real.ravel()
        if isinstance(replay, Ring):
            return replay.add(self._rows(steps), kept)
        images, steps = replay.frames.add(steps, real)
        return FrameReplay(replay.steps.add(self._rows(steps), kept), images)

    def sample(self, replay: ReplayState, key: Array, batch_size: int) -> Batch:
        """Steps drawn uniformly, with replacement."""
        return replay.take(replay.sample(key, (batch_size,)))

    def _rows(self, steps: Transition) -> Batch:
        action = self.spec.action.to_unit(steps.action) if isinstance(self.spec.action, Box) else steps.action
        return trees.merge_axes(self._row(steps.before, action, steps.after), 2)

    def _row(self, before: TimeStep, action: Any, after: TimeStep) -> Batch:
        unused = ["truncated", "info", *(["action_mask"] if isinstance(self.spec.action, Box) else [])]
        dropped: Any = dict.fromkeys(unused)
        return Batch(before._replace(reward=None, terminated=None, **dropped), action, after._replace(**dropped))
