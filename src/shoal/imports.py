"""Importing: users' own code, named as `path/to/file.py:name` or `module:name`, and modules that can wait."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from shoal.errors import UsageError, describe

_UNNAMED = "<python>"


def is_reference(text: str) -> bool:
    return ":" in text


def absolute(reference: str) -> str:
    """The same reference, valid from any working directory."""
    source, _, name = reference.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else reference


def file_in(value: Any) -> Path | None:
    """The file that a stored setting names, if it is a reference to one."""
    source = value.rpartition(":")[0] if isinstance(value, str) else ""
    return Path(source) if source.endswith(".py") and Path(source).is_absolute() else None


def reference_to(target: Any) -> str:
    """How a later process can find a function or class again. A lambda or closure gets a name that says it cannot."""
    name = getattr(target, "__qualname__", "<object>")
    file = getattr(sys.modules.get(getattr(target, "__module__", "")), "__file__", None)
    if "<" in name or file is None:
        return f"{_UNNAMED}:{name}"
    return f"{target.__module__}:{name}" if "." in target.__module__ else absolute(f"{file}:{name}")


def load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if source == _UNNAMED:
        raise UsageError(f"'{name}' was a Python object with no importable name. Pass it again, as `env=`.")
    if source.endswith(".py") and not Path(source).is_file():
        raise UsageError(
            f"There is no file '{source}', which '{reference}' names. If a run's code has moved, pass --env, "
            "or correct the path in its config.yaml."
        )
    try:
        module = _load_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise UsageError(f"Importing '{source}' failed with {describe(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"'{source}' defines nothing called '{name}'.") from None


def _load_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # Like a script, the file may import its neighbours.
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextlib.contextmanager
def deferred(name: str) -> Iterator[None]:
    """Code that imports the module in here gets a stand-in, which imports the real one when it is first used."""

    class StandIn(ModuleType):
        def __getattr__(self, attribute: str) -> Any:
            if attribute == "__file__":  # `inspect` asks every module for it.
                raise AttributeError(attribute)
            withdraw()
            return getattr(importlib.import_module(name), attribute)

    def withdraw() -> None:
        if isinstance(sys.modules.get(name), StandIn):
            del sys.modules[name]

    if name not in sys.modules and importlib.util.find_spec(name):
        sys.modules[name] = StandIn(name)
    try:
        yield
    finally:
        withdraw()
