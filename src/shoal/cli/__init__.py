"""The `shoal` command: it parses the arguments, runs a command, and turns how that ended into an exit status."""

import gc
import os
import sys
from collections.abc import Sequence

from shoal.cli.arguments import parsers
from shoal.support import console, watchdog
from shoal.support.console import say
from shoal.support.errors import Aborted, Signalled, TrainingError, UsageError, describe


def command_line() -> int:
    """Runs `main` as the `shoal` program, with the settings that suit a process that is shoal's alone."""
    gc.set_threshold(100_000)  # Importing and tracing make millions of objects that live on.
    watchdog.start()
    status = main()
    console.end_results()
    gc.freeze()  # Collecting at exit would only take time.
    # An orderly exit would wait for the compiler, or for other processes, which may be dead or waiting for this one.
    if (status and _is_compiling()) or (status in (1, 2) and _in_cluster()):
        sys.stderr.flush()
        os._exit(status)
    return status


def _is_compiling() -> bool:
    return (
        "shoal.training.programs.compiling" in sys.modules
        and sys.modules["shoal.training.programs.compiling"].is_busy()
    )


def _in_cluster() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser, commands = parsers()
    # Only a parser without subcommands lets key=value words stand on either side of a flag.
    args = (
        commands[words[0]].parse_intermixed_args(words[1:])
        if words and words[0] in commands
        else parser.parse_args(words)
    )
    try:
        args.action(args)
    except UsageError as error:
        say(f"shoal: {error}")
        return 2
    except (TrainingError, OSError) as error:
        say(f"shoal: {error}")
        return 1
    except KeyboardInterrupt as stop:
        say("shoal: stopped without saving." if isinstance(stop, Aborted) else "shoal: stopped.")
        return 128 + stop.signal if isinstance(stop, Signalled) else 130
    except Exception as error:
        if not _in_cluster():
            raise
        say(f"shoal: stopped, perhaps because another process died. Repeat with --resume. {describe(error)}")
        return 1
    return 0
