"""What the adapters of JAX suites have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts import spaces
from shoal.contracts.layout import Layout
from shoal.contracts.one_hot import OneHot
from shoal.contracts.spaces import ArraySpec
from shoal.contracts.types import EnvSpec, Tree
from shoal.envs import gym_spaces
from shoal.envs.reading import Reading
from shoal.envs.rivals import Teams
from shoal.support.errors import UsageError


class Adapter:
    """A suite's environment as an `Env`, with the facts that `JaxEnv` cannot work out."""

    metrics: tuple[str, ...] = ()
    drawn_as = ".gif"
    """The kind of file that its `animate` writes."""
    waits_by_acting = False
    """Whether those who wait have one legal action, which does nothing, so that an algorithm need not know turns."""
    self_play = False
    """Whether one policy should play every seat, unless the user says otherwise."""
    shows_integers = False
    """Whether it has made wide integers of the observation float32, which rounds large ones."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading

    def describe(self, layout: Layout, time_limit: int | None, teams: Teams = None) -> None:
        """Sets the spec. The `time_limit` is the user's or the suite's, if either gave one."""
        self.layout = layout
        self.limit_is_default = time_limit is None
        self.spec = EnvSpec(
            len(layout.agents),
            layout.action,
            time_limit or EnvSpec.time_limit,
            self.metrics,
            layout=layout,
            teams=teams,
        )

    def observation_spec(self, seen: Tree, declared: Callable[[], Any] | None = None, codes: bool = True) -> Tree:
        """The space of the traced observation `seen`, since some tasks declare a shape that they do not return.

        The `declared` space need not exist. It gives the bounds of bytes and, with `codes`, says which parts are codes.
        """

        def describe(part: Tree, space: Any) -> Tree:
            parts = getattr(space, "spaces", space)
            if isinstance(part, dict):
                return {name: describe(value, spaces.field(parts, name, None)) for name, value in part.items()}
            if isinstance(part, tuple):
                parts = parts if isinstance(parts, list | tuple) and len(parts) == len(part) else [None] * len(part)
                return tuple(map(describe, part, parts))
            found = gym_spaces.codes(space) if codes and self.reading.one_hot_codes else None
            if found and OneHot.of(found).raw_shape == part.shape:
                return found
            return ArraySpec.of(part.shape, part.dtype, getattr(space, "high", getattr(space, "maximum", 255)))

        seen = spaces.plain(seen)
        self.shows_integers |= has_wide_integers(seen)
        try:
            space = declared() if declared else None
        except Exception:  # A task that declares none raises whatever it likes.
            space = None
        return describe(seen, space)

    def packed_mask(self, raw: Any) -> Any:
        """The team's mask, from the suite's own layout. It is `None` if there is none that can be obeyed."""
        obeyed = jax.tree.leaves(raw) and not isinstance(self.layout.action, spaces.Box)
        return self.layout.pack_mask(raw, jnp) if obeyed else None

    def shares_reward(self) -> bool:
        """Whether each agent's reward is a copy of the team's."""
        return False


def any_key() -> Array:
    """A fixed random key, for calls whose shapes are all that matters."""
    return jax.random.PRNGKey(0)


def has_wide_integers(observation: Tree) -> bool:
    return any(jnp.result_type(leaf) in ("int32", "uint32", "int64", "uint64") for leaf in jax.tree.leaves(observation))


def merged(*infos: Tree) -> dict[str, Any]:
    """Nested values under their dotted names. A later one replaces an earlier one of the same name."""
    return {name: value for info in infos for name, value in spaces.leaves(spaces.plain(info))}


def refuse_longer(time_limit: int | None, fixed: int, remedy: str) -> None:
    """Refuses a time limit beyond `fixed`, a task's own limit that shoal cannot move."""
    if time_limit and time_limit > fixed:
        raise UsageError(f"env.time_limit={time_limit} cannot be had: this task ends itself at step {fixed}. {remedy}")
