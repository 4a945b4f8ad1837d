"""Steps Jumanji's tasks, as one agent or as a team. Most of them report a time-out as a termination."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from jumanji import Environment, specs
from jumanji.wrappers import AutoResetWrapper, VmapWrapper, add_obs_to_extras

from shoal.contracts import spaces
from shoal.contracts.layout import Layout
from shoal.contracts.one_hot import OneHot
from shoal.contracts.spaces import Discrete, MultiDiscrete
from shoal.contracts.types import TimeStep, Tree
from shoal.envs import dm_specs
from shoal.envs.in_jax import wrappers
from shoal.envs.in_jax.jax_adapter import Adapter, any_key, merged, refuse_longer
from shoal.envs.reading import Reading
from shoal.support.libraries import is_instance


class Jumanji(Adapter):
    """The base of Jumanji's adapters. `env` is the whole stack of wrappers, and `task` is the layer with the rules."""

    def __init__(self, native: Any, time_limit: int | None, reading: Reading) -> None:
        super().__init__(reading)
        self.task = wrappers.innermost(native, Environment)
        self.env = self.single_episode(native)
        self._patient: Any = None
        limit = self.apply_limit(time_limit)
        self._reset = jax.jit(self.env.reset)
        seen = jax.eval_shape(self._reset, any_key())[1].observation
        self.describe(self.arrange(seen), limit)

    def single_episode(self, native: Any) -> Any:
        return wrappers.rebuilt(native, _single_episode)

    def arrange(self, seen: Tree) -> Layout:
        raise NotImplementedError

    def own_action(self, action: Array) -> Any:
        raise NotImplementedError

    def read(self, timestep: Any) -> TimeStep:
        """Translates the suite's time step: the observation, the reward, the mask and who is alive."""
        raise NotImplementedError

    def _is(self, task: str) -> bool:
        return is_instance(self.task, task, "jumanji")

    def _customers(self) -> int:
        """How many customers a MultiCVRP task has. Its mask has an entry for each, and one for the depot."""
        return self.task.observation_spec.action_mask.shape[-1] - 1

    def reset(self, key: Array) -> tuple[Tree, TimeStep]:
        state, timestep = self._reset(key)
        return state, self._convert(state, timestep, timestep)

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, TimeStep]:
        action = self.own_action(action)
        after, timestep = self.env.step(state, action)
        # The same step under a longer limit says whether it really ended. XLA keeps only what that needs.
        ending = self._patient.step(state, action)[1] if self._patient else timestep
        return after, self._convert(after, timestep, ending)

    def animate(self, states: list[Tree], path: Path) -> None:
        self.env.animate(states, save_path=str(path))

    def spec_of(self, seen: Tree) -> Tree:
        # The suite's own tasks declare counters as discrete, and a position that starts outside its space.
        is_own = wrappers.is_stock(type(self.task).step)
        return self.observation_spec(seen, lambda: self.env.observation_spec, codes=not is_own)

    def apply_limit(self, time_limit: int | None) -> int | None:
        """Makes the task last until the user's limit, and returns the limit that holds."""
        stack = wrappers.layers(self.env)
        if self._is("MultiCVRP"):  # Its last step charges for all that is left, so it does terminate.
            refuse_longer(time_limit, 2 * self._customers(), "That is twice its number of customers.")
            return time_limit or 2 * self._customers()
        own = min((layer.time_limit for layer in stack if wrappers.defines(layer, "time_limit")), default=None)
        if own is None:
            return time_limit
        limit = time_limit or own
        if self._is("MMST"):  # Its state has room for that many moves.
            room = jax.eval_shape(self.task.reset, any_key())[0].connected_nodes.shape[-1]
            refuse_longer(limit, max(own, room), "Return MMST(time_limit=...) from a factory.")
        if any(isinstance(getattr(type(layer), "time_limit", None), property) for layer in stack):
            refuse_longer(limit, own, "Its `time_limit` is a property: make that an attribute.")
        longer = wrappers.with_attribute(self.env, "time_limit", limit + 1)
        if self._is("SearchAndRescue") or not all(wrappers.is_stock(type(layer)) for layer in stack):
            # Rewards or observations may depend on the limit, so it must be the true one.
            self.env, self._patient = wrappers.with_attribute(self.env, "time_limit", limit), longer
        else:
            self.env = longer  # shoal's own limit then comes first.
        return limit

    def _convert(self, state: Tree, timestep: Any, ending: Any) -> TimeStep:
        visible = {name: value for name, value in spaces.plain(state).items() if name != "key"}
        return self.read(timestep)._replace(
            terminated=timestep.last() & ending.last() & jnp.all(ending.discount == 0),
            truncated=timestep.last(),
            info=merged(visible, timestep.extras or {}),
        )


