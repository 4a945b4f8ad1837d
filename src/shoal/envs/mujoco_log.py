"""Sends MuJoCo's warnings to standard error. Left alone, it appends them to MUJOCO_LOG.TXT in the working folder."""

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from shoal.support.console import say


def redirect() -> None:
    """Redirects MuJoCo's warnings at once or, since most environments never need it, when it is imported."""
    if sys.modules.get("mujoco"):
        _handle_warnings(sys.modules["mujoco"])
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _handle_warnings(mujoco: ModuleType) -> None:
    if hasattr(mujoco, "get_mju_user_warning") and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_warn)


@functools.lru_cache(maxsize=64)
def _warn(message: str) -> None:
    """Prints a warning once, though each instance of an environment repeats it."""
    say(f"MuJoCo warns: {message}")


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _handle_warnings(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "mujoco" else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
