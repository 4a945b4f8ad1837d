"""Which stored settings say what task a run was scored on, whatever its format."""

from typing import Any

from shoal.settings.conventions import CONVENTIONS
from shoal.settings.sections import READING


def makes_the_task(key: str) -> bool:
    """Whether runs that differ in this setting faced different tasks, so that their scores cannot be compared."""
    return key not in READING and (key in ("environment", "conventions") or key.startswith(("env.", "eval.env.")))


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's settings with the conventions of its task stated, so that they compare with those of any format."""
    return {"conventions": CONVENTIONS} | settings
