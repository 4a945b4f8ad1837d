"""A greedy policy as a function of named arrays in the environment's own form, which is what `export` writes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.contracts import spaces
from shoal.contracts.one_hot import OneHot
from shoal.contracts.spaces import ArraySpec
from shoal.contracts.types import Carry, TimeStep, Tree
from shoal.policies.loading import LoadedPolicy
from shoal.support.errors import UsageError

Arrays = dict[str, Any]
RARELY_READ = ("reward", "acting")
"""Inputs that a file has only if its policy reads them."""


def _named(tree: Tree, name: str) -> Arrays:
    """A lone array takes the name itself."""
    leaves = dict(spaces.leaves(spaces.plain(tree), name))
    return {name: next(iter(leaves.values()))} if len(leaves) == 1 else leaves


def carry_by_name(carry: Carry) -> Arrays:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(carry)}


class Signature:
    """The exported function. A suite's single agent has no agent axis, and named agents are stacked in order."""

    def __init__(self, policy: LoadedPolicy, masked: bool) -> None:
        self._policy, self._masked, self._layout = policy, masked, policy.spec.layout
        layout = self._layout
        self._single = bool(layout and layout.kind == "single")
        self._scales = layout.byte_scales if layout and not layout.alike else None
        self._spaces = layout.observations[0] if layout and layout.alike else policy.spec.observation

    def _own(self, team: Tree) -> Tree:
        return jax.tree.map(lambda rows: rows[0], team) if self._single else team

    def inputs(self, timestep: TimeStep, carry: Carry) -> Arrays:
        """The file's inputs for a time step as shoal holds it."""

        def raw(space: Any, rows: np.ndarray) -> np.ndarray:
            if not isinstance(space, ArraySpec):
                return OneHot.of(space).decode(rows)
            return rows if self._scales is None else rows * self._scales

        seen = _named(spaces.map_leaves(raw, self._spaces, timestep.observation), "observation")
        seen |= {"mask": timestep.action_mask} if self._masked else {}
        acting = np.ones_like(timestep.alive) if timestep.acting is None else timestep.acting
        told = self._own({"reward": timestep.reward, "acting": acting})
        for name in carry_by_name(carry).keys() & (seen.keys() | told.keys()):
            raise UsageError(f"This policy cannot be exported, because its carry's '{name}' is an input's name too.")
        named = {name: self._own(rows) for name, rows in seen.items()} | carry_by_name(carry) | told
        return {name: np.asarray(value) for name, value in named.items()}

    def carry_after(self, outputs: Arrays) -> Carry:
        return self._carry({name.removeprefix("next_"): value for name, value in outputs.items()})

    def _carry(self, arrays: Arrays) -> Carry:
        first = self._policy.initial_carry()
        return jax.tree.unflatten(jax.tree.structure(first), [arrays[name] for name in carry_by_name(first)])

    def __call__(self, inputs: Arrays) -> Arrays:
        def team(name: str) -> Any:
            return inputs[name][None] if self._single else inputs[name]

        def packed(space: Any, name: str) -> Any:
            if not isinstance(space, ArraySpec):
                return jax.vmap(lambda codes: OneHot.of(space).encode(codes, jnp))(team(name))
            return team(name) if self._scales is None else team(name) / self._scales

        paths = [path for path, _ in spaces.leaves(self._spaces, "observation")]
        names = jax.tree.unflatten(jax.tree.structure(self._spaces), paths if len(paths) > 1 else ["observation"])
        observation = spaces.map_leaves(packed, self._spaces, names)
        mask = team("mask") & self._policy.spec.full_mask if self._masked else None  # Padding is never legal.
        action, carry, _ = self._policy.apply(
            self._policy.params, observation, self._carry(inputs), None, mask, team("reward"), team("acting")
        )
        return self._actions(action) | {f"next_{name}": value for name, value in carry_by_name(carry).items()}

    def _actions(self, action: Any) -> Arrays:
        """Where the environment's own form is not one array, `action` is shoal's, and the parts follow it."""
        own = self._layout.unpack_action(action) if self._layout else action
        if self._layout and self._layout.kind == "named":
            rows = list(own.values())
            if all(hasattr(row, "shape") and row.shape == rows[0].shape for row in rows):
                own = jnp.stack(rows)
        if hasattr(own, "shape"):
            return {"action": own}
        return {"action": self._own(action), **dict(spaces.leaves(own, "action"))}
