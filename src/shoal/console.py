"""Messages for the person at the terminal. Standard output is left for results."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
