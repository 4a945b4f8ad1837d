"""How settings are written: YAML files and `key=value` words, both read into flat dictionaries of dotted keys."""

import copy
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from shoal.support.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
_TEXT_KEY = re.compile(r"label|environment|init\.run|eval\.opponent|teams\.[^.]+\.policy")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?$")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)$", re.IGNORECASE)


class _Loader(yaml.SafeLoader):
    """Reads numbers as Python does (`1e6`, `3e-4`, no octal or base 60), leaves dates as text, and refuses repeats."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("bool", "null"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        text = node.value.replace("_", "").lower()
        if text.lstrip("+-").isdigit():
            return int(text)
        value = float(text)
        return int(value) if "e" in text and value.is_integer() and abs(value) < 2**63 else value

    def construct_tuple(self, node: yaml.SequenceNode) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))

    def construct_path(self, node: yaml.ScalarNode) -> Path:
        return Path(self.construct_scalar(node))

    def construct_array(self, node: yaml.MappingNode) -> Any:
        import numpy as np  # `shoal --help` does without it.

        parts = self.construct_mapping(node, deep=True)
        try:
            return np.array(parts["values"], parts["dtype"])[()]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise yaml.MarkedYAMLError(problem=f"bad !array: {error!r}", problem_mark=node.start_mark) from None


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `_Loader` would take for a number, and keeps lists on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        tag = "!tuple" if isinstance(data, tuple) else "tag:yaml.org,2002:seq"
        return self.represent_sequence(tag, data, flow_style=True)

    def represent_float(self, data: float) -> yaml.ScalarNode:
        """Writes a whole float without an exponent, with which it would be read back as an integer."""
        whole = data.is_integer() and abs(data) < 2**63
        return (
            self.represent_scalar("tag:yaml.org,2002:float", f"{data:.1f}") if whole else super().represent_float(data)
        )

    def represent_other(self, data: Any) -> yaml.Node:
        if isinstance(data, Path):
            return self.represent_scalar("!path", str(data))
        if hasattr(data, "dtype") and data.dtype.kind in "biuf":
            return self.represent_mapping(
                "!array", {"dtype": data.dtype.name, "values": data.tolist()}, flow_style=True
            )
        return self.represent_undefined(data)


_Loader.add_implicit_resolver("!number", _NUMBER, list("+-.0123456789"))
_Loader.add_constructor("!number", _Loader.construct_number)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NOT_FINITE, list("+-."))
_Loader.add_constructor("!tuple", _Loader.construct_tuple)
_Loader.add_constructor("!path", _Loader.construct_path)
_Loader.add_constructor("!array", _Loader.construct_array)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NOT_FINITE, list("+-."))
_Dumper.add_implicit_resolver("!number", _NUMBER, list("+-.0123456789"))
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)
_Dumper.add_representer(float, _Dumper.represent_float)
_Dumper.add_multi_representer(object, _Dumper.represent_other)


def parse(text: str, origin: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UsageError(f"{origin} nests more than {MAX_DEPTH} levels deep. Flatten it.")
            if isinstance(event, yaml.AliasEvent):
                raise UsageError(f"{origin} uses the YAML alias *{event.anchor}. Write the value out.")
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UsageError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a settings file.")
        document = parse(content.decode("utf-8-sig"), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path} must hold `key: value` lines{', but it is empty' * (document is None)}.")
    return flatten(document)


def read_words(words: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals):
            raise UsageError(f"Expected key=value, but got '{word}'.")
        settings |= flatten({key: text if _TEXT_KEY.fullmatch(key) else parse(text, f"'{word}'")})
    return settings


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    if prefix.count(".") > MAX_DEPTH:
        raise UsageError(f"'{prefix[:40]}...' nests more than {MAX_DEPTH} levels deep.")
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        entries = flatten(value, f"{name}.") if _is_group(name, value) else {name: value}
        for repeated in entries.keys() & flat.keys():
            raise UsageError(f"'{repeated}' is given twice. Keep one.")
        flat |= entries
    return flat


def is_for_env(key: str) -> bool:
    """Whether its value goes to an environment, and so must keep its own types."""
    return key.startswith(("env.", "eval.env."))


def _is_group(key: str, value: Any) -> bool:
    """A mapping for the environment is one value if `nest` could not rebuild it from dotted keys."""
    if not isinstance(value, Mapping):
        return False
    return not is_for_env(key) or bool(value and all(isinstance(name, str) and "." not in name for name in value))


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        level = nested
        for section in sections:
            level = level.setdefault(section, {})
            if not isinstance(level, dict):
                raise UsageError(f"'{section}' is given both as a value and as the group of '{key}'.")
        if name in level:
            raise UsageError(f"'{key}' is given both as a value and as a group.")
        level[name] = copy.copy(value)  # A mapping must not gain its neighbours' keys.
    return nested


def dump(flat: Mapping[str, Any]) -> str:
    return yaml.dump(nest(flat), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def check_storable(flat: Mapping[str, Any]) -> None:
    """Refuses a value that a later command would not read back from `config.yaml` as it is."""
    for key, value in flat.items():
        try:
            text = show(value)
            faithful = show(parse(text, key)) == text and len(text) < MAX_BYTES // 2
        except (yaml.YAMLError, UsageError, RecursionError):
            faithful = False
        if not faithful:
            raise UsageError(
                f"{key}={repr(value)[:80]} cannot be stored with the run. Use numbers, text, paths, small arrays, and "
                "lists, tuples or dictionaries of them, or set it inside the environment's factory."
            )


def plain(value: Any) -> Any:
    """A value as JSON would hold it, with lists for tuples and arrays, and text for paths."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(plain, value))
    return str(value) if isinstance(value, Path | bytes) else value.tolist() if hasattr(value, "tolist") else value


def show(value: Any) -> str:
    """A value as it would be typed after `key=`."""
    options: dict[str, Any] = {"Dumper": _Dumper, "width": math.inf, "sort_keys": False, "allow_unicode": True}
    text = yaml.dump(value, default_flow_style=True, **options).removesuffix("...\n").strip()
    return text if isinstance(value, str) or "'" in text or '"' in text else text.replace(", ", ",")


def as_words(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={show(value)}" for key, value in settings.items())


def without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    """The settings other than these keys and groups."""
    return {key: value for key, value in settings.items() if key not in names and key.partition(".")[0] not in names}
