"""Checks values against a declared section of settings, and words the first error."""

from collections.abc import Mapping
from itertools import dropwhile
from typing import Any, TypeVar, get_args

import pydantic

from shoal.settings.fields import Section
from shoal.support.errors import UsageError, unknown

AnySection = TypeVar("AnySection", bound=Section)


def checked(section: type[AnySection], values: Mapping[str, Any], prefix: str = "") -> AnySection:
    """A section of settings with those values, or a `UsageError` that names the first key at fault.

    Args:
        section: A subclass of `Section`.
        values: Nested as its fields are.
        prefix: What users write before its keys, such as `env.`.

    Returns:
        An instance of `section`.

    Example:
        >>> class Tank(shoal.settings.Section):
        ...     depth: shoal.settings.Positive = 5.0
        >>> shoal.settings.checked(Tank, {"depth": -1}, "env.")
        Traceback (most recent call last):
        shoal.support.errors.UsageError: Bad value '-1' for env.depth: it should be greater than 0.
    """
    try:
        return section.model_validate(values)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    names = [part for part in error["loc"] if isinstance(part, str)]
    path = list(dropwhile(lambda part: isinstance(part, int), reversed(error["loc"])))[::-1]
    key = prefix + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    if error["type"] == "extra_forbidden":
        group = key.removesuffix(names[-1])
        raise unknown("setting", key, [group + name for name in _inner(section, names[:-1]).model_fields])
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        raise UsageError(f"{key} is missing from {str(error['input'])[:80]}.")
    if error["type"] == "model_type":
        raise UsageError(f"'{key}' is a group of settings, not one. Write {key}.NAME=VALUE, or {{NAME: VALUE}}.")
    problem = (
        error["msg"]
        .removeprefix("Value error, ")
        .removeprefix("Input ")
        .replace("valid tuple", "list in square brackets")
    )
    if error["type"] in ("missing", "too_short", "too_long"):
        problem = "has too many entries" if error["type"] == "too_long" else "has too few entries"
    raise UsageError(f"Bad value {str(error['input'])[:80]!r} for {key}: it {problem}.")


def _inner(section: Any, path: list[str]) -> Any:
    """The section at that path, or of which it holds a list."""
    for name in path:
        if name in section.model_fields:  # Else it is a key of a dictionary.
            declared = section.model_fields[name].annotation
            section = next(each for each in (declared, *get_args(declared)) if hasattr(each, "model_fields"))
    return section
