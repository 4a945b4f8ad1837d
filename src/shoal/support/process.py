"""What the `shoal` command may do because the process is its own, and a library must not."""

import gc
import time

_IMPORTING_NANOSECONDS = 10**9

alone_since = 0
"""A time in nanoseconds from before this process imported shoal, or 0 if it may be running the user's program."""


def take_over() -> None:
    global alone_since
    alone_since = time.time_ns() - _IMPORTING_NANOSECONDS
    # Importing and tracing make millions of objects that live on. Collect them seldom.
    gc.set_threshold(100_000)
