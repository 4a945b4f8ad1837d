"""What happens before training: programs that are kept whole, and a stop while one compiles."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from support import QUIET, assert_same_run, lines, start

import shoal

pytestmark = pytest.mark.slow

TINY = f"{QUIET} net.hidden=[2] num_envs=4 algo.rollout_length=4 algo.epochs=1 eval.episodes=1"
TASK = """
import os
from pathlib import Path
import jax.numpy as jnp
import shoal
from bonus import BONUS

class Task:
    spec = shoal.EnvSpec(1, shoal.Discrete(2), time_limit=1)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.zeros((1, 1)))

    def step(self, state, action, key):
        from_file = float(Path(__file__).with_name("reward.txt").read_text())
        return (), shoal.TimeStep(jnp.zeros((1, 1)), BONUS + from_file + float(os.environ.get("EXTRA", 0)))
"""
RULE = """
import os
import shoal

class Rule(shoal.PPO):
    def policy_loss(self, ratio, advantage):
        return 0 * ratio + float(os.environ["EXTRA"])
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A task, a copy of shoal to edit, and a cache of their own."""
    home = tmp_path_factory.mktemp("home")
    for name, text in {"task.py": TASK, "rule.py": RULE, "bonus.py": "BONUS = 1", "reward.txt": "10"}.items():
        (home / name).write_text(text)
    shutil.copytree(Path(shoal.__file__).parent, home / "library/shoal")
    return home


def trained(home, settings="steps=16", algorithm="ppo", **variables):
    """The run, and the names of the programs that it had to trace."""
    time.sleep(1.1)  # A program is not kept if its sources have only just changed.
    run = home / f"run-{len(list(home.glob('run-*')))}"
    own = {"XDG_CACHE_HOME": str(home), "PYTHONPATH": str(home / "library"), "JAX_LOG_COMPILES": "1"}
    words = [algorithm, f"{home}/task.py:Task", *f"{TINY} {settings}".split()]
    process = start("train", *words, "--out", run, env=os.environ | own | variables)
    _, messages = process.communicate()
    assert process.returncode == 0, messages
    return run, set(re.findall(r"Finished XLA compilation of jit\((placed|init|_play_stretch)\)", messages))


def test_a_second_run_traces_nothing_and_gives_the_same_numbers_with_any_seed_budget_or_rate(home):
    other = "steps=32 seed=1 algo.lr=0.1"
    (first, traced), (again, retraced) = trained(home, other), trained(home, other)
    assert traced == {"placed", "init", "_play_stretch"} and not retraced
    assert_same_run(first, again)
    assert not trained(home)[1]
    assert trained(home, "steps=16 algo.normalise_advantages=false")[1]
    for entry in home.rglob("*-whole"):
        entry.write_bytes(entry.read_bytes()[:-9])
    mended, traced = trained(home, other)
    assert_same_run(first, mended)
    # These were traced and then found in JAX's cache, so they must be kept with code that XLA does not give back.
    assert traced and not trained(home, other)[1]


def test_no_change_to_what_an_environment_reads_is_missed(home):
    def rewards(**variables):
        line = lines(trained(home, **variables)[0])[-1]
        return line["train/return"], line["eval/return"]

    assert rewards() == (11, 11)
    (home / "reward.txt").write_text("20")
    assert rewards() == (21, 21)
    assert rewards(EXTRA="100") == (121, 121)
    (home / "bonus.py").write_text("BONUS = 2.0")
    assert rewards(EXTRA="100") == (122, 122)


def test_nor_is_a_change_to_an_algorithm(home):
    def loss(**options):
        return lines(trained(home, **options)[0])[-1]["train/policy_loss"]

    assert [loss(algorithm=f"{home}/rule.py:Rule", EXTRA=value) for value in "34"] == pytest.approx([3, 4])
    assert abs(loss()) < 1
    source = home / "library/shoal/algorithms/ppo.py"
    source.write_text(source.read_text().replace("return clipped_surrogate(", "return 7 + 0 * clipped_surrogate("))
    assert loss() == pytest.approx(7)


def test_ctrl_c_does_not_wait_for_the_compiler(tmp_path):
    """The compiler is made to take for ever, so that the process ends only if it does not wait."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, threading, jax\n"
        "compile = jax.stages.Lowered.compile\n"
        "def never(self, *arguments):\n"
        "    if 'jit_placed' in self.as_text():\n"
        "        print('compiling', flush=True), threading.Event().wait()\n"
        "    return compile(self, *arguments)\n"
        "jax.stages.Lowered.compile = never\n"
    )
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = start("train", "ppo", "gymnax/CartPole-v1", *TINY.split(), "--out", tmp_path / "run", env=variables)
    try:
        assert process.stdout.readline() == "compiling\n"
        process.send_signal(signal.SIGINT)
        _, messages = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 130 and messages.endswith("shoal: stopped.\n")
    assert not (tmp_path / "run").exists()
