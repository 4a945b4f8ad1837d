"""Ends the `shoal` command after a second SIGTERM, even if its main thread is stuck where no handler can run."""

import contextlib
import os
import signal
import threading
import time

ECHO_SECONDS = 0.3
"""SIGTERMs this close together are one request, as when `timeout` signals both a process and its group."""
GRACE_SECONDS = 10
"""The time that an orderly exit is given after the second SIGTERM."""


def start() -> None:
    """Watches for SIGTERMs until the process ends. It takes over the wakeup descriptor, which a library must not."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # A child's signals are not this process's.
    threading.Thread(target=_watch, args=[reading], daemon=True).start()


def _watch(descriptor: int) -> None:
    first = _next_sigterm(descriptor)
    while _next_sigterm(descriptor) - first <= ECHO_SECONDS:
        pass
    time.sleep(GRACE_SECONDS)
    with contextlib.suppress(OSError):
        os.write(2, b"shoal: stopped without saving.\n")  # The main thread may hold the lock of `sys.stderr`.
    os._exit(128 + signal.SIGTERM)


def _next_sigterm(descriptor: int) -> float:
    """Waits for a SIGTERM, and gives its time. Python writes the number of each signal that it has a handler for."""
    while os.read(descriptor, 1)[0] != signal.SIGTERM:
        pass
    return time.monotonic()
