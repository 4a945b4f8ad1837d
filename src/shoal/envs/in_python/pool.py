"""Many Python environments, stepped in this process or in workers. Each is built where it runs, when first used."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from shoal.envs.in_python import wire
from shoal.envs.in_python.python_env import PythonEnv, Request
from shoal.support import console
from shoal.support.errors import TrainingError, UsageError, describe, located

_GRACE_SECONDS = 5


Call = tuple[str, int, str, Any]
"""Group, slot, method and argument. Training and evaluation are separate groups, so neither disturbs the other."""
Pending = Callable[[], list[Any]]
"""Waits for the results of some calls."""


class InProcess:
    """Steps environments one after another in this process."""

    concurrent = False

    def __init__(self, build: Callable[[], PythonEnv]) -> None:
        self._build = build
        self._envs: dict[tuple[str, int], PythonEnv] = {}

    def start(self, calls: Sequence[Call], request: Request = None) -> Pending:
        return lambda: [self._run(call, request) for call in calls]

    def _run(self, call: Call, request: Request) -> Any:
        group, slot, method, argument = call
        try:
            if (group, slot) not in self._envs:
                self._envs[group, slot] = self._build()
            env = self._envs[group, slot]
            if method != "advance":
                return env.call(method, argument, request)
            method = "step"
            after = env.call(method, argument, request) if request else env.step(argument, info=False)
            method = "reset"
            return after, env.call(method, None, request) if after.terminated or after.truncated else None
        except (Exception, SystemExit) as error:
            raise TrainingError(f"{group} {slot} failed in {method} with {located(error)}") from error

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for env in self._envs.values():
                stack.callback(env.close)
            self._envs = {}


class Workers:
    """Steps environment i in worker process i mod `count`. Only a recipe is sent, since many cannot be pickled."""

    concurrent = True

    def __init__(self, build: Callable[[], PythonEnv], count: int) -> None:
        try:
            self._recipe = cloudpickle.dumps(build)
        except Exception as error:
            raise UsageError(
                f"The factory cannot be sent to workers ({describe(error)}). Name it as file.py:name."
            ) from error
        self._count = count
        self._workers: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._slots: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        """By group and worker, the environments that have been used."""

    def _new_worker(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        # A fresh interpreter neither inherits JAX's threads nor runs the user's script again.
        command = [sys.executable, "-P", "-c", f"from shoal.envs.in_python.pool import serve; serve({theirs.fileno()})"]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "JAX_PLATFORMS": "cpu",
        }
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        ours.send_bytes(self._recipe)
        return process, ours

    def start(self, calls: Sequence[Call], request: Request = None) -> Pending:
        shares: dict[int, list[Call]] = {}
        for call in calls:
            shares.setdefault(call[1] % self._count, []).append(call)
        waiting = {}
        for index, share in shares.items():
            if index not in self._workers:
                self._workers[index] = self._new_worker()
            process, connection = self._workers[index]
            waiting[connection] = process, share
            self._slots[share[0][0], index].update(call[1] for call in share)
            with contextlib.suppress(OSError):  # A dead worker is reported below.
                connection.send_bytes((cloudpickle if request else pickle).dumps((wire.packed(share), request)))
        return partial(self._gather, calls, waiting)

    def _gather(self, calls: Sequence[Call], waiting: dict[Connection, Any]) -> list[Any]:
        results: dict[int, Any] = {}
        while waiting:
            for ready in wait(list(waiting)) if len(waiting) > 1 else list(waiting):
                assert isinstance(ready, Connection)
                process, share = waiting.pop(ready)
                results.update(zip((call[1] for call in share), self._receive(ready, process, share), strict=True))
        return [results[call[1]] for call in calls]

    def _receive(self, connection: Connection, process: subprocess.Popen[bytes], share: list[Call]) -> list[Any]:
        try:
            reply = connection.recv()
        except (EOFError, OSError):
            group, slot, *_ = share[0]
            slots = ", ".join(map(str, sorted(self._slots[group, slot % self._count])))
            raise TrainingError(f"The worker for {group.lower()} {slots} died with status {process.wait()}.") from None
        if isinstance(reply, str):
            raise TrainingError(reply)
        return wire.unpacked_results(reply)

    def close(self) -> None:
        """Gives the workers a little time to close their environments, and kills those that are stuck."""
        for _, connection in self._workers.values():
            connection.close()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process, _ in self._workers.values():
            try:
                process.communicate(timeout=max(0, deadline - time.monotonic()))  # Closes its standard input.
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self._workers = {}


def serve(descriptor: int) -> None:
    """Runs a worker until its parent closes the connection or dies, even if an environment is stuck."""

    def outlive_parent_briefly() -> None:
        os.read(lifeline, 1)
        time.sleep(_GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)  # The worker leads a group of its own, with whatever its environments started.

    lifeline = os.dup(0)
    os.set_inheritable(descriptor, False)
    threading.Thread(target=outlive_parent_briefly, daemon=True).start()
    # A scheduler signals every process of a job, and the parent needs its workers until it has saved.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    connection = Connection(descriptor)
    with (
        console.forgiving(),
        contextlib.suppress(EOFError, OSError),
        contextlib.closing(InProcess(pickle.loads(connection.recv_bytes()))) as envs,
    ):
        while True:
            try:
                calls, request = pickle.loads(connection.recv_bytes())
                results = envs.start(wire.unpacked(calls), request)()
                connection.send_bytes(pickle.dumps(wire.packed_results(results)))
            except TrainingError as error:
                connection.send(str(error))
