"""Checks flat settings against their declarations, and words the errors."""

import sys
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from shoal.settings import rosters, schedules, syntax
from shoal.settings.algo import DECAY_HORIZONS
from shoal.settings.checking import checked
from shoal.settings.fields import Section
from shoal.settings.sections import AlgoSettings, Config, EnvSettings, TeamSettings
from shoal.support.errors import UsageError, unknown


def fields(algo: type[AlgoSettings]) -> Iterator[tuple[str, FieldInfo]]:
    """Every declared setting, under its dotted key."""
    for name, field in Config.model_fields.items():
        section: Any = algo if name == "algo" else field.annotation
        if isinstance(section, type) and issubclass(section, Section):
            yield from ((f"{name}.{key}", inner) for key, inner in section.model_fields.items())
        else:
            yield name, field


def validate(flat: dict[str, Any], algo: type[AlgoSettings]) -> Config:
    known, moving = [key for key, _ in fields(algo)], schedules.read(flat)
    if flat.get("schedule") is not None:
        raise UsageError("'schedule' is a group of settings, not one. Write schedule.KEY=[[STEP,VALUE],...].")
    flat = syntax.without(flat, "schedule") | _first_values(moving, algo)
    of_teams = [key for key in flat if key.partition(".")[0] == "teams"]
    for key in of_teams:
        rosters.check_key(key, known)
    known += of_teams
    for key, value in flat.items():
        is_group = any(name.startswith(f"{key}.") for name in known)
        if is_group and value is not None:
            raise UsageError(f"'{key}' is a group of settings, not one. Write {key}.NAME=VALUE.")
        if key not in known and not syntax.is_for_env(key) and not is_group:
            same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
            remedy = f"`shoal config` lists the settings of {flat['algorithm']}."
            if same_name:
                raise UsageError(f"Unknown setting '{key}'. Did you mean '{same_name[0]}'? {remedy}")
            raise unknown("setting", key, known, remedy)
    nested = syntax.nest({key: value for key, value in flat.items() if key in known or syntax.is_for_env(key)})
    return checked(Config, nested | {"algo": checked(algo, nested.get("algo", {}), "algo."), "schedule": moving}, "")


def is_float(algo: type[AlgoSettings], key: str) -> bool:
    """Whether that is an `algo.*` setting that takes fractions."""

    def allows(annotation: Any) -> bool:
        return annotation is float or any(map(allows, get_args(annotation)))

    field = dict(fields(algo)).get(key) if key.startswith("algo.") else None
    return field is not None and allows(field.annotation)


def excludes_zero(algo: type[AlgoSettings], key: str) -> bool:
    """Whether an `algo.*` setting, such as a learning rate, can be 0 only at the end of a schedule."""
    try:
        algo.model_validate({key.rpartition(".")[2]: 0})
    except ValidationError as error:
        return any(each["type"] == "greater_than" for each in error.errors())
    return False


def _first_values(moving: dict[str, schedules.Schedule], algo: type[AlgoSettings]) -> dict[str, Any]:
    """The first value of each `algo.*` setting that has a schedule, which stands for its plain value."""
    first, floats = {}, [key for key, _ in fields(algo) if is_float(algo, key)]
    for key, points in schedules.of_section(moving, "algo").items():
        if key not in floats and not (key in DECAY_HORIZONS and key in dict(fields(algo))):
            remedy = f"Only a float can move: {', '.join(floats)}."
            if key in dict(fields(algo)):
                raise UsageError(f"{key} cannot have a schedule. {remedy}")
            raise unknown("setting", f"schedule.{key}", [f"schedule.{name}" for name in floats], remedy)
        for _, value in points:
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise UsageError(f"Bad value {str(value)[:80]!r} for schedule.{key}: it should be a number.")
        first[key] = points[0][1]
    return first


def along_schedules(config: Config) -> Iterator[Config]:
    """The settings at each point of a coefficient's schedule, validated. One that must be above 0 may fall to 0."""
    for key, points in schedules.of_section(config.schedule, "algo").items():
        least = 0 if key in DECAY_HORIZONS else sys.float_info.min
        for value in {value or least for _, value in points}:
            algo = updated(config.algo, {key.removeprefix("algo."): value}, "schedule.algo.")
            yield config.model_copy(update={"algo": algo})


def with_env(config: Config, changes: dict[str, Any]) -> Config:
    """The settings with other values for some `env.*` keys, which may be nested."""
    values = syntax.flatten({"env": config.env.model_dump()})
    kept = {key: value for key, value in values.items() if not any(key.startswith(f"{name}.") for name in changes)}
    nested = syntax.nest(kept | syntax.flatten(changes))["env"]
    return config.model_copy(update={"env": checked(EnvSettings, nested, "env.")})


def for_evaluation(config: Config) -> Config:
    """The settings with the `eval.env.*` values in the place of the `env.*` ones."""
    return with_env(config, syntax.flatten({"env": config.eval.env})) if config.eval.env else config


def updated(section: Any, changes: dict[str, Any], prefix: str = "") -> Any:
    """A `Config`, or a section of one, with other values for some dotted keys."""
    values = dict(section)
    for name, change in syntax.nest(changes).items():
        if name == "env" and isinstance(values.get(name), dict):  # Those of an evaluation.
            change = values[name] | change
        if name == "teams":
            earlier = {team: own.model_dump() for team, own in values[name].items()}
            change = syntax.nest(syntax.flatten(earlier) | syntax.flatten(change))
        inner = isinstance(values.get(name), Section)
        values[name] = updated(values[name], change, f"{name}.") if inner else change
    return checked(type(section), values, prefix)


def flat(config: Config) -> dict[str, Any]:
    values = syntax.flatten(config.model_dump())
    return {
        key: value if syntax.is_for_env(key.removeprefix("schedule.")) else syntax.plain(value)
        for key, value in values.items()
    }


def explain(settings: dict[str, Any], algo: type[AlgoSettings]) -> str:
    """A settings file, with each setting's meaning as a comment."""
    meanings = {key: " ".join((field.description or "").split()) for key, field in fields(algo)}
    meanings |= {key: "Each [STEP,VALUE] of that setting." for key in settings if key.startswith("schedule.")}
    of_a_team = meanings | {name: field.description or "" for name, field in TeamSettings.model_fields.items()}
    meanings |= {key: of_a_team[rosters.split(key)[1]] for key in settings if key.startswith("teams.")}
    return "\n".join(
        f"{f'{key}: {syntax.show(value)}':<38} # {meanings.get(key, 'Passed to the environment.')}"
        for key, value in settings.items()
    )
