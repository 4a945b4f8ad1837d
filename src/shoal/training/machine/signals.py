"""Ctrl-C, SIGTERM, a closed terminal or a closed pipe, as a request to stop at the next safe moment."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Self

import jax

from shoal.support import console
from shoal.support.errors import Aborted, Interrupted
from shoal.support.watchdog import ECHO_SECONDS

_GRACE_SECONDS = 60


class StopRequest:
    """While entered, the first signal is only noted. A second Ctrl-C or a second SIGTERM stops at once."""

    def __init__(self) -> None:
        self.signal, self._at_once, self._process = 0, False, os.getpid()
        self._first_heard: dict[int, float] = {}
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
        if os.getpid() != self._process:  # An environment has forked, and its child has inherited this handler.
            if number == signal.SIGTERM:  # It must last until the run is saved, but this is also how its owner ends it.
                signal.alarm(_GRACE_SECONDS)
            return
        if self._insists(number):
            raise Aborted(number)
        self._first_heard.setdefault(number, time.monotonic())
        self.signal = number
        if self._at_once:
            self._at_once = False
            raise Interrupted(number)

    def _insists(self, number: int) -> bool:
        """Whether this signal repeats a request. A closing terminal sends several SIGHUPs, so those never do."""
        if number not in self._first_heard or number == signal.SIGHUP:
            return False
        return number == signal.SIGINT or time.monotonic() - self._first_heard[number] > ECHO_SECONDS

    @contextlib.contextmanager
    def at_once(self, safe: bool = True) -> Iterator[None]:
        """Around work that can be dropped at any moment, if that is `safe`. Several processes stop only together."""
        self._at_once = safe and jax.process_count() == 1
        try:
            if self._at_once:
                self.check()
            yield
        finally:
            self._at_once = False

    def _note_closed_pipe(self) -> None:
        self.signal = self.signal or signal.SIGPIPE

    def check(self) -> None:
        if self.signal:
            raise Interrupted(self.signal)
