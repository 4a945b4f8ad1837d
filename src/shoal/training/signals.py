"""Ctrl-C and SIGTERM as a request to stop at the next safe moment."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from shoal.errors import Interrupted


class StopRequest:
    """While entered, the first signal is only noted. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # At no safe moment, so nothing is saved.
        self.signal = number

    def check(self) -> None:
        if self.signal:
            raise Interrupted(self.signal)
