"""What the adapters of Python suites look for in a stack of wrappers: masks, and the ends of episodes."""

import contextlib
import itertools
from typing import Any

import numpy as np

from shoal.contracts.layout import OutsideSpace
from shoal.envs.reading import Reading
from shoal.support.errors import UsageError
from shoal.support.libraries import is_instance

_INNER = ("aec_env", "env", "_env", "_environment")


def layers(env: Any, innermost: Any = None) -> list[Any]:
    """The environment and what it wraps, outermost first, and no further than `innermost`."""
    found = [env]
    while found[-1] is not innermost:
        inner = next((part for part in map(own(found[-1]).get, _INNER) if hasattr(part, "step")), None)
        if inner is None or any(inner is layer for layer in found):
            break
        found.append(inner)
    return found


def own(layer: Any) -> dict[str, Any]:
    """A layer's attributes, without those that it forwards from the one that it wraps."""
    return getattr(layer, "__dict__", {})


def has(layer: Any, name: str) -> bool:
    return name in own(layer) or hasattr(type(layer), name)


def mask_giver(stack: list[Any], actions: Any, reading: Reading) -> Any:
    """The layer with sb3-contrib's `action_masks`, if any. `actions` gives a layer's action space."""
    giver = next((layer for layer in stack if has(layer, "action_masks")), None)
    if giver is None or giver is stack[0]:
        return giver
    method, remedy = f"{type(giver).__name__}.action_masks()", "Give that wrapper an action_masks() of its own."
    if actions(giver) != actions(stack[0]):
        reading.refuse("mask", f"{method} is not obeyed, since a wrapper changes the action space.", remedy)
        return None
    for layer in filter(_maps_actions, itertools.takewhile(lambda layer: layer is not giver, stack)):
        if not _keeps_choices(layer, reading):
            reading.refuse("mask", f"{_renumbers(layer)} {method} may forbid the wrong ones.", remedy)
    return giver


def check_mask_from_beneath(stack: list[Any], reading: Reading) -> None:
    """Refuses a wrapper that changes actions, if no layer from there outwards could change a mask in step with them."""
    for layer in stack:
        methods = (getattr(type(layer), name, None) for name in ("reset", "step", "observation"))
        if not all(method is None or method.__module__.startswith("gymnasium.") for method in methods):
            return
        if "Transform" in type(layer).__name__ and hasattr(type(layer), "observation"):
            return
        if _maps_actions(layer) and not _keeps_choices(layer, reading):
            cause = f"{_renumbers(layer)} the action_mask from beneath it may forbid the wrong ones."
            reading.refuse("mask", cause, "Renumber the mask too, in that wrapper's `reset` and `step`.")


def _maps_actions(layer: Any) -> bool:
    """Whether the layer changes actions. A sticky action is the environment's own noise, and renumbers nothing."""
    return callable(getattr(type(layer), "action", None)) and type(layer).__name__ != "StickyAction"


def _keeps_choices(mapper: Any, reading: Reading) -> bool:
    """Whether a wrapper changes only an action's type. Asking may disturb it, so is done only in place of a refusal."""
    space = mapper.action_space
    if "mask" in reading.waive or not is_instance(space, "Discrete"):
        return False
    with contextlib.suppress(Exception):  # It may need a reset first.
        return all(np.array_equal(mapper.action(choice), choice) for choice in space.start + np.arange(space.n))
    return False


def _renumbers(layer: Any) -> str:
    return f"The wrapper {type(layer).__name__} changes actions, so"


def refuse_running_statistics(stack: list[Any], reading: Reading) -> None:
    """Refuses Gymnasium's `NormalizeObservation` and `NormalizeReward`, single or vector, unless they are frozen."""
    for layer in stack:
        if has(layer, "update_running_mean") and layer.update_running_mean:
            refuse_statistics(type(layer).__name__, reading)


def refuse_statistics(wrapper: str, reading: Reading) -> None:
    reading.refuse(
        "statistics",
        f"{wrapper} keeps running statistics, which differ between instances and are not saved, so scores would be "
        "those of another task.",
        "Remove it: algo.normalise_observations and algo.scale_returns do the same, and are saved with the policy.",
    )


def mask_from(giver: Any) -> Any:
    masks = giver.action_masks
    return masks() if callable(masks) else masks


def missing_mask() -> OutsideSpace:
    return OutsideSpace("an observation lacks the field 'action_mask', which its space declares")


class ResetWatch:
    """Stands in for the innermost `reset`, to tell when a wrapper from outside the suite calls it during a step."""

    def __init__(self, env: Any, reading: Reading) -> None:
        self.called, self._env, self._reading = False, env, reading
        wrappers = [type(layer) for layer in layers(env, env.unwrapped) if layer is not env.unwrapped]
        foreign = [kind for kind in wrappers if not kind.step.__module__.startswith(("gymnasium.", "pettingzoo."))]
        self._suspects = " or ".join(kind.__name__ for kind in foreign)

    def start(self) -> None:
        if self._suspects:
            self._reset, self._env.unwrapped.reset = self._env.unwrapped.reset, self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.called = True
        return self._reset(*arguments, **keywords)

    def report(self, truncated: bool) -> None:
        """Refuses a step that reset. The final observation is lost, and a truncation's value depends on it."""
        cause = f"The wrapper {self._suspects} resets the environment during a step, which hides how an episode ended."
        remedy = "Remove it: shoal resets environments itself."
        self.called = False
        if truncated:
            raise UsageError(f"{cause} {remedy}")
        self._reading.refuse("inner_reset", cause, remedy)
