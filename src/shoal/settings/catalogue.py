"""The named algorithms, their recipes and their tuned values. Reading them imports no algorithm."""

from collections.abc import Set
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from shoal.settings import syntax

DEFAULT_RUN = {"algorithm": "rec_ippo", "environment": "lbf/2s-8x8-2p-2f-coop"}


class Preset(NamedTuple):
    about: str
    reference: str
    settings: dict[str, Any]


@cache
def _read(name: str) -> Any:
    return syntax.parse(files("shoal.settings").joinpath(name).read_text("utf-8"), name)


@cache
def presets() -> dict[str, Preset]:
    found: dict[str, Preset] = {}
    for name, entry in _read("presets.yaml").items():
        base = found[entry["like"]] if "like" in entry else Preset("", entry["class"], {})
        found[name] = Preset(entry["about"], base.reference, base.settings | syntax.flatten(entry.get("settings", {})))
    return found


def recipes() -> list[dict[str, Any]]:
    return _read("recipes.yaml")


def recipe(algorithm: str, traits: Set[str], fields: Set[str]) -> dict[str, Any]:
    """The values for any task that has these traits.

    An entry is passed over if it sets an `algo.*` setting that is not among the `fields` of the algorithm's class,
    which may be a user's own.
    """

    def applies(entry: dict[str, Any]) -> bool:
        return set(entry["traits"]) <= traits and entry["settings"].get("algo", {}).keys() <= fields

    return _values(list(filter(applies, recipes())), algorithm)


def tuned(algorithm: str, environment: str) -> dict[str, Any]:
    """The values for the task of this name."""
    return _values([entry for entry in _read("tuned.yaml") if _matches(environment, entry["environments"])], algorithm)


def _values(entries: list[dict[str, Any]], algorithm: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for entry in entries:
        values |= syntax.flatten(entry["settings"]) if _matches(algorithm, entry["algorithms"]) else {}
    return values


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
