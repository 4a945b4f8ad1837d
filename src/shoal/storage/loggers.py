"""Where metrics go besides `metrics.jsonl`."""

from typing import Any, Protocol


class Logger(Protocol):
    def write(self, line: dict[str, Any], histograms: dict[str, list[float]]) -> None: ...

    def close(self) -> None: ...
