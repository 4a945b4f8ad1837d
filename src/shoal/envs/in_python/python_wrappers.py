"""What the adapters of Python suites look for in a stack of wrappers: masks, and the ends of episodes."""

import itertools
from collections.abc import Mapping
from typing import Any

from shoal.contracts.layout import OutsideSpace, notice
from shoal.contracts.spaces import ActionSpace, Box, field
from shoal.support.errors import UsageError

_INNER = ("aec_env", "env", "_env", "_environment")
_OTHER_MASKS = ("action_masks", "avail_actions", "available_actions", "legal_actions", "legal_moves", "mask")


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


def mask_giver(stack: list[Any], actions: Any) -> Any:
    """The layer with sb3-contrib's `action_masks`, if any. `actions` gives a layer's action space."""
    giver = next((layer for layer in stack if has(layer, "action_masks")), None)
    if giver is None or giver is stack[0]:
        return giver
    if actions(giver) == actions(stack[0]):
        for layer in itertools.takewhile(lambda layer: layer is not giver, stack):
            if callable(getattr(type(layer), "action", None)):
                notice(
                    f"{type(giver).__name__}.action_masks() is obeyed as it is, but {type(layer).__name__} changes "
                    "actions. If it renumbers them, give it an action_masks() of its own."
                )
        return giver
    notice(
        f"{type(giver).__name__}.action_masks() is not obeyed, since a wrapper changes the action space. "
        "Give that wrapper an action_masks() of its own."
    )
    return None


def mask_from(giver: Any) -> Any:
    masks = giver.action_masks
    return masks() if callable(masks) else masks


def missing_mask() -> OutsideSpace:
    return OutsideSpace("an observation lacks the field 'action_mask', which its space declares")


def point_out_masks(action: ActionSpace, *containers: Any) -> None:
    """Other libraries' names for legal moves hold flags in some and indices in others, so none is guessed at."""
    for name in () if isinstance(action, Box) else _OTHER_MASKS:
        if any(field(each, name, None) is not None for each in containers if isinstance(each, Mapping | tuple)):
            notice(f"The environment's '{name}' is not obeyed as a mask. If it is one, name it 'action_mask'.")


class ResetWatch:
    """Stands in for the innermost `reset`, to tell when a wrapper from outside the suite calls it during a step."""

    def __init__(self, env: Any, active: bool) -> None:
        self.called = False
        wrappers = [type(layer) for layer in layers(env, env.unwrapped) if layer is not env.unwrapped]
        foreign = [kind for kind in wrappers if not kind.step.__module__.startswith(("gymnasium.", "pettingzoo."))]
        self._suspects = " or ".join(kind.__name__ for kind in foreign)
        if active and foreign:
            self._reset, env.unwrapped.reset = env.unwrapped.reset, self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.called = True
        return self._reset(*arguments, **keywords)

    def report(self, truncated: bool) -> None:
        """After a step that reset. The final observation is lost, but only a truncation's value depends on it."""
        message = (
            f"The wrapper {self._suspects} resets the environment during a step, which hides how an episode ended. "
            "Remove it: shoal resets environments itself."
        )
        self.called = False
        if truncated:
            raise UsageError(message)
        notice(message)
