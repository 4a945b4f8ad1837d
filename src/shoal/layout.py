"""The translation between an environment's own arrangement of observations and actions, and shoal's.

Inside shoal every array has an agent axis, and unequal agents are padded. Worker processes use this module, so it does
not import JAX: `xp` is NumPy or `jax.numpy`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shoal.errors import UsageError
from shoal.spaces import ActionSpace, ArraySpec, Box, Discrete, MultiDiscrete, field, leaves, map_leaves


class OutsideSpace(ValueError):
    """An observation or a mask does not fit the space that its environment declares."""


def _encoded_spec(space: ArraySpec | Discrete) -> ArraySpec:
    return ArraySpec((space.n,)) if isinstance(space, Discrete) else space


def _encode(space: ArraySpec | Discrete, value: Any, xp: Any) -> Any:
    if isinstance(space, Discrete):
        return (xp.arange(space.n) == xp.asarray(value).reshape(()) - space.start).astype("float32")
    array = xp.array(value, space.dtype)  # A copy, since environments reuse their buffers.
    if array.shape != space.shape and not array.size == math.prod(space.shape) == 1:
        raise OutsideSpace(f"an observation has shape {array.shape}, but its space says {space.shape}")
    return array.reshape(space.shape)


def _padded(array: Any, shape: Sequence[int], xp: Any) -> Any:
    widths = [(0, want - have) for want, have in zip(shape, array.shape, strict=True)]
    return array if array.shape == tuple(shape) else xp.pad(array, widths)


@dataclass(frozen=True)
class Layout:
    """An environment's own arrangement: one bare agent, a dictionary of named agents, or arrays stacked by agent."""

    kind: Literal["single", "named", "stacked"]
    agents: tuple[str, ...]
    observations: tuple[Any, ...]
    actions: tuple[ActionSpace, ...]
    inside: str | None = None
    """The field that holds the observation proper, where an action mask travels beside it."""

    @cached_property
    def _alike(self) -> bool:
        return all(space == self.observations[0] for space in self.observations)

    @cached_property
    def observation(self) -> Any:
        """One agent's observation inside shoal. Unequal observations are flattened and padded with zeros."""
        encoded = [map_leaves(_encoded_spec, space) for space in self.observations]
        if self._alike:
            return encoded[0]
        return ArraySpec((max(sum(math.prod(leaf.shape) for _, leaf in leaves(spec)) for spec in encoded),))

    @cached_property
    def action(self) -> ActionSpace:
        """The one space that covers every agent's."""
        spaces: Any = self.actions
        if len({type(space) for space in spaces}) > 1:
            raise UsageError("The agents' actions are of different kinds. No algorithm suits that: give them one kind.")
        if isinstance(spaces[0], Discrete):
            return Discrete(max(space.n for space in spaces))
        rows = [np.ravel(space.sizes if isinstance(space, MultiDiscrete) else space.low) for space in spaces]

        def table(rows: list[np.ndarray]) -> np.ndarray:
            return np.stack([_padded(row, [max(map(len, rows))], np) for row in rows])

        if isinstance(spaces[0], MultiDiscrete):
            return MultiDiscrete(tuple(table(rows).max(0).tolist()))
        return Box(table(rows), table([np.ravel(space.high) for space in spaces]))

    @cached_property
    def _own_masks(self) -> list[np.ndarray]:
        own = [
            np.ones(np.size(space.low), bool) if isinstance(space, Box) else space.full_mask for space in self.actions
        ]
        masks = [_padded(mask, self.action.full_mask.shape, np).copy() for mask in own]
        if isinstance(self.action, MultiDiscrete):
            for mask in masks:
                mask[:, 0] = True  # A choice that an agent lacks has one option, and so no entropy.
        return masks

    def _by_agent(self, value: Any) -> list[Any]:
        if self.kind == "single" or value is None:
            return [value] * len(self.agents)
        return [value.get(agent) for agent in self.agents] if self.kind == "named" else list(value)

    def pack_observation(self, raw: Any, xp: Any = np) -> Any:
        """The team's observation. An agent that is absent sees zeros."""

        def proper(value: Any) -> Any:
            return field(value, self.inside, value) if self.inside else value

        def pack(space: Any, value: Any) -> Any:
            if value is None:
                return map_leaves(lambda spec: xp.zeros(spec.shape, spec.dtype), self.observation)
            encoded = map_leaves(lambda leaf, part: _encode(leaf, part, xp), space, proper(value))
            if self._alike:
                return encoded
            flat = xp.concatenate([leaf.ravel().astype("float32") for _, leaf in leaves(encoded)])
            return _padded(flat, self.observation.shape, xp)

        if self.kind == "stacked":
            return map_leaves(lambda spec, part: xp.asarray(part, spec.dtype), self.observation, proper(raw))
        return map_leaves(lambda *parts: xp.array(parts), *map(pack, self.observations, self._by_agent(raw)))

    def mask_in(self, raw: Any) -> Any:
        """The `action_mask` field of an observation or an info dictionary, in the environment's layout."""
        if self.kind == "named":
            return {agent: field(raw.get(agent), "action_mask", None) for agent in self.agents}
        return field(raw, "action_mask", None)

    def pack_mask(self, raw: Any, xp: Any = np) -> Any:
        def pack(space: ActionSpace, own: np.ndarray, mask: Any) -> Any:
            if mask is None or isinstance(space, Box):
                return own
            if isinstance(space, MultiDiscrete):
                if np.ndim(mask[0]) == 0:
                    mask = xp.split(xp.asarray(mask), np.cumsum(space.sizes)[:-1])
                rows = [_padded(xp.asarray(row, bool), own.shape[1:], xp) for row in mask]
                return xp.array([*rows, *own[len(rows) :]]) & own
            return _padded(xp.asarray(mask, bool).reshape(space.n), own.shape, xp)

        return xp.array(list(map(pack, self.actions, self._own_masks, self._by_agent(raw))))

    def unpack_action(self, action: Any) -> Any:
        """The team's action as the environment takes it."""

        def unpack(space: ActionSpace, own: Any) -> Any:
            if isinstance(space, Box):
                return own[: np.size(space.low)].reshape(np.shape(space.low))
            if isinstance(space, MultiDiscrete):
                return own[: len(space.sizes)] + np.int32(space.start)
            return own + space.start

        if self.kind == "stacked":
            return action
        actions = [unpack(space, action[index]) for index, space in enumerate(self.actions)]
        return actions[0] if self.kind == "single" else dict(zip(self.agents, actions, strict=True))
