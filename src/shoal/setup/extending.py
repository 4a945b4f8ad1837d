"""The settings of a run that is resumed with another budget."""

from collections.abc import Collection
from typing import Any

from shoal.settings import schema, syntax
from shoal.settings.algo import DECAY_HORIZONS
from shoal.settings.sections import AlgoSettings
from shoal.storage import migrations
from shoal.storage.run import RunFolder, checkpoint_steps
from shoal.support.errors import UsageError


def with_budget(folder: RunFolder, asked: dict[str, Any], algo: type[AlgoSettings]) -> dict[str, Any]:
    """The changes to its settings that were `asked` for, and those that end its decay where the budget does."""
    saved = migrations.without_inapplicable(folder.settings(), algo.model_fields)
    if asked.keys() & {"steps", "episodes"} and "episodes" in saved:
        # A new budget replaces the old one, whichever unit that was in.
        longest = (asked.get("episodes") or 0) * saved["env.time_limit"]
        asked = {"steps": longest, "episodes": None} | asked
    config = schema.validate(saved | asked, algo)
    step = max(max(checkpoint_steps(seed.path), default=0) for seed in folder.seeds())
    budget = {"steps": config.steps, "episodes": config.episodes or 0}
    if budget != {unit: saved.get(unit) or 0 for unit in budget}:
        _refuse_seeds_with_own_plans(folder, saved)
        following = _following_the_budget(saved, folder.description.get("given", ()))
        asked = asked | _replanned(saved, step, {key: budget[DECAY_HORIZONS[key]] for key in following})
    if config.steps > max(saved["steps"], step):
        _refuse_idle_steps(saved | asked, config.steps, algo, folder)
    return asked


def without_old_decay(from_file: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """A settings file whose budget is replaced, less a decay that was planned over that budget."""
    replaced = any(typed[key] != from_file.get(key) for key in typed.keys() & {"steps", "episodes"})
    following = _following_the_budget(from_file, given=from_file) if replaced else []
    return syntax.without(from_file, *following, *(f"schedule.{key}" for key in following))


def _last_value(settings: dict[str, Any], key: str) -> Any:
    points = settings.get(f"schedule.{key}")
    return points[-1][1] if isinstance(points, list) and points and points[-1][1:] else settings.get(key)


def _decays(settings: dict[str, Any]) -> bool:
    return any(value for key, value in settings.items() if key.endswith("algo.lr_decay"))


def _following_the_budget(settings: dict[str, Any], given: Collection[str]) -> list[str]:
    """The lengths of the decay that shoal planned.

    One that the user gave is their own plan, unless it is the budget, as in a run that repeats another. If they gave
    either, shoal has planned neither.
    """
    lengths = [key for key in DECAY_HORIZONS if key in settings]
    own = [key for key in lengths if _last_value(settings, key) not in (0, settings.get(DECAY_HORIZONS[key]))]
    return [] if any(key in given for key in own) else lengths


def _replanned(saved: dict[str, Any], step: int, lengths: dict[str, int]) -> dict[str, Any]:
    """The lengths of the decay change at `step`, by a schedule, so that the stored settings still describe the run."""
    changes: dict[str, Any] = {}
    for key, length in lengths.items():
        if not _decays(saved) or _last_value(saved, key) == length:
            continue
        points = saved.get(f"schedule.{key}") or [[0, saved[key]]]
        past = [point for point in points if point[0] < step]
        if not past:
            changes |= {key: length, f"schedule.{key}": None}
        else:
            held = [[step - 1, past[-1][1]]] if past[-1][0] < step - 1 else []
            changes[f"schedule.{key}"] = [*past, *held, [step, length]]
    return changes


def _refuse_seeds_with_own_plans(folder: RunFolder, saved: dict[str, Any]) -> None:
    """Seeds that train together share one decay, which cannot fit one that has been extended by itself."""
    for seed in filter(RunFolder.exists, folder.seeds()) if _decays(saved) else ():
        if (steps := seed.settings()["steps"]) > saved["steps"]:
            raise UsageError(
                f"{seed.path} was extended by itself to {steps:,} steps, so its learning rate has a plan of its own. "
                f"Extend each seed by itself, as in: shoal resume {seed.path} steps=N"
            )


def _refuse_idle_steps(settings: dict[str, Any], steps: int, algo: type[AlgoSettings], folder: RunFolder) -> None:
    """Refuses a budget that goes on after a plan of the user's own has stopped the learning for good."""
    lengths = [key for key in settings if key.endswith("algo.decay_steps") and not key.startswith("schedule.")]
    ends = {key: _last_value(settings, key) for key in lengths if _decays(settings)}
    for key, points in settings.items():
        if key.startswith("schedule.algo.") and points and not points[-1][1] and schema.excludes_zero(algo, key):
            last_above = max(index for index, (_, value) in enumerate(points) if value)
            ends[key] = points[last_above + 1][0]
    for key, end in ends.items():
        if end < steps:
            raise UsageError(
                f"{key} reaches zero at step {end:,}, so the steps from there to {steps:,} would teach nothing. "
                f"To train on with another plan, start a new run with init.run={folder.path}."
            )
