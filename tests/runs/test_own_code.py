"""Classes and functions from a script or a notebook are used as they are."""

import subprocess
import sys

import pytest
from families import FAMILIES
from support import QUIET, lines, toy, train
from trivial import Trivial

import shoal

SMALL = "net.hidden=[4] num_envs=4 algo.rollout_length=4 algo.minibatches=1 algo.epochs=1 eval.episodes=2 steps=16"
PROGRAM = f"""
import gymnasium, shoal
from gymnasium.envs.classic_control import CartPoleEnv
from shoal.settings.syntax import read_words

print("started")

class Mine(shoal.PPO):
    def policy_loss(self, ratio, advantage):
        return 0 * ratio + 7

class Pole(CartPoleEnv):
    pass

gymnasium.register("ByClass-v0", Pole, max_episode_steps=3)
gymnasium.register("ByName-v0", "__main__:Pole", max_episode_steps=4)
settings = read_words("{QUIET} {SMALL} workers=1".split())
for name, length in (("ByClass", 3), ("ByName", 4)):
    result = shoal.train(Mine, f"gymnasium/{{name}}-v0", settings, out=name)
    assert (result.metrics[0]["train/policy_loss"], result.metrics[0]["eval/length"]) == (7, length)
assert shoal.resume("ByName", {{"steps": 32}}).metrics[-1]["train/policy_loss"] == 7
assert shoal.evaluate("ByName")["length"] == 4
"""


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["script.py"], ["-c", PROGRAM]], ids=["script", "notebook"])
def test_an_unguarded_program_runs_once(arguments, tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("started") == 1


def test_a_file_that_trains_when_imported_is_refused(tmp_path):
    (tmp_path / "eager.py").write_text("import shoal\nshoal.train()")
    with pytest.raises(shoal.UsageError, match="__name__"):
        shoal.make_env(f"{tmp_path}/eager.py:make")


@pytest.mark.slow
def test_two_local_classes_of_one_name_keep_their_own_runs(tmp_path):
    def with_loss(loss):
        class Mine(Trivial):
            def tell(self, state, behaviour, steps, clock):
                return state, {"loss": loss}

        return Mine

    for loss in (1, 2):
        train(with_loss(loss), toy("Cue"), "steps=16", tmp_path / str(loss))
    assert shoal.resume(tmp_path / "1", {"steps": 32}).metrics[-1]["train/loss"] == 1


@pytest.mark.slow
def test_a_file_may_make_arrays_when_it_is_imported(tmp_path):
    (tmp_path / "parts.py").write_text("""
import flax.linen as nn, jax.numpy as jnp
SWAP, GAIN = jnp.array([0, 1, 2, 3, 4]) * 1, jnp.ones(13) * 2

def transform(sequences, key):
    return sequences._replace(action=SWAP[sequences.action])

class Encoder(nn.Module):
    def __call__(self, observation):
        return GAIN * observation["cue"]
""")
    algorithm, env, settings = FAMILIES["r2d2"]
    own = f"algo.transform={tmp_path}/parts.py:transform net.encoder={tmp_path}/parts.py:Encoder"
    train(algorithm, env, f"{settings} {own} steps=64", tmp_path / "run")
    assert lines(tmp_path / "run")[-1]["train/updates"] > 0
