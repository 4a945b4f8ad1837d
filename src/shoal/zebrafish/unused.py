"""Settings that would do nothing in a task, so that a control made with one would show no difference."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from shoal import UsageError

from .facts import Facts
from .tethered import TetheredFacts

_GOVERNED = {
    "predator.epochs": ("predator.", "rewards.escape", "rewards.caught"),
    "prey.count": ("prey.", "rewards.capture"),
    "prey.patches": ("prey.patch_size",),
    "arena.salt": ("arena.salt_range", "rewards.salt"),
    "arena.dark_share": ("arena.dark_",),
}
"""For each switch, the prefixes of the settings that do nothing while it is off."""
_OF_FREE_FISH = ("bouts.", "energy.", "rewards.", "fish.", "prey.", "predator.")
_OF_STIMULI = ("fish.head_radius", "fish.tail", "prey.radius", "predator.radius", "predator.speed", "predator.visible")


def refuse_unused(settings: Mapping[str, Any], facts: Facts) -> None:
    """Refuses a setting that has no effect because the task turns its part of the world off.

    A switch that the user turned off refuses nothing, since a schedule or an evaluation may do so for a while.
    """
    given = [f"{group}.{name}" for group, values in settings.items() if isinstance(values, Mapping) for name in values]
    if isinstance(facts, TetheredFacts):
        given = [key for key in given if key not in _OF_STIMULI]
        if key := next((key for key in given if key.startswith(_OF_FREE_FISH)), None):
            raise UsageError(f"env.{key} has no effect on a tethered fish, alone with env.stimuli. Remove it.")
    for switch, governed in _GOVERNED.items():
        key = next((key for key in given if key.startswith(governed)), None)
        if key and switch not in given and not attrgetter(switch)(facts):
            raise UsageError(f"env.{key} has no effect, because this task turns env.{switch} off. Set that too.")