class Solo(Jumanji):
    """A task of one agent. Where the mask is over combinations of its choices, it makes one choice among those."""

    masked = False
    """Whether the observation has a mask that fits the actions."""
    _combined: MultiDiscrete | None = None
    _plays_on = False

    def arrange(self, seen: Tree) -> Layout:
        action, mask = dm_specs.action(self.env.action_spec), mask_shape(seen)
        if isinstance(action, MultiDiscrete) and mask == action.sizes:
            self._combined, action = action, Discrete(math.prod(action.sizes))
        layout = Layout("single", ("agent",), (self.spec_of(seen),), (action,))
        self.masked = bool(self._combined) or mask == layout.action.full_mask.shape
        if mask is not None and not self.masked:
            cause = f"The action mask is not obeyed, because its shape, {mask}, does not fit the actions, {action}."
            self.reading.refuse("mask", cause, "Give it a flag for each option of each choice.")
        # Some of the suite's tasks play on when nothing is legal, and decide for themselves what an action then does.
        self._plays_on = any(base.__module__.startswith("jumanji.environments") for base in type(self.task).__mro__)
        return layout

    def own_action(self, action: Array) -> Any:
        action = self.layout.unpack_action(action)
        if self._combined:
            return jnp.stack(jnp.unravel_index(action, self._combined.sizes)) + np.int32(self._combined.start)
        return action

    def read(self, timestep: Any) -> TimeStep:
        mask = self.packed_mask(self.layout.mask_in(timestep.observation)) if self.masked else None
        return TimeStep(
            self.layout.pack_observation(timestep.observation, jnp),
            jnp.sum(timestep.reward),
            action_mask=_never_empty(mask) if self._plays_on and mask is not None else mask,
        )


class Team(Jumanji):
    """A task of several agents. Each sees its row of `agents_view`, or else its own rows and all that is common."""

    def arrange(self, seen: Tree) -> Layout:
        spec, fields = self.env.action_spec, self.spec_of(seen)
        names = tuple(f"agent_{index}" for index in range(spec.shape[0]))
        low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
        if self._is("MultiCVRP"):  # Its spec counts one node too many.
            high = np.minimum(high, self._customers())
        actions = [
            dm_specs.action(specs.BoundedArray(spec.shape[1:], spec.dtype, *ends))
            for ends in zip(low, high, strict=True)
        ]
        inside = "agents_view" if isinstance(fields, dict) and "agents_view" in fields else None
        own = ("searcher_views", "positions") if self._is("SearchAndRescue") else ("action_mask",)

        def row(leaf: spaces.ArraySpec | spaces.Codes) -> spaces.ArraySpec | spaces.Codes:
            if isinstance(leaf, spaces.ArraySpec):
                return spaces.ArraySpec(leaf.shape[1:], leaf.dtype, leaf.byte_scale)
            codes = OneHot.of(leaf)
            return spaces.choices(np.reshape(codes.sizes, codes.raw_shape).max(0), 0)

        if inside:
            fields = spaces.map_leaves(row, fields[inside])
        elif isinstance(fields, dict):
            fields |= {name: row(fields[name]) for name in own if name in fields}
        return Layout("stacked", names, (fields,) * len(names), tuple(actions), inside)

    def own_action(self, action: Array) -> Any:
        return self.layout.unpack_action(action).astype(self.env.action_spec.dtype)

    def shares_reward(self) -> bool:
        shared = ("SharedDenseRewardFn", "SharedSparseRewardFn")
        return any(is_instance(part, name, "jumanji") for part in vars(self.task).values() for name in shared)

    def read(self, timestep: Any) -> TimeStep:
        layout, observation = self.layout, timestep.observation
        mask, alive = self.packed_mask(layout.mask_in(observation)), None
        if self._is("MMST"):  # An agent that has finished, or is hemmed in, has no legal move.
            mask, alive = _never_empty(mask), mask.any(-1)
        elif jnp.ndim(timestep.discount) and not self._is("LevelBasedForaging"):
            alive = (timestep.discount > 0) | timestep.last()
        if not layout.inside:
            observation = spaces.map_leaves(self._for_each_agent, layout.observations[0], observation)
        return TimeStep(layout.pack_observation(observation, jnp), timestep.reward, alive=alive, action_mask=mask)

    def _for_each_agent(self, space: spaces.ArraySpec | spaces.Codes, part: Array) -> Array:
        shape = space.shape if isinstance(space, spaces.ArraySpec) else OneHot.of(space).raw_shape
        return jnp.broadcast_to(part, (len(self.layout.agents), *shape))


def mask_shape(observation: Tree) -> tuple[int, ...] | None:
    return getattr(spaces.field(observation, "action_mask", None), "shape", None)


def _never_empty(mask: Array) -> Array:
    return mask | ~mask.any(-1, keepdims=True)


def _single_episode(layer: Any) -> Any:
    if isinstance(layer, VmapWrapper):
        return wrappers.removed(layer)
    if isinstance(layer, AutoResetWrapper):  # It stays, since a wrapper above it may read the `next_obs` that it adds.
        keep = add_obs_to_extras if layer.next_obs_in_extras else lambda timestep: timestep
        return wrappers.replaced(layer, _auto_reset=lambda state, timestep: (state, keep(timestep)))
    return layer
