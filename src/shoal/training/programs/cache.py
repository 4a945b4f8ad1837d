"""The folder that keeps compiled programs between runs."""

import contextlib
import functools
import os
import threading
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

MOST_BYTES = 2**30
WHOLE = "-whole"
"""Ends the name of a program that shoal keeps. JAX takes every name that ends in `-cache` for one of its own."""
_read_entry = compilation_cache.get_executable_and_time
_asked = threading.local()


@functools.cache
def enable_cache() -> None:
    """Keeps compiled code in the user's cache folder, unless JAX has been given a folder already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "shoal" / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        compilation_cache.reset_cache()
        prune(folder, MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.get_executable_and_time = _read_or_discard


def prune(folder: Path, most_bytes: int) -> None:
    """Removes the entries that were used longest ago. JAX's own limit takes a lock and scans at every write."""
    with contextlib.suppress(OSError):  # Another process is pruning too, or the folder is read-only.
        paths = [*folder.glob("*-cache"), *folder.glob(f"*{WHOLE}")]
        entries = sorted(((path.stat(), path) for path in paths), key=lambda entry: -entry[0].st_mtime)
        for status, path in entries:
            most_bytes -= status.st_size
            if most_bytes < 0:
                path.unlink()


def compile_with_entry(lowered: Any, options: dict[str, Any] | None) -> tuple[Any, Path | None]:
    """The compiled program, and the file in which JAX looked for it, and so has by now kept it if it can."""
    _asked.entry = None
    return lowered.compile(options), _asked.entry


def executable_in(entry: Path) -> bytes:
    packed = compilation_cache.decompress_executable(entry.read_bytes())
    return compilation_cache.extract_executable_and_time(packed)[0]


def _read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """JAX warns of a damaged entry for ever, since it never overwrites one. Once it is gone, JAX writes another."""
    entry = _asked.entry = Path(jax.config.values["jax_compilation_cache_dir"] or "", f"{cache_key}-cache")
    try:
        found = _read_entry(cache_key, *arguments, **options)
    except Exception:
        entry.unlink()
        return None, None
    with contextlib.suppress(OSError):
        os.utime(entry)
    return found
