"""The named tasks. Each is the whole world with some settings changed."""

from collections.abc import Mapping
from typing import Any

from shoal import UsageError
from shoal.settings import checked

from .facts import Facts
from .tethered import Tethered, TetheredFacts
from .unused import refuse_unused
from .world import World

_SAFE = {"predator": {"epochs": 0}, "arena": {"salt": False}}
_BARE = {
    "predator": {"epochs": 0},
    "arena": {"size": 500, "dark_share": 0, "salt": False},
    "prey": {"count": 0},
    "energy": {"clamped": True},
}
TASKS: dict[str, dict[str, Any]] = {
    "hunt": _SAFE,
    "forage": {},
    "patchy": {"prey": {"count": 30, "patches": [[0, 60], [0, -60], [70, 0]]}, "shortcuts": {"nearest_prey": 10}},
    "empty": _BARE,
    "tethered": _BARE | {"time_limit": 300, "shortcuts": {"nearest_prey": None}},
    "shoal": _SAFE | {"fish": {"count": 4}},
}


def make(task: str = "forage", **settings: Any) -> World:
    """Builds a zebrafish task. `settings` are nested, as `env.prey.count=3` gives `prey={"count": 3}`."""
    if task not in TASKS:
        raise UsageError(f"There is no zebrafish task '{task}'. Choose from: {', '.join(TASKS)}.")
    if "stimuli" in settings and task != "tethered":
        raise UsageError("Only zebrafish/tethered shows env.stimuli. To record in it, add --env zebrafish/tethered.")
    kind = TetheredFacts if task == "tethered" else Facts
    facts = checked(kind, _overlaid(_overlaid(kind().model_dump(), TASKS[task]), settings), "env.")
    refuse_unused(settings, facts)
    return Tethered(facts) if isinstance(facts, TetheredFacts) else World(facts)


def _overlaid(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _overlaid(base.get(key), value) for key, value in changes.items()}}
