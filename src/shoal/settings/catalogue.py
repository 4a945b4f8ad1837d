"""The named algorithms and their tuned values. Reading them imports no algorithm."""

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


def tuned(algorithm: str, environment: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for entry in _read("tuned.yaml"):
        names = ((algorithm, entry["algorithms"]), (environment, entry["environments"]))
        if all(any(fnmatchcase(name, pattern) for pattern in patterns) for name, patterns in names):
            values |= syntax.flatten(entry["settings"])
    return values
