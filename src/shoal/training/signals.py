"""Ctrl-C, SIGTERM, a closed terminal or a closed pipe, as a request to stop at the next safe moment."""

import contextlib
import signal
import threading
from types import FrameType
from typing import Self

from shoal.support import console
from shoal.support.errors import Interrupted


class StopRequest:
    """While entered, the first signal is only noted. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # As under `nohup`.
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                self._entered.callback(signal.signal, number, signal.signal(number, self._note))
            self._entered.enter_context(console.forgiving(self._note_closed_pipe))
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # At no safe moment, so nothing is saved.
        self.signal = number

    def _note_closed_pipe(self) -> None:
        self.signal = self.signal or signal.SIGPIPE

    def check(self) -> None:
        if self.signal:
            raise Interrupted(self.signal)
