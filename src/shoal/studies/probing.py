"""A stored policy's activity along given episodes, with chosen layers read out."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shoal.contracts import spaces
from shoal.contracts.algorithm import Algorithm, all_layers
from shoal.contracts.layout import notice
from shoal.contracts.types import Carry, Control, Critic, Transition, Tree
from shoal.ops import trees
from shoal.policies.loading import LoadedPolicy
from shoal.support.errors import UsageError, unknown
from shoal.teams.lineup import SEATING
from shoal.training import keys
from shoal.training.playing import interventions
from shoal.training.playing.collector import blank_timestep
from shoal.training.programs.compiling import Program

_LONGEST_PIECE = 128
_MOST_PIECE_BYTES = 2**21


class Probe:
    """Reads a policy's layers and values along recorded steps. The methods take one episode, with time leading."""

    def __init__(self, loaded: LoadedPolicy, control: Control, layers: Sequence[str]) -> None:
        self._loaded, self._policy, self._control, self._layers = loaded, loaded._policy, control, layers
        self._algorithm, self._weights = loaded._algorithm, jax.device_put(loaded.params)
        self._critic: Any = getattr(loaded._algorithm, "critic", None)
        self._programs: dict[Any, Program] = {}
        if layers:
            offered = jax.eval_shape(lambda: all_layers(self._algorithm, loaded.params, self._blank_step()))
            for name in layers:
                if name not in offered:
                    raise unknown("layer", name, offered)

    def _blank_step(self) -> Transition:
        carry, blank = self._loaded.initial_carry(), blank_timestep(self._loaded.spec)
        _, action, _ = self._policy.act(self._weights, carry, blank, jax.random.PRNGKey(0), Control())
        return _with_only(Transition(blank, True, carry, action, {}, blank))

    def read_out(self, steps: Transition, state_fits: bool) -> dict[str, np.ndarray]:
        """The chosen layers, and the critic's value. The calls of a layer that has several are numbered from 0.

        Unless the steps' global state fits the run's, there is no value.
        """
        steps = _with_only(steps, SEATING, "hidden")
        steps = steps if state_fits else steps._replace(before=steps.before._replace(global_state=None))
        layers = self._in_pieces(self._read_layers, {}, steps) if self._layers else {}
        values = self._values(steps) if state_fits else None
        if values is not None and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(self._loaded.params)):
            notice("`value` is NaN, because an earlier release did not store this critic's units. `last` has them.")
        return dict(spaces.leaves(layers, "layer")) | ({} if values is None else {"value": values[:, 0]})

    def open_loop(self, steps: Transition, seed: int, forced: bool) -> Transition:
        """The policy's response to `steps.before`. If `forced`, it remembers `steps.action` rather than its own."""
        time = np.arange(len(steps.first), dtype=np.int32)
        extras = {"time": time, "key": keys.from_seeds(np.full_like(time, seed))}
        timed = _with_only(steps)._replace(before=steps.before, extras=extras)
        carry, action, extras = self._in_pieces(self._open_loop, self._policy.initial_carry(), timed, forced)
        response = steps._replace(carry=carry, action=action, extras=extras)
        interventions.check_finite(response)
        return response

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

    def _read_layers(self, weights: Tree, carry: Carry, steps: Transition) -> tuple[Carry, Tree]:
        layers = jax.vmap(lambda step: all_layers(self._algorithm, weights, step))(steps)
        for name in set(self._layers) - set(layers):
            raise UsageError(f"The layer '{name}' needs the global state that the policy was trained with.")
        return carry, {name: layers[name] for name in self._layers}

    def _value(self, weights: Tree, carry: Carry, steps: Transition) -> tuple[Carry, Tree]:
        return carry, self._algorithm.value(weights, trees.take(steps, (slice(None), None)))

    def _estimate(self, weights: Tree, carry: Carry, steps: Transition) -> tuple[Carry, Tree]:
        values, carry = self._critic.estimate(weights, trees.take(steps, (slice(None), None)), carry)
        return carry, values

    def _open_loop(self, weights: Tree, carry: Carry, steps: Transition, forced: bool) -> tuple[Carry, Tree]:
        def advance(carry: Carry, step: Transition) -> tuple[Carry, Tree]:
            time = step.extras["time"]
            key, control = keys.for_action(step.extras["key"], time), self._control
            after, action, extras = interventions.act(self._policy, weights, carry, step.before, key, control, time)
            if forced and hasattr(self._policy, "remember"):
                after = self._policy.remember(after, step.action)
            return after, (carry, action, extras)

        return jax.lax.scan(advance, carry, steps)


def _with_only(steps: Transition, *extras: str) -> Transition:
    kept = {name: steps.extras[name] for name in extras if name in steps.extras}
    return steps._replace(before=steps.before._replace(info=None), extras=kept, after=None)  # type: ignore[arg-type]


def _padded(steps: Transition, length: int) -> Transition:
    return jax.tree.map(lambda rows: np.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1)), steps)
