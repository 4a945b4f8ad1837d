"""How to build one more instance of a Python environment, in this process or in a worker that knows nothing of it."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from shoal.envs import registry
from shoal.envs.in_python.python_env import PythonEnv
from shoal.envs.registry import Source
from shoal.support import imports


def recipe(source: Source, settings: dict[str, Any], format_1: bool) -> Callable[[], PythonEnv]:
    """A function that makes the environment, and can be sent to a worker.

    What the user's script defines or registers travels with it, so that no worker runs that script again.
    """
    registered = None
    if isinstance(source, str) and source.startswith("gymnasium/") and registry.is_suite_id(source):
        registered = _registration(source.removeprefix("gymnasium/"))
    elif isinstance(source, str) and imports.is_in_script(source):
        source = imports.load(source)
    return functools.partial(_build, source, settings, format_1, registered)


def _registration(task: str) -> Any:
    spec = sys.modules["gymnasium"].registry.get(task)
    if spec and isinstance(spec.entry_point, str) and imports.is_in_script(spec.entry_point):
        return dataclasses.replace(spec, entry_point=imports.load(spec.entry_point))
    return spec


def _build(source: Source, settings: dict[str, Any], format_1: bool, registered: Any) -> PythonEnv:
    if registered:
        import gymnasium

        gymnasium.registry.setdefault(registered.id, registered)
    return cast(PythonEnv, registry.make(source, settings, format_1))
