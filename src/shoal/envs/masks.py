"""Refuses legal moves that an environment states in a way that shoal would not obey. This does not import JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.contracts import spaces
from shoal.contracts.spaces import ActionSpace, Box
from shoal.envs.reading import Reading

_OTHER_NAMES = frozenset(
    (
        "action_masks",
        "avail_actions",
        "available_actions",
        "legal_action_mask",
        "legal_actions",
        "legal_actions_mask",
        "legal_moves",
        "mask",
        "valid_actions",
    )
)
"""Other libraries' names for a mask. They hold flags in some and indices in others, so none is guessed at."""
_PATIENCE = 500
"""Steps without a mask, after resets with one, which show that only resets give any."""


def refuse_other_names(reading: Reading, action: ActionSpace, *containers: Any) -> None:
    """Refuses a mask under another name, in the observations and infos of a step that has no `action_mask`."""
    for container in () if isinstance(action, Box) else containers:
        fields = container._asdict() if hasattr(container, "_asdict") else container
        for name in sorted(_OTHER_NAMES.intersection(fields)) if isinstance(fields, Mapping) else ():
            if fields[name] is not None and (name != "mask" or _fits(fields[name], action)):
                cause = f"The environment's '{name}' is not obeyed as a mask. If it is one, forbidden moves are played."
                reading.refuse("mask", cause, "Give the legal actions as flags, named 'action_mask'.")


def _fits(value: Any, action: ActionSpace) -> bool:
    """Whether the value's last axes have an entry for each option. Many things are called a mask."""
    shape, full = (len(value),) if isinstance(value, list) else getattr(value, "shape", ()), action.full_mask
    return shape[-full.ndim :] == full.shape or shape[-1:] == (full.sum(),)


def refuse_misplaced(reading: Reading) -> None:
    reading.refuse(
        "mask",
        "The environment has an action_mask where it is not obeyed, so forbidden actions would be played.",
        "Put it at the top of the observation, or in an environment of shoal's own kind, in the TimeStep's field.",
    )


def refuse_hidden(reading: Reading, wrapper: str) -> None:
    reading.refuse(
        "mask",
        f"The wrapper {wrapper} hides the observation's action_mask, so forbidden actions would be played.",
        "Give the mask in the info too, or remove the wrapper: shoal takes nested observations as they are.",
    )


def refuse_continuous(reading: Reading) -> None:
    cause = "The environment gives an action mask, but its actions are continuous, so the mask is not obeyed."
    reading.refuse("mask", cause, "Make the actions discrete, or leave the mask out.")


def refuse_reset_only(reading: Reading) -> None:
    reading.refuse(
        "reset_mask",
        "The environment gives an action mask at its reset but none at its steps, so the mask holds for one step only.",
        "If it is meant for the whole episode, give it at every step.",
    )


class MaskWatch:
    """Follows the masks that one Python environment gives."""

    def __init__(self, reading: Reading, action: ActionSpace) -> None:
        self._reading, self._continuous = reading, isinstance(action, Box)
        self.has_given = False
        self._given_at_reset = self._given_at_a_step = False
        self._steps_without = 0

    @property
    def in_doubt(self) -> bool:
        """Whether only resets have given masks so far. One that gives them now and then may yet do so at a step."""
        return self._steps_without > 0 and not self._given_at_a_step and "reset_mask" not in self._reading.waive

    def see(self, masks: list[Any], first: bool, last: bool) -> None:
        """Notes each agent's mask or `None`, at a time step that may be the `first` or the `last` of its episode."""
        given = [mask for mask in masks if mask is not None]
        self.has_given |= bool(given)
        if self._continuous:
            if given and not all(np.all(flags) for _, flags in spaces.leaves(spaces.plain(given))):
                refuse_continuous(self._reading)
        elif first:
            self._given_at_reset = bool(given)
        elif given:
            self._given_at_a_step = True
        elif self._given_at_reset and not (last or self._given_at_a_step):
            self._steps_without += 1
            if self._steps_without >= _PATIENCE:
                refuse_reset_only(self._reading)
