"""`metrics.jsonl`: one JSON object for each evaluation."""

import json
import os
from pathlib import Path
from typing import Any

from shoal.support.console import say
from shoal.support.errors import UsageError

Line = dict[str, Any]


def read(path: Path) -> list[Line]:
    """The log's lines, however an editor has saved them. A last one that was only half written is ignored."""
    texts = path.read_bytes().split(b"\n") if path.exists() else []
    lines = []
    for number, text in enumerate(texts, 1):
        if (line := _parsed(text)) is not None:
            lines.append(line)
        elif text.strip() and number < len(texts):
            raise UsageError(f"Line {number} of {path} is damaged: it starts {text[:40]!r}. Mend or remove that line.")
        elif text.strip():
            say(f"Ignoring the half-written last line of {path}.")
    return lines


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None


def as_text(line: Line) -> str:
    return json.dumps(line, allow_nan=False) + "\n"


def append(path: Path, line: Line) -> None:
    with path.open("ab") as log:
        log.write(as_text(line).encode())
        log.flush()
        os.fsync(log.fileno())
