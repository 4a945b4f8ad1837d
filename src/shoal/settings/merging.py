"""From the sources of settings to one validated `Config`."""

from collections.abc import Set
from typing import Any, NamedTuple

from shoal.settings import catalogue, rosters, schema, syntax
from shoal.settings.fields import NamesCode
from shoal.settings.sections import AlgoSettings, Config
from shoal.support import imports
from shoal.support.errors import UsageError

RANDOMISERS = ("env.randomise", "eval.env.randomise")
_ENCODERS = ("net.encoder", "critic.encoder")
_WHOLE_ENCODERS = ("nature", "impala")
"""These end in a wide layer. A recipe that has no other layer does not suit the rest."""
_WARMUPS = {"algo.warmup_steps", "init.critic_warmup"}
_RATE_SCHEDULES = {"schedule.algo.lr", "schedule.algo.critic_lr"}


class Sources(NamedTuple):
    """What a run's settings are made from."""

    given: dict[str, Any]
    algo: type[AlgoSettings]
    defaults: dict[str, Any]
    """Those of the algorithm's class."""
    preset: str | None
    tune: bool
    of_parent: dict[str, Any]
    """The form of `init.run`'s network."""
    lacks_critic: bool = False
    """Whether that run gives an actor, without a critic of its play."""


class Merged(NamedTuple):
    config: Config
    tuned: dict[str, Any]
    """The values of the recipe and the tuning that took effect."""
    defaults: dict[str, Any]
    """The values of the class, the preset, the recipe and the tuning, also where the user's replace them."""


def references(settings: dict[str, Any]) -> dict[str, str]:
    """The settings that name code. Any of `algo.*` may, since their declarations can themselves be untrusted code."""
    declared = {
        key for key, field in schema.fields(AlgoSettings) if any(isinstance(each, NamesCode) for each in field.metadata)
    }

    def may(key: str) -> bool:
        own = rosters.split(key)[1] if key.startswith("teams.") else key
        return own in declared or own in RANDOMISERS or own.startswith("algo.") or rosters.names_player(key)

    return {
        key: value
        for key, value in settings.items()
        if may(key) and isinstance(value, str) and imports.is_reference(value)
    }


def merge(sources: Sources, traits: Set[str] | None = None) -> Merged:
    """Later sources win: the defaults, the preset, its recipe, its tuned values, `init.run`'s, and the user's.

    There is no recipe until the task's `traits` are known.
    """
    given, algo, defaults, name, tune, of_parent, _ = sources
    preset = defaults | (catalogue.presets()[name].settings if name else {})

    def validated(tuned: dict[str, Any]) -> Config:
        if given.get("preset"):
            _refuse_foreign(preset | tuned, algo, given)
        values = preset | tuned | of_parent | given
        inherited = {f"critic.{key.removeprefix('net.')}": values[key] for key in values if key.startswith("net.")}
        return schema.validate(inherited | values, algo)

    config = validated({})
    tuned: dict[str, Any] = {}
    if tune and config.tuned and name:
        tuned = catalogue.recipe(name, traits, algo.model_fields.keys()) if traits else {}
        tuned |= catalogue.tuned(name, given["environment"])
    tuned = {key: tuned[key] for key in tuned if key in given or key.removeprefix("schedule.") not in given}
    if tuned.get("net.hidden") == [] and any(given.get(key, "nature") not in _WHOLE_ENCODERS for key in _ENCODERS):
        tuned = syntax.without(tuned, "net.hidden")
    if given.keys() & _RATE_SCHEDULES and "algo.decay_steps" not in given:  # A decay would multiply the schedule.
        tuned = syntax.without(tuned, "algo.lr_decay")
    for key in tuned.keys() & _WARMUPS:  # The actor must have most of the budget to learn in.
        tuned[key] = min(tuned[key], validated(tuned).steps // 5)
    return Merged(validated(tuned) if tuned else config, syntax.without(tuned, *given, *of_parent), preset | tuned)


def _refuse_foreign(values: dict[str, Any], algo: type[AlgoSettings], given: dict[str, Any]) -> None:
    for key in values:
        if key.startswith("algo.") and key.removeprefix("algo.") not in algo.model_fields:
            raise UsageError(
                f"preset={given['preset']} sets {key}, which {given['algorithm']} does not have. "
                "Choose the preset of the algorithm that yours is made from, or leave it out."
            )
