"""What happens before training: programs that are found in the cache, and a stop while one compiles."""

import os
import signal

import pytest
from support import QUIET, TESTS, lines, start

pytestmark = pytest.mark.slow

TINY = f"{QUIET} net.hidden=[2] num_envs=4 algo.rollout_length=4 algo.epochs=1 eval.episodes=1"
TASK = """
import os
import jax.numpy as jnp
import shoal
from shoal.algorithms import ppo

surrogate = ppo.clipped_surrogate
ppo.clipped_surrogate = lambda *arguments: 0 * surrogate(*arguments) + float(os.environ["LOSS"])

class Task:
    spec = shoal.EnvSpec(1, shoal.Discrete(2), time_limit=1)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.zeros((1, 1)))

    def step(self, state, action, key):
        return (), shoal.TimeStep(jnp.zeros((1, 1)), 1.0)
"""


def test_a_later_command_compiles_only_what_has_changed_even_by_a_patch_in_memory(tmp_path):
    (tmp_path / "task.py").write_text(TASK)

    def trained(name, settings, loss):
        words = ["ppo", f"{tmp_path}/task.py:Task", *f"{TINY} {settings}".split(), "--out", tmp_path / name]
        process = start("train", *words, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "LOSS": loss})
        _, messages = process.communicate()
        assert process.returncode == 0, messages
        return lines(tmp_path / name)[-1]["train/policy_loss"], len(list(tmp_path.rglob("jit_placed-*")))

    loss, programs = trained("first", "steps=16", "3")
    assert loss == pytest.approx(3) and programs
    assert trained("second", "steps=32 seed=1 algo.lr=0.1", "3") == (pytest.approx(3), programs)
    assert trained("patched", "steps=16", "4") == (pytest.approx(4), programs + 1)


def test_no_private_module_of_jax_is_imported():
    sources = (TESTS.parent / "src").rglob("*.py")
    assert not [path.name for path in sources if "jax._src" in path.read_text()]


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
