"""The folder in which JAX keeps compiled programs. It finds one by its traced text, so none is ever stale."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

MOST_BYTES = 2**30
_UNREADABLE = r"Error reading persistent compilation cache entry for '(\w+)'"


@functools.cache
def enable_cache() -> None:
    """Keeps compiled code in the user's cache folder, unless JAX has been given a folder already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "shoal" / "compiled"
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()
        prune(folder, MOST_BYTES)
        warnings.filterwarnings("always", _UNREADABLE)
        warnings.showwarning = functools.partial(_discard_or_show, folder, warnings.showwarning)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def prune(folder: Path, most_bytes: int) -> None:
    """Removes the entries that were used longest ago. JAX's own limit takes a lock and scans at every write."""
    with contextlib.suppress(OSError):  # Another process is pruning too, or the folder is missing or read-only.
        entries = {path: path.stat() for path in folder.iterdir()}
        for path in sorted(entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)):
            most_bytes -= entries[path].st_size
            if most_bytes < 0:
                path.unlink()


def _discard_or_show(folder: Path, show: Callable[..., None], message: Any, *details: Any, **options: Any) -> None:
    """Shows a warning, unless it is of a damaged entry, such as a kill can leave.

    JAX then compiles the program, but never overwrites an entry. It names only the function, so all of that one's go.
    """
    if unreadable := re.match(_UNREADABLE, str(message)):
        with contextlib.suppress(OSError):
            for entry in folder.glob(f"{unreadable[1]}-*"):
                entry.unlink()
    else:
        show(message, *details, **options)
