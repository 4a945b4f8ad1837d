"""A second signal stops a run that the first could not."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import QUIET, TRIVIAL, start, wait_until

from shoal.storage.run import checkpoint_steps
from shoal.training.machine.signals import StopRequest

HANGING = """
import os, pathlib, time
import gymnasium

HERE = pathlib.Path(__file__).parent

def pay(reward):
    if (HERE / "run/checkpoints/16").exists():
        (HERE / f"hung-{os.getpid()}").touch()
        time.sleep(600)
    return reward

def make():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), pay)
"""
DEAF = """
import ctypes, signal
from shoal.support import watchdog

watchdog.GRACE_SECONDS = 0
watchdog.start()
signal.signal(signal.SIGTERM, lambda *_: None)
library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
library.pthread_mutex_init(mutex, None)
library.pthread_mutex_lock(mutex)
print(flush=True)
library.pthread_mutex_lock(mutex)
"""


def terminate_twice(process):
    try:
        process.terminate()
        time.sleep(1)
        assert process.poll() is None
        process.terminate()
        return process.communicate(timeout=60)[1]
    finally:
        process.kill()


@pytest.mark.slow
def test_a_second_sigterm_stops_a_run_whose_worker_hangs(tmp_path):
    (tmp_path / "hanging.py").write_text(HANGING)
    settings = f"{QUIET} steps=1e6 eval.every=1e6 checkpoint.every=16 workers=1"
    process = start("train", TRIVIAL, f"{tmp_path}/hanging.py:make", *settings.split(), "--out", tmp_path / "run")
    wait_until(lambda: any(tmp_path.glob("hung-*")), process)
    message = terminate_twice(process)
    assert process.returncode == 143 and message.endswith("shoal: stopped without saving.\n")
    (worker,) = (int(path.name.removeprefix("hung-")) for path in tmp_path.glob("hung-*"))
    assert not psutil.pid_exists(worker) and checkpoint_steps(tmp_path / "run") == [16]


def test_it_also_ends_a_process_that_is_stuck_where_no_handler_runs():
    process = subprocess.Popen([sys.executable, "-c", DEAF], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process.stdout.readline()
    assert "stopped without saving" in terminate_twice(process) and process.returncode == 143


def test_two_sigterms_in_an_instant_are_one_request_and_hangups_never_insist(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with StopRequest() as stop:
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGTERM):
            signal.raise_signal(number)
        now = 1.0
        signal.raise_signal(signal.SIGHUP)
        assert stop.signal
        for number in (signal.SIGTERM, signal.SIGINT):
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(number)
