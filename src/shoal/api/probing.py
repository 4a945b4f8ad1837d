"""A stored policy's activity along given episodes, with chosen units silenced and chosen layers read out."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.api.loading import LoadedPolicy
from shoal.errors import UsageError, unknown
from shoal.networks.policies import NetworkPolicy
from shoal.ops import trees
from shoal.training import keys
from shoal.training.compiling import Program
from shoal.types import Carry, Control, TimeStep, Transition, Tree

Units = str | Iterable[int] | None


def _blank(loaded: LoadedPolicy) -> TimeStep:
    agents = loaded.spec.num_agents
    observation = trees.zeros(loaded.spec.observation, (agents,))
    return TimeStep(
        observation, jnp.zeros(agents), alive=jnp.ones(agents, bool), action_mask=jnp.asarray(loaded.spec.full_mask)
    )


def silence_mask(loaded: LoadedPolicy, units: Units) -> np.ndarray | None:
    """For each hidden unit, whether `units` names it. Text is like `3,7,10-20` or `all`."""
    if units is None:
        return None
    extras = jax.eval_shape(lambda: loaded.apply(loaded.params, _blank(loaded).observation, loaded.initial_carry()))[2]
    if "hidden" not in extras:
        raise UsageError("This policy reports no `hidden` units, so none can be silenced.")
    count = extras["hidden"].shape[-1]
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
        self._loaded, self._policy, self._silence, self._layers = loaded, loaded._algorithm.policy, silence, layers
        self._programs: dict[Any, Program] = {}
        if layers:
            offered = jax.eval_shape(lambda: self._capture(loaded.params, loaded.initial_carry(), _blank(loaded)))
            for name in layers:
                if name not in offered:
                    raise unknown("layer", name, offered)

    def read_out(self, steps: Transition, value: bool) -> dict[str, np.ndarray]:
        """The chosen layers, and the critic's value."""
        return self._padded(self._read_out, steps, value)

    def open_loop(self, steps: Transition, forced: bool) -> Transition:
        """The policy's response to `steps.before`. If `forced`, it remembers `steps.action` rather than its own."""
        return self._padded(self._open_loop, steps, forced)

    def _padded(self, function: Any, steps: Transition, option: bool) -> Tree:
        """Episodes are padded to one of a few lengths, so that few programs are compiled."""
        length, size = len(steps.first), 128
        while size < length:
            size *= 4
        steps = Transition(steps.before._replace(info=None), steps.first, steps.carry, steps.action, {}, None)  # type: ignore[arg-type]
        steps = jax.tree.map(lambda rows: np.pad(rows, [(0, size - length)] + [(0, 0)] * (rows.ndim - 1)), steps)
        program = self._programs.setdefault(
            (function, size, option), Program(lambda *inputs: function(*inputs, option))
        )
        return jax.tree.map(lambda rows: np.asarray(rows)[:length], program(self._loaded.params, steps))

    def _capture(self, weights: Tree, carry: Carry, timestep: TimeStep) -> dict[str, Any]:
        if not isinstance(self._policy, NetworkPolicy):
            return {}
        return self._policy.perceive(weights, carry, timestep, self._silence, capture=True).layers

    def _read_out(self, weights: Tree, steps: Transition, with_value: bool) -> dict[str, Any]:
        layers = jax.vmap(self._capture, (None, 0, 0))(weights, steps.carry, steps.before) if self._layers else {}
        value = self._loaded._algorithm.value(weights, trees.take(steps, (slice(None), None))) if with_value else None
        return {f"layer.{name}": layers[name] for name in self._layers} | (
            {} if value is None else {"value": value[:, 0]}
        )

    def _open_loop(self, weights: Tree, steps: Transition, forced: bool) -> Transition:
        def advance(carry: Carry, step: Transition) -> tuple[Carry, Transition]:
            after, action, extras = self._policy.act(
                weights, carry, step.before, keys.roots(0)[0], Control(silence=self._silence)
            )
            if forced and isinstance(self._policy, NetworkPolicy):
                after = self._policy.remember(after, step.action)
            return after, step._replace(carry=carry, action=action, extras=extras)

        return jax.lax.scan(advance, self._policy.initial_carry(), steps)[1]
