"""Using other libraries without paying for the import of parts that a run does not need."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def is_instance(value: Any, name: str, package: str = "") -> bool:
    """Like `isinstance`, for the class of that name in that package, which need not be imported or even installed."""
    return any(base.__name__ == name and base.__module__.startswith(package) for base in type(value).__mro__)


@contextlib.contextmanager
def deferred(*names: str) -> Iterator[None]:
    """A context in which importing one of these modules puts off its code until something in it is first used.

    Unlike with `importlib.util.LazyLoader`, importing a package's submodule does not count as a use.
    """
    finder = _Finder(names)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder(MetaPathFinder):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._names else None
        if spec and spec.loader:
            spec.loader = _Deferring(spec.loader)
        return spec


class _Deferring(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        def run() -> ModuleType:
            del module.__getattr__, module.__dir__
            self._loader.exec_module(module)
            return module

        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        vars(module).update(__getattr__=lambda name: getattr(run(), name), __dir__=lambda: dir(run()))
