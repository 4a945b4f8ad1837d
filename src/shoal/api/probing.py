"""A stored policy's activity along given episodes, with chosen units silenced and chosen layers read out."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from shoal.api.loading import LoadedPolicy
from shoal.contracts import spaces
from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import Carry, Control, Critic, TimeStep, Transition, Tree
from shoal.networks.policies import NetworkPolicy, captured_layers
from shoal.ops import trees
from shoal.support.errors import UsageError, unknown
from shoal.teams.lineup import SEATING, Lineup
from shoal.teams.match import Match
from shoal.training import keys
from shoal.training.collector import blank_timestep
from shoal.training.compiling import Program

Units = str | Iterable[int] | None
_LONGEST_PIECE = 128
_MOST_PIECE_BYTES = 2**21


def silence_mask(loaded: LoadedPolicy, units: Units) -> np.ndarray | None:
    """For each hidden unit, whether `units` names it. Text is like `3,7,10-20` or `all`."""
    if units is None:
        return None
    extras = jax.eval_shape(
        lambda: loaded.apply(loaded.params, blank_timestep(loaded.spec).observation, loaded.initial_carry())
    )[2]
    if "hidden" not in extras:
        raise UsageError("This policy reports no `hidden` units, so none can be silenced.")
    count = extras["hidden"].shape[-1]
    if isinstance(loaded._policy, Lineup):  # A frozen opponent's units are recorded too, but never silenced.
        count = max(loaded._policy.own_units(loaded.params).values())
    mask = np.zeros(count, bool)
    for part in units.split(",") if isinstance(units, str) else map(str, units):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", f"0-{count - 1}" if part == "all" else part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UsageError(f"Cannot read the units '{part}'. Write them like 3,7,10-20 or all.")
        if int(match[2] or match[1]) >= count:
            raise UsageError(f"Unit {match[2] or match[1]} is out of range. This policy has units 0-{count - 1}.")
        mask[int(match[1]) : int(match[2] or match[1]) + 1] = True
    return mask


class Probe:
    """Its methods take one episode's steps, with time leading."""

    def __init__(self, loaded: LoadedPolicy, silence: np.ndarray | None, layers: Sequence[str]) -> None:
        self._loaded, self._policy, self._silence, self._layers = loaded, loaded._policy, silence, layers
        self._algorithm, self._weights = loaded._algorithm, jax.device_put(loaded.params)
        self._critic: Any = getattr(loaded._algorithm, "critic", None)
        self._programs: dict[Any, Program] = {}
        if layers:
            offered = jax.eval_shape(
                lambda: self._capture(loaded.params, loaded.initial_carry(), blank_timestep(loaded.spec))
            )
            for name in layers:
                if name not in offered:
                    raise unknown("layer", name, offered)

    def read_out(self, steps: Transition, value: bool) -> dict[str, np.ndarray]:
        """The chosen layers, and the critic's value. The calls of a layer that has several are numbered from 0."""
        layers = self._in_pieces(self._read_layers, {}, steps) if self._layers else {}
        values = self._values(steps) if value else None
        return dict(spaces.leaves(layers, "layer")) | ({} if values is None else {"value": values[:, 0]})

    def open_loop(self, steps: Transition, forced: bool) -> Transition:
        """The policy's response to `steps.before`. If `forced`, it remembers `steps.action` rather than its own."""
        carry, action, extras = self._in_pieces(self._open_loop, self._policy.initial_carry(), steps, forced)
        return steps._replace(carry=carry, action=action, extras=extras)

    def _values(self, steps: Transition) -> np.ndarray | None:
        if type(self._algorithm).value is not Algorithm.value:  # It takes no carry, so it needs the whole episode.
            return self._in_pieces(self._value, {}, steps, whole=True)
        if isinstance(self._critic, Critic):
            return self._in_pieces(self._estimate, trees.repeat(self._critic.initial_carry(), 1), steps)
        return None

    def _in_pieces(self, function: Any, carry: Carry, steps: Transition, *options: bool, whole: bool = False) -> Tree:
        """Scans `function(weights, carry, piece, *options) -> (carry, rows)` over an episode.

        Pieces bound the memory that a network's layers take. They are padded, so that few programs are compiled.
        """
        extras = {SEATING: steps.extras[SEATING]} if SEATING in steps.extras else {}
        steps = Transition(steps.before._replace(info=None), steps.first, steps.carry, steps.action, extras, None)  # type: ignore[arg-type]
        length = len(steps.first)
        size = max(1, min(_LONGEST_PIECE, _MOST_PIECE_BYTES * length // trees.size_in_bytes(steps)))
        while whole and size < length:
            size *= 2
        program = self._programs.setdefault(
            (function, size, options), Program(lambda *inputs: function(*inputs, *options))
        )
        results = None
        for start in range(0, length, size):
            carry, rows = program(self._weights, carry, _padded(trees.take(steps, slice(start, start + size)), size))
            if start == 0:
                results = jax.tree.map(lambda leaf: np.empty((length, *leaf.shape[1:]), leaf.dtype), rows)
            for result, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(rows), strict=True):
                result[start : start + size] = np.asarray(leaf)[: length - start]
        return results

    def _capture(self, weights: Tree, carry: Carry, timestep: TimeStep, seating: Any = -1) -> dict[str, Any]:
        if isinstance(self._algorithm, Match):
            return self._algorithm.layers(weights, carry, timestep, self._silence, seating)
        return captured_layers(self._policy, weights, carry, timestep, self._silence)

    def _read_layers(self, weights: Tree, carry: Carry, steps: Transition) -> tuple[Carry, Tree]:
        layers = jax.vmap(self._capture, (None, 0, 0, 0))(weights, steps.carry, steps.before, steps.extras.get(SEATING))
        return carry, {name: layers[name] for name in self._layers}

    def _value(self, weights: Tree, carry: Carry, steps: Transition) -> tuple[Carry, Tree]:
        return carry, self._algorithm.value(weights, trees.take(steps, (slice(None), None)))

    def _estimate(self, weights: Tree, carry: Carry, steps: Transition) -> tuple[Carry, Tree]:
        values, carry = self._critic.estimate(weights, trees.take(steps, (slice(None), None)), carry)
        return carry, values

    def _open_loop(self, weights: Tree, carry: Carry, steps: Transition, forced: bool) -> tuple[Carry, Tree]:
        def advance(carry: Carry, step: Transition) -> tuple[Carry, Tree]:
            after, action, extras = self._policy.act(
                weights, carry, step.before, keys.base_keys(0)[0], Control(silence=self._silence)
            )
            if forced and isinstance(self._policy, NetworkPolicy):
                after = self._policy.remember(after, step.action)
            return after, (carry, action, extras)

        return jax.lax.scan(advance, carry, steps)


def _padded(steps: Transition, length: int) -> Transition:
    return jax.tree.map(lambda rows: np.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1)), steps)
