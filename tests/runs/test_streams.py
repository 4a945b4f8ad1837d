"""What a command's terminal, pipe and standard output go through."""

import json
import signal
import subprocess
import sys

import pytest
from support import QUIET, TRIVIAL, lines, start, toy, train, wait_until

from shoal.storage.run import checkpoint_steps

pytestmark = pytest.mark.slow

SMALL_PPO = "ppo net.hidden=[4] num_envs=4 algo.rollout_length=4 algo.minibatches=1 algo.epochs=1 eval.episodes=2"
UNSAVED = f"{QUIET} steps=1e9 eval.every=320 checkpoint.every=1e9"
NOISY = """
import atexit, ctypes, os, sys
import gymnasium

def make():
    sys.stdout = sys.__stdout__
    print("from Python")
    ctypes.CDLL(None).puts(b"from C")
    os.system("echo from a child")
    atexit.register(print, "at exit")
    return gymnasium.make("CartPole-v1")

def chatty():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: print(r, flush=True) or r)
"""


@pytest.fixture
def noisy(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    return tmp_path / "noisy.py"


def test_a_hangup_saves(tmp_path):
    process = start("train", TRIVIAL, toy("Cue"), *UNSAVED.split(), "--out", tmp_path)
    wait_until((tmp_path / "metrics.jsonl").exists, process)
    process.send_signal(signal.SIGHUP)
    process.communicate()
    assert process.returncode == 129 and len(checkpoint_steps(tmp_path)) == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [("make", TRIVIAL), ("chatty", TRIVIAL), ("chatty", f"{SMALL_PPO} workers=1")],
    ids=["quiet", "chatty", "worker"],
)
def test_a_closed_pipe_saves(name, words, noisy, tmp_path):
    run, (algorithm, *settings) = tmp_path / "run", words.split()
    command = [sys.executable, "-m", "shoal", "train", algorithm, f"{noisy}:{name}", *UNSAVED.split(), *settings]
    process = subprocess.Popen([*command, "--out", run], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    next(line for line in process.stdout if line.startswith(b"step "))
    process.stdout.close()
    assert process.wait(120) == 141
    assert checkpoint_steps(run)[0] >= lines(run)[-1]["step"]


def test_json_is_alone_on_standard_output_whatever_an_environment_prints(noisy, tmp_path):
    logged = train(TRIVIAL, "gymnasium/CartPole-v1", "steps=16", tmp_path / "run").metrics[0]["eval/return"]
    printed, messages = start("eval", tmp_path / "run", "--env", f"{noisy}:make", "--json").communicate()
    assert json.loads(printed)["return"] == logged
    assert all(text in messages for text in ("from Python", "from C", "from a child", "at exit"))
