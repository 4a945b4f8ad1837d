"""Replay of steps together with the rewards that followed them, for n-step targets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from shoal.contracts.stored import stored_as
from shoal.contracts.types import Transition, Tree
from shoal.ops import trees


@stored_as("rewards", "span")
class Following(NamedTuple):
    """What an episode paid from one step on."""

    rewards: Float[Array, "*batch n agent"]
    """Zero after the first `span`."""
    span: Int[Array, "*batch"]
    """It is below n where the episode ended sooner."""


@stored_as("steps", "real")
class Recent(NamedTuple):
    """The newest n - 1 steps of each environment, which wait for those that follow them."""

    steps: Transition
    real: Bool[Array, "time env"]

    def add(self, steps: Transition, real: Array) -> tuple["Recent", Transition, Following, Array]:
        """The steps that now wait, those that are complete, what followed these, and which of these are real.

        A complete step has the `after` of its last follower.
        """
        length, n = len(real), len(self.real) + 1
        steps, real = jax.tree.map(lambda old, new: jnp.concatenate([old, new]), (self.steps, self.real), (steps, real))
        ahead = jnp.arange(length)[:, None] + jnp.arange(n)
        # An episode can also end unannounced, when environments restart on a resume or in a new stage.
        goes_on = ~steps.after.done[ahead[:, :-1]] & ~steps.first[ahead[:, 1:]] & real[ahead[:, 1:]]
        span = 1 + jnp.cumprod(goes_on, 1).sum(1)
        rewards = jnp.moveaxis(steps.after.reward[ahead], 1, 2)
        rewards = jnp.where((jnp.arange(n) < span[..., None])[..., None], rewards, 0)
        last = trees.take(steps.after, (ahead[:, :1] + span - 1, jnp.arange(real.shape[1])))
        complete = trees.take(steps, slice(length))._replace(after=last)
        return trees.take(Recent(steps, real), slice(length, None)), complete, Following(rewards, span), real[:length]


@stored_as("rows", "recent")
class LookaheadReplay(NamedTuple):
    """Sampled like its `rows`."""

    rows: Tree
    recent: Recent

    @property
    def size(self) -> Int[Array, ""]:
        return self.rows.size

    @property
    def additions(self) -> Int[Array, ""]:
        return self.rows.additions

    @property
    def usable(self) -> Int[Array, ""]:
        return self.rows.usable

    def sample(self, key: Array, shape: tuple[int, ...]) -> Int[Array, "..."]:
        return self.rows.sample(key, shape)

    def take(self, places: Int[Array, "..."]) -> Tree:
        return self.rows.take(places)
