"""What is done to a network's activity while it plays. Units, levels and steps are data, so one program serves all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from shoal.contracts.types import Carry, Control, Policy, TimeStep, Transition, Weights
from shoal.ops import trees
from shoal.storage import ragged
from shoal.support.errors import UsageError

NON_FINITE = "non_finite_intervention"
"""Under an intervention, this extra says whether it turned finite activity into NaN or inf."""
Intervene = Callable[[Carry, Array, Mapping[str, Array]], Carry]
Kind = Literal["stimulate", "clamp", "silence"]
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edit:
    kind: Kind = field(metadata=_STATIC)
    target: Bool[np.ndarray, " unit"] | Float[np.ndarray, " unit"]
    """The chosen units, or a direction of length 1."""
    level: Any
    """The level to add or to hold. Silencing is clamping at 0."""

    def applied(self, carry: Carry) -> Carry:
        """A stimulus adds to the activity. A clamp holds the units' whole state, so that no memory outlasts it."""
        hidden = carry["hidden"]
        target = jnp.asarray(self.target[: hidden.shape[-1]])  # Another team's network may be wider.
        if self.kind == "stimulate":
            return carry | {"hidden": hidden + self.level * target}
        if target.dtype == bool:
            return _map_units(lambda values: jnp.where(target, self.level, values), carry)
        return _map_units(lambda values: values + (self.level - values @ target)[:, None] * target, carry)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Intervention:
    """Edits that apply in order, to some agents at some steps, and then a function that applies to all, always."""

    edits: tuple[Edit, ...]
    agents: Bool[np.ndarray, " agent"]
    during: Int[np.ndarray, " 2"]
    """The first and the last step."""
    function: Intervene | None = field(default=None, metadata=_STATIC)
    reads: tuple[tuple[str, tuple[int, ...]], ...] = field(default=(), metadata=_STATIC)
    """The keys of the info that the function reads, with their shapes."""

    def applied(self, carry: Carry, time: Array, timestep: TimeStep) -> Carry:
        chosen = self.agents & (self.during[0] <= time) & (time <= self.during[1])
        for edit in self.edits:
            # The core of an agent that waits for its turn stands still, so there a stimulus would pile up.
            waits = edit.kind == "stimulate" and timestep.acting is not None
            carry = trees.select(chosen & timestep.acting if waits else chosen, edit.applied(carry), carry)
        if self.function is None:
            return carry
        info = {key: timestep.info[key] for key, _ in self.reads}
        return trees.cast_like(dict(self.function(dict(carry), time, info)), carry)

    def python_info(self, infos: list[Any]) -> dict[str, np.ndarray]:
        """What it reads of a batch of Python environments' infos, with NaN for what is missing, as in a recording."""
        given, arrays = ragged.stack(infos, "info"), {}
        for key, shape in self.reads:
            arrays[key] = np.full((len(infos), *shape), np.nan, np.float32)
            if (values := given.get(f"info.{key}")) is None:
                continue
            if values.dtype == object or values.ndim != len(shape) + 1 or np.greater(values.shape[1:], shape).any():
                raise UsageError(
                    f"`intervene` reads '{key}' of the info, which held numbers of shape {shape} in the first episode, "
                    f"and now holds {'text' if values.dtype == object else values.shape[1:]}. Give it one shape."
                )
            arrays[key][tuple(map(slice, values.shape))] = values
        return arrays


def act(
    policy: Policy, weights: Weights, carry: Carry, timestep: TimeStep, key: Array, control: Control, time: Array
) -> tuple[Carry, Array, dict[str, Array]]:
    """`policy.act`, for a `control` whose `intervene` is an `Intervention` or `None`. Only that sees the info."""
    intervention, seen = control.intervene, timestep._replace(info=None)
    if intervention is None:
        return policy.act(weights, carry, seen, key, control)
    spoilt = []

    def intervene(carry: Carry) -> Carry:
        edited = intervention.applied(carry, time, timestep)
        spoilt.append(_is_finite(carry) & ~_is_finite(edited))
        return edited

    carry, action, extras = policy.act(weights, carry, seen, key, control._replace(intervene=intervene))
    return carry, action, extras | {NON_FINITE: jnp.array(spoilt).any()}


def _is_finite(carry: Carry) -> Array:
    return jnp.array([jnp.isfinite(values).all() for values in carry.values()]).all()


def check_finite(steps: Transition, valid: Any = True) -> None:
    """Raises if an intervention made NaN or inf. Such a network would still act, and earn a meaningless return."""
    if (np.asarray(steps.extras.get(NON_FINITE, False)) & valid).any():
        raise UsageError(
            "The intervention made the activity NaN or inf. A key of the info is NaN at a step that lacks it, such as "
            "the first: use jnp.where or jnp.nan_to_num."
        )


def _map_units(edit: Callable[[Array], Array], carry: Carry) -> Carry:
    """Applies `edit` to each array that has one number for each unit, such as an LSTM's `hidden` and `cell`."""
    return {
        name: edit(value).astype(value.dtype) if value.shape == carry["hidden"].shape else value
        for name, value in carry.items()
    }
