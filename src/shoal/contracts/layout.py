"""The translation between an environment's own arrangement of observations and actions, and shoal's.

Inside shoal every array has an agent axis, and unequal agents are padded. Worker processes use this module, so it does
not import JAX: `xp` is NumPy or `jax.numpy`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from numbers import Number
from typing import Any, Literal

import numpy as np

from shoal.contracts.actions import covering, joined, legal, mask_rows, own_mask, padded, unjoined
from shoal.contracts.one_hot import OneHot
from shoal.contracts.spaces import (
    ActionSpace,
    ArraySpec,
    Box,
    Codes,
    Discrete,
    field,
    leaves,
    map_leaves,
)
from shoal.support.console import say

notice = cache(say)
"""Says a thing once, however many instances of an environment meet it."""


class OutsideSpace(ValueError):
    """An observation or a mask does not fit the space that its environment declares."""


def encoded_spec(space: ArraySpec | Codes) -> ArraySpec:
    """The spec that one part of an observation has inside shoal, where codes are one-hot."""
    return space if isinstance(space, ArraySpec) else ArraySpec(OneHot.of(space).shape)


def with_image_scale(tree: Any) -> Any:
    """The spaces in `tree`, with 255 as the scale of every byte."""
    return map_leaves(lambda leaf: replace(leaf, byte_scale=255) if isinstance(leaf, ArraySpec) else leaf, tree)


def encode(space: ArraySpec | Codes, value: Any, xp: Any, checked: bool) -> Any:
    """One part of an observation as shoal holds it. If `checked`, a value outside its space is an error."""
    checked = checked and (xp is np or isinstance(value, np.ndarray | Number))  # A traced value cannot be read.
    if not isinstance(space, ArraySpec):
        one_hot = OneHot.of(space)
        flags = one_hot.encode(value, xp)
        if checked and np.count_nonzero(flags) < len(one_hot.sizes):
            raise OutsideSpace(_outside_codes(space, value))
        return flags
    if checked and space.dtype == "uint8":
        _check_bytes(np.asarray(value), space.byte_scale)
    array = xp.array(value, space.dtype)  # A copy, since environments reuse their buffers.
    if array.shape != space.shape and not array.size == math.prod(space.shape) == 1:
        raise OutsideSpace(f"an observation has shape {array.shape}, but its space says {space.shape}")
    return array.reshape(space.shape)


def _outside_codes(space: Codes, value: Any) -> str:
    one_hot = OneHot.of(space)
    index, code, start, size = next(
        (index, code, start, size)
        for index, (code, start, size) in enumerate(zip(np.ravel(value), one_hot.starts, one_hot.sizes, strict=True))
        if code not in start + np.arange(size)
    )
    what = "an observation" if isinstance(space, Discrete) else f"entry {index} of a MultiDiscrete observation"
    return (
        f"{what} is {code}, but its space, Discrete({size}, start={start}), "
        f"holds only the integers from {start} to {start + size - 1}"
    )


def _check_bytes(value: np.ndarray, scale: int) -> None:
    if value.dtype != np.uint8:
        fits = (value >= 0) & (value <= 255)
        if value.dtype.kind == "f":
            fits &= value == np.floor(value)
        if not fits.all():
            raise OutsideSpace(
                f"an observation holds {value[~fits][0]}, but its space says uint8, the integers from 0 to 255"
            )
    if scale < 255 and value.max(initial=0) > scale:
        notice(f"An observation of bytes exceeds {scale}, the bound that scales it. Declare its true bound.")


def floats_in(space: Any, value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """By dotted name, the parts of `value` that are float32 inside shoal, other than codes."""
    parts = map_leaves(lambda _, part: np.asarray(part), space, value)
    for (path, leaf), (_, part) in zip(leaves(space, name), leaves(parts), strict=True):
        if isinstance(leaf, ArraySpec) and leaf.dtype == "float32":
            yield path, part


@dataclass(frozen=True)
class Layout:
    """An environment's own arrangement: one bare agent, a dictionary of named agents, or arrays stacked by agent."""

    kind: Literal["single", "named", "stacked"]
    agents: tuple[str, ...]
    observations: tuple[Any, ...]
    actions: tuple[Any, ...]
    """For each agent, a space or nested dictionaries and tuples of them, whose parts shoal joins into one."""
    inside: str | None = None
    """The field that holds the observation proper, where an action mask travels beside it."""
    uses_bounds: bool = True
    """Whether the spaces' bounds apply: values are checked, flattened bytes scaled, and stacked actions offset."""

    def without_bounds(self) -> "Layout":
        """This layout with the spaces' bounds ignored, so that every byte has the scale of an image."""
        return replace(self, observations=with_image_scale(self.observations), uses_bounds=False)

    def of(self, agents: Sequence[int]) -> "Layout":
        """The layout of those agents alone."""
        names, observations, actions = (
            tuple(each[agent] for agent in agents) for each in (self.agents, self.observations, self.actions)
        )
        kind = "single" if self.kind == "named" and len(agents) == 1 else self.kind
        return replace(self, kind=kind, agents=names, observations=observations, actions=actions)

    @cached_property
    def alike(self) -> bool:
        """Whether all agents' observations have one form."""
        return all(with_image_scale(space) == with_image_scale(self.observations[0]) for space in self.observations)

    @cached_property
    def _flat_actions(self) -> list[Any]:
        return list(map(joined, self.actions))

    @cached_property
    def observation(self) -> Any:
        """One agent's observation inside shoal. Unequal observations are flattened and padded with zeros."""
        encoded = [map_leaves(encoded_spec, space) for space in self.observations]
        if self.alike:
            return map_leaves(lambda *specs: max(specs, key=lambda spec: spec.byte_scale), *encoded)
        return ArraySpec((max(sum(math.prod(leaf.shape) for _, leaf in leaves(spec)) for spec in encoded),))

    @cached_property
    def byte_scales(self) -> np.ndarray:
        """What each number of each agent's flat observation has been divided by, where agents are unequal."""
        scales = np.ones((len(self.agents), *self.observation.shape), np.float32)
        for row, space in zip(scales, self.observations if self.uses_bounds else (), strict=False):
            parts = [part for _, part in leaves(map_leaves(encoded_spec, space))]
            own = [np.full(math.prod(part.shape), part.byte_scale if part.dtype == "uint8" else 1) for part in parts]
            row[: sum(map(len, own))] = np.concatenate(own)
        return scales

    @cached_property
    def action(self) -> ActionSpace:
        """The one action space that covers every agent's."""
        return covering(self._flat_actions)

    @cached_property
    def _own_masks(self) -> list[np.ndarray]:
        return [own_mask(space, self.action) for space in self._flat_actions]

    @cached_property
    def _plain_shape(self) -> tuple[int, ...] | None:
        """The observation's shape, if it is one agent's one array of floats."""
        space = self.observations[0]
        plain = self.kind == "single" and not self.inside and isinstance(space, ArraySpec) and space.dtype == "float32"
        return space.shape if plain else None

    @cached_property
    def _has_plain_action(self) -> bool:
        """Whether the action is one agent's one vector of amounts."""
        return self.kind == "single" and isinstance(self.actions[0], Box) and len(self.actions[0].shape) == 1

    def _by_agent(self, value: Any) -> list[Any]:
        if self.kind == "single" or value is None:
            return [value] * len(self.agents)
        if self.kind == "stacked" and isinstance(self.actions[0], dict | tuple) and isinstance(value, dict | tuple):
            return [
                map_leaves(lambda rows, at=at: rows if rows is None else rows[at], value)
                for at in range(len(self.agents))
            ]
        return [value.get(agent) for agent in self.agents] if self.kind == "named" else list(value)

    def pack_observation(self, raw: Any, xp: Any = np, terminal: bool = False) -> Any:
        """The team's observation as shoal holds it. An agent that is absent sees zeros.

        A `terminal` observation is not checked, since nothing learns from its values.
        """
        if xp is np and type(raw) is np.ndarray and raw.shape == self._plain_shape and raw.dtype.kind == "f":
            return raw[None].astype(np.float32)  # The commonest case, which a quick environment would notice.
        checked = self.uses_bounds and not terminal

        def proper(value: Any) -> Any:
            return field(value, self.inside, value) if self.inside else value

        def pack(space: Any, value: Any) -> Any:
            if value is None:
                return map_leaves(lambda spec: xp.zeros(spec.shape, spec.dtype), self.observation)
            try:
                encoded = map_leaves(lambda leaf, part: encode(leaf, part, xp, checked), space, proper(value))
            except OutsideSpace:
                raise
            except KeyError as error:
                raise OutsideSpace(f"an observation lacks the field {error}, which its space declares") from error
            except (ValueError, TypeError, AttributeError) as error:
                raise OutsideSpace(f"an observation does not fit its space, {space} ({error})") from error
            if self.alike:
                return encoded
            if self.uses_bounds:  # Flattening makes them floats, which networks do not scale.
                encoded = map_leaves(
                    lambda leaf, part: part / leaf.byte_scale if part.dtype == "uint8" else part, space, encoded
                )
            flat = xp.concatenate([leaf.ravel().astype("float32") for _, leaf in leaves(encoded)])
            return padded(flat, self.observation.shape, xp)

        def pack_rows(space: Any, rows: Any) -> Any:
            if isinstance(space, ArraySpec):
                return xp.asarray(rows, space.dtype)
            return xp.array([encode(space, row, xp, checked) for row in rows])

        if self.kind == "stacked":
            return map_leaves(pack_rows, self.observations[0], proper(raw))
        return map_leaves(lambda *parts: xp.array(parts), *map(pack, self.observations, self._by_agent(raw)))

    def numbers_in(self, raw: Any) -> Iterator[tuple[str, Any]]:
        """By name, the parts of an observation that `pack_observation` makes float32, as the environment gave them."""
        for agent, space, value in zip(self.agents, self.observations, self._by_agent(raw), strict=True):
            if value is not None:
                proper = field(value, self.inside, value) if self.inside else value
                name = "observation" if self.kind == "single" else f"observation.{agent}"
                yield from floats_in(space, proper, name)

    def mask_in(self, raw: Any) -> Any:
        """The `action_mask` field of an observation or an info dictionary, in the environment's layout."""
        if self.kind == "named":
            return {agent: field(raw.get(agent), "action_mask", None) for agent in self.agents}
        return field(raw, "action_mask", None)

    def pack_mask(self, raw: Any, xp: Any = np) -> Any:
        """The team's action mask as shoal holds it. An agent with no mask may take any of its own actions."""
        checked = self.uses_bounds

        def pack(action: Any, space: Any, own: np.ndarray, mask: Any) -> Any:
            if mask is None or isinstance(space, Box):
                return own
            try:
                if isinstance(self.action, Discrete):
                    return padded(legal(mask, xp, checked).reshape(space.n), own.shape, xp)
                rows = mask_rows(action, mask, xp, checked)
                rows = [padded(legal(row, xp, checked), own.shape[1:], xp) for row in rows]
                return xp.array([*rows, *own[len(rows) :]]) & own
            except (ValueError, TypeError, LookupError) as error:
                raise OutsideSpace(
                    f"an action mask does not fit the action space {action} ({error}). "
                    "It needs one entry for each option of each choice: 1 if that is legal, and 0 if not. If a wrapper "
                    "stacks observations, move the mask from the observation to the info"
                ) from error

        return xp.array(list(map(pack, self.actions, self._flat_actions, self._own_masks, self._by_agent(raw))))

    def unpack_action(self, action: Any) -> Any:
        """The team's action as the environment takes it."""
        if self._has_plain_action:
            return action[0]
        if self.kind == "stacked" and not isinstance(self.actions[0], dict | tuple):
            starts = np.array([getattr(space, "start", 0) for space in self.actions], np.int32)
            shifted = self.uses_bounds and starts.any()
            return action + starts.reshape(len(starts), *[-1] * (action.ndim - 1)) if shifted else action
        if self.kind != "named":
            return unjoined(self.actions[0], action[0] if self.kind == "single" else action, self.action)
        return {
            agent: unjoined(self.actions[index], action[index], self.action) for index, agent in enumerate(self.agents)
        }
