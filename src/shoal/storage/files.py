"""Small files that a kill must never leave half written, and what is said when a write fails."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from shoal.storage.outputs import NO_SPACE
from shoal.support.errors import NotSaved


def replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.tmp")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        error.filename = str(path)
        raise
    partial.replace(path)


def not_saved(path: Path | str, error: Exception) -> NotSaved:
    """The error for a failed write, in one line. The array store's own message runs to several."""
    code = re.search(r"os_error_code='(\d+)'", str(error))
    reason = os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or str(error).partition("\n")[0]
    return NotSaved(f"Could not write {path}: {reason[:200]}. Is the disk full?")


@contextlib.contextmanager
def explaining_full_disk(folder: Path, resumable: Callable[[], bool]) -> Iterator[None]:
    """Turns a failed write in a run's or a sweep's `folder` into a `NotSaved` that says how to go on."""
    try:
        yield
    except (NotSaved, OSError) as error:
        if isinstance(error, OSError) and error.errno not in NO_SPACE:
            raise
        failure = not_saved(error.filename or f"to {folder}", error) if isinstance(error, OSError) else error
        remedy = f"continue with: shoal resume {shlex.quote(str(folder))}" if resumable() else "start again."
        raise NotSaved(f"{failure} Make room, and {remedy}") from error
