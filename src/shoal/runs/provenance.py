"""Which code and files a run is trained with, so that `report` pools only runs that had the same."""

import contextlib
import hashlib
import sys
from pathlib import Path
from typing import Any

from shoal.envs.registry import Source
from shoal.setup.trust import named_code
from shoal.support import imports
from shoal.support.errors import UsageError
from shoal.support.fingerprints import fingerprint

_as_imported: dict[str, tuple[Any, str]] = {}
"""By reference: an object of a file that shoal imported, and its first fingerprint."""


def fingerprints(settings: dict[str, Any], environment: Source) -> dict[str, str]:
    """A digest for each setting that names the user's code, and for each `env.*` setting that names a file.

    Call it once the environment has been made, so that whatever registers it has been imported.
    """
    users = {key: name for key, name in named_code(settings).items() if not name.startswith("shoal.")}
    found = {key: _of_reference(name) for key, name in users.items() if key != "environment"}
    found |= {key: _of_data(value) for key, value in settings.items() if key.startswith(("env.", "eval.env."))}
    found["environment"] = _of_environment(environment, settings["environment"])
    return {key: digest for key, digest in found.items() if digest}


def _of_environment(source: Source, name: str) -> str | None:
    suite, _, task = name.partition("/")
    if callable(source):
        return fingerprint(source, _file_of(name))
    if suite == "gymnasium" and ".py:" not in name:
        return _of_registered(task.rpartition(":")[2])
    if not named_code({"environment": name}):
        return None
    return _of_reference(name) if imports.is_reference(name) else _of_module(task)


def _of_registered(task: str) -> str | None:
    """The fingerprint of what is registered under an id of Gymnasium's, which may be anyone's class and arguments."""
    spec = sys.modules["gymnasium"].registry.get(task)
    if spec is None:
        return None
    entry = spec.entry_point
    return fingerprint([_of_reference(entry) if isinstance(entry, str) else entry, spec.kwargs])


def _of_module(name: str) -> str | None:
    module = sys.modules.get(name)
    makers = [getattr(module, maker, None) for maker in ("parallel_env", "env")]
    return fingerprint([module, *makers]) if module else None


def _of_reference(reference: str) -> str | None:
    try:
        target = imports.load(reference)
    except UsageError:  # An `algo.*` setting may be other text with a colon in it.
        return None
    if not imports.is_from_named_file(target):
        return fingerprint(target, _file_of(reference))
    # The user has no hold of such a module, so any later change in it is its own, such as a count of episodes.
    if _as_imported.get(reference, (None,))[0] is not target:
        _as_imported[reference] = target, fingerprint(target, _file_of(reference))
    return _as_imported[reference][1]


def _file_of(reference: str) -> Path | None:
    """The file that it names, directly or as a module, which may be an installed one."""
    file = getattr(sys.modules.get(reference.rpartition(":")[0]), "__file__", None)
    return Path(file) if file else imports.file_in(reference)


def _of_data(value: Any) -> str | None:
    """The digest of a map, a model or the like."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(value, str | Path) and Path(value).is_file():
            with Path(value).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None
