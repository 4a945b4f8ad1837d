"""A run folder: its settings, description, log and summary."""

import dataclasses
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock

from shoal import spaces, syntax, types
from shoal.console import say
from shoal.errors import UsageError
from shoal.layout import Layout
from shoal.storage import migrations

FORMAT = 2
_OWN_FILES = ("run.json", "config.yaml", "metrics.jsonl", "summary.json", "checkpoints", "learning_curve.png")
_SPACES = [kind for kind in vars(spaces).values() if isinstance(kind, type) and dataclasses.is_dataclass(kind)]
_RECORDS = {kind.__name__: kind for kind in (types.EnvSpec, Layout, *_SPACES)}


def _to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: _to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, dict):
        return {"type": "dict", "items": {key: _to_json(item) for key, item in value.items()}}
    return list(map(_to_json, value)) if isinstance(value, tuple | list) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        kind, fields = value["type"], value.get("items", value)
        if kind == "dict":
            return {key: _from_json(item) for key, item in fields.items()}
        return _RECORDS[kind](**{key: _from_json(item) for key, item in fields.items() if key != "type"})
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


def checkpoint_steps(run: Path) -> list[int]:
    return sorted(int(path.name) for path in run.glob("checkpoints/*") if path.name.isdecimal())


class RunFolder:
    def __init__(self, path: str | Path, writes: bool = True) -> None:
        """Of several processes that train one run, all but one pass `writes=False`."""
        self.path, self.writes = Path(path), writes

    def exists(self) -> bool:
        return (self.path / "run.json").is_file() and (self.path / "config.yaml").is_file()

    def check_free(self) -> None:
        """Refuses a place where creating a run would overwrite something."""
        if self.exists():
            raise UsageError(f"{self.path} already holds a run. Continue it with --resume, or choose another --out.")
        if self.path.is_file():
            raise UsageError(f"{self.path} is a file. Choose another --out.")
        # `run.json` is written first, so if it stands alone, a creation was cut short.
        for name in [*_OWN_FILES[1:], *(path.name for path in self.path.glob("seed-*"))]:
            if (self.path / name).exists():
                raise UsageError(
                    f"{self.path} already holds {name}, which a run would overwrite. Choose another --out."
                )

    def seeds(self) -> list["RunFolder"]:
        """The folder of each seed: this one, unless several were trained together."""
        settings = self.settings()
        first, count = settings.get("seed", 0), settings.get("num_seeds", 1)
        return [self] if count == 1 else [RunFolder(self.path / f"seed-{first + index}") for index in range(count)]

    def check_single(self) -> None:
        if (seeds := self.seeds()) != [self]:
            raise UsageError(f"{self.path} holds {len(seeds)} seeds. Name one of them, such as {seeds[0].path}.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a stale one blocks nothing."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            if self.writes:
                self.path.mkdir(parents=True, exist_ok=True)
                lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"Another process is training in {self.path}. Wait for it, or stop it first.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from None
        try:
            yield
        finally:
            lock.release()

    def create(self, settings: dict[str, Any], spec: types.EnvSpec, provenance: dict[str, Any]) -> None:
        self._write("run.json", json.dumps({"format_version": FORMAT, **provenance, "spec": _to_json(spec)}, indent=1))
        self.write_settings(settings)

    def write_settings(self, settings: dict[str, Any]) -> None:
        self._write("config.yaml", syntax.dump(settings))

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write("summary.json", json.dumps(summary, indent=1))

    def reopen(self) -> None:
        """Marks a finished run as unfinished."""
        if self.writes:
            (self.path / "summary.json").unlink(missing_ok=True)

    def _write(self, name: str, text: str) -> None:
        if self.writes:
            self.path.mkdir(parents=True, exist_ok=True)
            partial = self.path / f".{name}.tmp"
            with partial.open("w", encoding="utf-8") as file:
                file.write(text.rstrip("\n") + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"{self.path / name} is damaged: {error}") from None

    @cached_property
    def description(self) -> dict[str, Any]:
        if not self.exists():
            raise UsageError(f"{self.path} is not a run folder: it has no run.json and config.yaml.")
        description = self._read_json("run.json")
        if description.get("format_version") not in range(1, FORMAT + 1):
            raise UsageError(
                f"{self.path} has format version {description.get('format_version')}, "
                f"but this shoal reads only up to version {FORMAT}. Upgrade shoal."
            )
        return description

    def spec(self) -> types.EnvSpec:
        try:
            return _from_json(self.description["spec"])
        except (KeyError, TypeError) as error:
            raise UsageError(f"{self.path / 'run.json'} is damaged: its spec fails at {error}.") from None

    def settings(self) -> dict[str, Any]:
        """Those that it stores, and those added since its format, at the values that keep its behaviour."""
        version, stored = self.description["format_version"], syntax.read_file(self.path / "config.yaml")
        return stored | migrations.implied_settings(version, stored)

    def summary(self) -> dict[str, Any] | None:
        """`None` until the run has finished."""
        return self._read_json("summary.json") if (self.path / "summary.json").exists() else None

    def metrics(self) -> list[dict[str, Any]]:
        """A last line that was only half written is ignored."""
        log = self.path / "metrics.jsonl"
        *lines, rest = log.read_bytes().split(b"\n") if log.exists() else [b""]
        if rest.strip():
            say(f"Ignoring the half-written last line of {log}.")
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UsageError(f"{log} is damaged: {error}") from None

    def append(self, line: dict[str, Any]) -> int:
        """Returns the log's new length."""
        if not self.writes:
            return 0
        with (self.path / "metrics.jsonl").open("ab") as log:
            log.write(json.dumps(line, allow_nan=False).encode() + b"\n")
            log.flush()
            os.fsync(log.fileno())
            return log.tell()

    def rewind(self, step: int, log_bytes: int) -> None:
        """Cuts the log back to `log_bytes`, and removes unfinished checkpoints and those after `step`."""
        if not self.writes:
            return
        with (self.path / "metrics.jsonl").open("a+b") as log:
            log.seek(0)
            content = log.read()
            if not content.endswith(b"\n") and content:
                say(f"Dropping the half-written last line of {log.name}.")
            log.truncate(content.rfind(b"\n", 0, log_bytes) + 1)
        for path in self.path.glob("checkpoints/*"):
            if "-tmp" in path.name or (path.name.isdecimal() and int(path.name) > step):
                shutil.rmtree(path)
