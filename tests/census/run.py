"""`make census`: compares every task of the named suites, or of all, and writes docs/census.md."""

import importlib
import multiprocessing
import os
import re
import sys
import traceback

from census import table

_PYTHON = ("gymnasium", "pettingzoo")
_MOST_SECONDS = 900


def module_of(suite):
    return "census.python_suites" if suite in _PYTHON else "census.jax_suites"


class Worker:
    """Calls a module's functions in another process, which is replaced if it crashes or hangs."""

    def __init__(self, module, seconds=_MOST_SECONDS):
        self._module, self._seconds, self._process = module, seconds, None

    def call(self, function, *arguments):
        """An outcome, with a reason or with what the function listed."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._module, theirs))
            self._process.start()
            theirs.close()
        self._connection.send((function, arguments))
        try:
            if self._connection.poll(self._seconds):
                return self._connection.recv()
            reason = f"No result in {self._seconds} seconds."
        except (EOFError, ConnectionError):
            self._process.join()
            reason = f"Its process died with status {self._process.exitcode}."
        self.close()
        return "differs", reason

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None


def _serve(module, connection):
    os.dup2(2, 1)  # Standard output is for the results.
    import shoal

    while True:
        function, arguments = connection.recv()
        try:
            result = getattr(importlib.import_module(module), function)(*arguments)
            reply = "matches", result if function == "ids" else ""
        except shoal.UsageError as error:
            reply = "refused", str(error)
        except Exception as error:
            traceback.print_exc()
            reply = "differs", f"{type(error).__name__}: {error}"
        connection.send(reply)
        if "jax" in sys.modules:
            sys.modules["jax"].clear_caches()


def survey(suite, worker):
    """Each task's outcome and reason."""
    outcome, names = worker.call("ids")
    if outcome != "matches":
        sys.exit(f"Cannot list the tasks of {suite}: {names}")
    tasks = {}
    for name in names:
        if name.startswith(f"{suite}/"):
            outcome, reason = worker.call("compare", name)
            # Without the task's name and the place of the error, equal reasons share a row.
            reason = re.sub(r" \(/[^()]*, line \d+\)\.?", "", reason)
            reason = " ".join(reason.replace(f" {name}", "").replace("`", "'").split())
            tasks[name.partition("/")[2]] = (outcome, reason)
            print(f"{name} {outcome} {reason}".strip(), flush=True)
    return tasks


def main(suites):
    for suite in set(suites) - set(table.PACKAGES):
        sys.exit(f"Unknown suite '{suite}'. Choose from: {', '.join(table.PACKAGES)}.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ["SDL_VIDEODRIVER"] = "dummy"
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    differences = 0
    for suite in suites or table.PACKAGES:
        worker = Worker(module_of(suite))
        try:
            tasks = survey(suite, worker)
        finally:
            worker.close()
        table.write(table.read() | {suite: (table.versions(suite), tasks)})
        differences += sum(outcome == "differs" for outcome, _ in tasks.values())
    sys.exit(f"{differences} task(s) differ from their suite." if differences else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
