"""Uniform replay of steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from shoal.contracts.spaces import ArraySpec, Box, action_dtype
from shoal.contracts.stored import stored_as
from shoal.contracts.types import EnvSpec, TimeStep, Transition
from shoal.ops import frames, returns, trees
from shoal.ops.frames import FrameReplay, Frames
from shoal.ops.lookahead import Following, LookaheadReplay, Recent
from shoal.ops.replay import Ring

_FLAG: Any = ArraySpec((), "bool")
ReplayState = Ring | FrameReplay | LookaheadReplay


def without_turns(steps: Transition) -> Transition:
    """For a learner that does not heed who is `acting`, in a game whose waiting players have an action for that."""
    return steps._replace(before=steps.before._replace(acting=None), after=steps.after._replace(acting=None))


@stored_as("before", "action", "after", "following")
class Batch(NamedTuple):
    """Replayed steps, with axes `batch agent`.

    Args:
        before: What the agents saw: `observation`, `alive`, and `action_mask` and `global_state` where they are kept.
        action: What they did. Continuous actions are scaled to [-1, 1].
        after: The same fields from before any reset, with `reward` and `terminated`. With an `n_step` above 1, it
            is up to that many steps later, and has no `reward`.
        following: Then, the `rewards` on the way there, and their `span`.

    Example:
        >>> buffer = ops.ReplayBuffer(spec, 100, num_envs=2, length=4)
        >>> batch = buffer.sample(buffer.add(buffer.init(), steps), key, 7)
        >>> isinstance(batch, ops.Batch), batch.after.reward.shape
        (True, (7, 1))
    """

    before: TimeStep
    action: Array
    after: TimeStep
    following: Following | None = None

    def target(self, next_value: Float[Array, "*batch agent"], gamma: float) -> Float[Array, "*batch agent"]:
        """r_t + ... + gamma^(m-1) r_{t+m-1} + gamma^m (1 - terminated) V(`after`), where that is m steps later."""
        if self.following is None:
            return returns.td_target(self.after, next_value, gamma)
        rewards, span = self.following
        earned = (gamma ** jnp.arange(rewards.shape[-2])[:, None] * rewards).sum(-2)
        discount: Any = gamma ** span[..., None]
        return returns.td_target(self.after._replace(reward=earned), next_value, discount)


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
        n_step: How many rewards each step keeps, for `Batch.target`. A step enters once those have been collected.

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
    n_step: int = 1

    def init(self) -> ReplayState:
        """The state with no steps."""
        spec, agents = self.spec, self.spec.num_agents
        seen = TimeStep(
            jax.tree.map(lambda leaf: ArraySpec((agents, *leaf.shape), leaf.dtype), spec.observation),
            ArraySpec((agents,)),
            _FLAG,
            _FLAG,
            alive=ArraySpec((agents,), "bool"),
            action_mask=ArraySpec(spec.full_mask.shape, "bool"),
            global_state=spec.global_state if self.global_state else None,
            acting=ArraySpec((agents,), "bool") if spec.turns else None,
        )
        action = ArraySpec((agents, *spec.action.action_shape), action_dtype(spec.action))
        images = None
        if self.frames_once and frames.has_images((spec.observation, seen.global_state)):
            at_once = 2 * self.num_envs * (self.length + 2 * (self.n_step - 1))
            images = Frames.empty(seen, self.num_envs, self.capacity, spec.time_limit, at_once)
            seen = frames.numbered(seen, frames.NUMBER)
        following: Any = Following(*trees.zeros((ArraySpec((self.n_step, agents)), ArraySpec((), "int32"))))
        ring = Ring.empty(self._row(seen, action, seen, following if self.n_step > 1 else None), self.capacity)
        rows = ring if images is None else FrameReplay(ring, images)
        if self.n_step == 1:
            return rows
        step = self._kept(Transition(seen, _FLAG, {}, action, {}, seen))
        return LookaheadReplay(rows, Recent(*trees.zeros((step, _FLAG), (self.n_step - 1, self.num_envs))))

    def add(self, replay: ReplayState, steps: Transition, real: Bool[Array, "time env"] | None = None) -> ReplayState:
        """The state with the collected `steps` in it, or only those that are `real`."""
        rows, recent = replay if isinstance(replay, LookaheadReplay) else (replay, None)
        ring, images = rows if isinstance(rows, FrameReplay) else (rows, None)
        steps, following = steps if self.global_state else steps.without_global_state(), None
        steps = steps if self.spec.turns else without_turns(steps)
        if images is not None:
            images, steps = images.add(steps, real)
        if recent is not None:
            recent = recent._replace(real=recent.real & (ring.additions > 0))  # A resume may have emptied the buffer.
            real = jnp.ones_like(steps.first) if real is None else real
            recent, steps, following, real = recent.add(self._kept(steps), real)
        action = self.spec.action.to_unit(steps.action) if isinstance(self.spec.action, Box) else steps.action
        new = trees.merge_axes(self._row(steps.before, action, steps.after, following), 2)
        ring = ring.add(new, None if real is None else real.ravel())
        rows = ring if images is None else FrameReplay(ring, images)
        return rows if recent is None else LookaheadReplay(rows, recent)

    def sample(self, replay: ReplayState, key: Array, batch_size: int) -> Batch:
        """Steps drawn uniformly, with replacement."""
        return replay.take(replay.sample(key, (batch_size,)))

    def _kept(self, steps: Transition) -> Transition:
        return steps.without_info()._replace(carry={}, extras={})

    def _row(self, before: TimeStep, action: Any, after: TimeStep, following: Following | None) -> Batch:
        unused = ["truncated", "info", *(["action_mask"] if isinstance(self.spec.action, Box) else [])]
        dropped: Any = dict.fromkeys(unused)
        # So that a one-step target is an error with these rows, rather than wrong.
        after = after._replace(reward=None) if following else after
        before = before._replace(reward=None, terminated=None, **dropped)
        return Batch(before, action, after._replace(**dropped), following)
