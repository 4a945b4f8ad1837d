"""Whole compiled programs, kept between runs so that a later one need not even trace them.

JAX's own cache finds a program by its traced text, and so is never stale. This one must know that tracing *would* give
the same text. A kept program is used only if all of these are as they were when it was traced:

- the run's settings, apart from those that reach the program as data;
- the program's arguments, JAX's options and the machine;
- every imported module's file, whoever wrote it;
- the environment's own traced code, which shows whatever files or variables it reads.

That leaves code that was patched in memory, so only a process that is shoal's alone uses this cache, and other code of
the user's, which could read anything, so a run that names any does not use it.
"""

import contextlib
import hashlib
import io
import os
import pickle
import sys
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import compilation_cache, compiler
from jax.experimental import serialize_executable
from jaxlib import lapack

from shoal.support import process
from shoal.training.programs import cache

Sources = dict[str, tuple[str, tuple[int, ...] | None]]
"""For each module: its file, and that file's stamp."""


def _stamp(file: str) -> tuple[int, ...] | None:
    """A copy can keep a file's size and time of modification, but not the time at which its status changed."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size


def _imported() -> dict[str, str]:
    attributes = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    return {name: each["__file__"] for name, each in attributes.items() if isinstance(each.get("__file__"), str)}


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _machine() -> str:
    """JAX's own key for an empty program covers its version, XLA's flags and the processors."""
    module: Any = jax.jit(lambda: None).lower().compiler_ir()
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    key = compilation_cache.get_cache_key(module, np.array(jax.devices()), options, jax.devices()[0].client)
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_", "FLAX_")))
    return _digest(key, sorted(jax.config.values.items()), variables, sys.executable)


def _serialised(compiled: Any, executable: bytes) -> tuple[bytes, Any, Any]:
    """As `serialize_executable.serialize`, with these bytes: XLA omits the code of a program that it only loaded."""

    class Pickler(serialize_executable._JaxPjrtPickler):
        def persistent_id(self, value: Any) -> Any:
            is_program = isinstance(value, type(compiled.runtime_executable()))
            return ("exec", executable) if is_program else super().persistent_id(value)

    if compiled._params.const_args:
        raise NotImplementedError("Its constants are outside it.")
    arguments, in_tree = jax.tree.flatten(compiled.args_info)
    Pickler(file := io.BytesIO()).dump((compiled._executable._unloaded_executable, arguments, compiled._no_kwargs))
    return file.getvalue(), in_tree, compiled.out_tree


class Kept(NamedTuple):
    executable: bytes
    in_tree: Any
    out_tree: Any
    devices: list[int]
    sources: Sources
    environment: str

    def load(self) -> Any:
        if b"lapack_" in self.executable:
            lapack.prepare_lapack_call("geqrf_ffi", np.float32)  # Only tracing would have set that library up.
        devices = {device.id: device for device in jax.devices()}
        return serialize_executable.deserialize_and_load(
            self.executable, self.in_tree, self.out_tree, execution_devices=[devices[each] for each in self.devices]
        )

    def has_current_sources(self) -> bool:
        known = all(name in self.sources and self.sources[name][0] == file for name, file in _imported().items())
        return known and all(_stamp(file) == stamp for file, stamp in self.sources.values())


@dataclass(frozen=True)
class ProgramCache:
    """One program's place in the cache, or a group of places. Without a `folder`, it keeps nothing."""

    folder: Path | None = None
    name: str = ""
    environment: Callable[[], str] = str
    """Gives a digest of the environment's traced code. That takes a while, which a program can load in."""

    @classmethod
    def of(cls, structure: Any, environment: Callable[[], str]) -> "ProgramCache":
        """For runs with that `structure`, which is everything in their settings that is compiled in."""
        folder = jax.config.values["jax_compilation_cache_dir"]
        usable = folder and "://" not in folder and jax.config.values["jax_enable_compilation_cache"]
        if not (usable and process.alone_since and jax.process_count() == 1):
            return cls()
        return cls(Path(folder), _digest(structure, _machine()), environment)

    def at(self, *name: Any) -> "ProgramCache":
        return replace(self, name=_digest(self.name, *name))

    def _entry(self, arguments: Any) -> Path:
        assert self.folder
        forms = [(np.shape(leaf), str(jax.typeof(leaf).dtype)) for leaf in jax.tree.leaves(arguments)]
        return self.folder / f"{_digest(self.name, forms)}{cache.WHOLE}"

    def find(self, arguments: Any) -> Kept | None:
        """The program, unless its sources have changed. The caller must still compare its `environment`."""
        if not self.folder:
            return None
        entry = self._entry(arguments)
        try:
            kept = Kept(*pickle.loads(zlib.decompress(entry.read_bytes())))
        except Exception:  # It is missing or damaged, or names a class that has gone.
            return None
        with contextlib.suppress(OSError):
            os.utime(entry)
        return kept if kept.has_current_sources() and kept.in_tree == jax.tree.structure((arguments, {})) else None

    def keeper(self, arguments: Any) -> Callable[[Any, Path | None], None]:
        """Call this as soon as the program has been traced. What it returns takes `cache.compile_with_entry`'s pair."""
        if not self.folder:
            return lambda *_: None
        entry, environment = self._entry(arguments), self.environment()
        sources = {name: (file, _stamp(file)) for name, file in _imported().items()}
        # A file that has changed since this process began may not hold what was imported from it.
        settled = all(stamp is None or stamp[0] < process.alone_since for _, stamp in sources.values())

        def keep(compiled: Any, of_jax: Path | None) -> None:
            devices = [device.id for device in compiled.runtime_executable().local_devices()]
            # Not every program can be pickled, such as one that calls back into Python, and not every folder written.
            with contextlib.suppress(Exception), tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
                assert of_jax
                program = _serialised(compiled, cache.executable_in(of_jax))
                content = pickle.dumps((*program, devices, sources, environment))
                Path(scratch, entry.name).write_bytes(zlib.compress(content, 1))
                Path(scratch, entry.name).replace(entry)

        return keep if settled else lambda *_: None


NO_CACHE = ProgramCache()
