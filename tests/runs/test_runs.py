"""The life of a run: its folder, stopping, resuming, evaluating and loading."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import PLUMBING, QUIET, TRIVIAL, assert_same_run, cli, lines, start, stored, toy, train, wait_until, words

import shoal
from shoal.cli import main
from shoal.runs import results
from shoal.storage.run import RunFolder, checkpoint_steps

# An iteration is 32 steps, and the interval is five of them.
SMALL = (
    "net.hidden=[8] net.core_size=8 net.post=[] num_envs=4 algo.rollout_length=8 algo.minibatches=2 "
    "algo.normalise_observations=true algo.scale_returns=true eval.every=160 eval.episodes=5 "
    "eval.absolute_episodes=7 devices=2"
)


def run(settings, out, **options):
    return train("rec_mappo", toy("Match"), f"{SMALL} {settings}", out, **options)


@pytest.fixture
def seven(trained):
    """Seven iterations of a recurrent team, on two devices."""
    path = trained("rec_mappo", toy("Match"), f"{SMALL} steps=200")
    return results.read(RunFolder(path), path)


@pytest.fixture
def copy(seven, tmp_path):
    return shutil.copytree(seven.path, tmp_path / "moved")


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_folder_holds_what_is_promised(seven):
    assert [line["step"] for line in seven.metrics] == [160, 224] == checkpoint_steps(seven.path)
    losses = [
        "policy_loss",
        "value_loss",
        "entropy",
        "approx_kl",
        "clip_fraction",
        "explained_variance",
        "value",
        "reward_rate",
        "largest_reward",
        "episodes",
        "return",
        "length",
    ]
    assert set(seven.metrics[0]) == {
        "step",
        "seconds",
        "steps_per_second",
        "eval/return",
        "eval/length",
        *(f"train/{n}" for n in losses),
    }
    assert seven.summary["final"]["return"] == seven.metrics[-1]["eval/return"]
    assert seven.summary["best"]["return"] == max(line["eval/return"] for line in seven.metrics)
    assert seven.summary["absolute"]["step"] == seven.summary["best"]["step"]
    assert json.loads((seven.path / "run.json").read_text())["format_version"] == 3


@pytest.mark.pictures
def test_a_finished_run_draws_its_learning_curve(tmp_path):
    assert (train(*PLUMBING, tmp_path).path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_eval_reproduces_the_logged_scores(seven, capsys):
    assert main(["eval", str(seven.path), "--json"]) == 0
    last = json.loads(capsys.readouterr().out)
    assert (last["step"], last["return"]) == (224, seven.metrics[1]["eval/return"])
    assert shoal.evaluate(seven.path, checkpoint=160)["return"] == seven.metrics[0]["eval/return"]
    best = shoal.evaluate(seven.path, checkpoint="best", episodes=40)
    assert best["step"] == seven.summary["best"]["step"]
    assert np.mean(best["returns"][:5]) == seven.summary["best"]["return"]
    assert shoal.evaluate(seven.path, seed=1)["returns"] != last["returns"]


@pytest.mark.slow
def test_its_settings_file_repeats_the_run(seven, tmp_path):
    assert_same_run(seven.path, shoal.train(config=seven.path / "config.yaml", out=tmp_path).path)


@pytest.mark.slow
def test_an_extended_run_equals_a_longer_one_however_often_it_is_evaluated(copy, tmp_path):
    shoal.resume(copy, {"steps": 500})
    assert_same_run(copy, run("steps=500", tmp_path / "long").path)
    busy = run("steps=500 eval.every=64", tmp_path / "busy")
    np.testing.assert_equal(stored(copy, "state"), stored(busy.path, "state"))


def test_resuming_a_finished_run_changes_nothing(copy_of, capsys):
    copy, (algorithm, env, settings) = copy_of(), PLUMBING
    before = contents(copy)
    shoal.resume(copy)
    shoal.resume(copy, {"steps": 10})
    train(*PLUMBING, copy, resume=True)
    assert capsys.readouterr().err.count("already complete") == 3
    with pytest.raises(shoal.UsageError, match=r"algo\.lr=0\.1, not 0\.5"):
        train(algorithm, env, f"{settings} algo.lr=0.5", copy, resume=True)
    with pytest.raises(shoal.UsageError, match="already holds a run"):
        train(*PLUMBING, copy)
    assert contents(copy) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "status", "algorithm", "env", "settings"),
    [
        (signal.SIGTERM, 143, "rec_mappo", toy("Match"), SMALL),
        (signal.SIGINT, 130, *PLUMBING),
        (signal.SIGKILL, -9, *PLUMBING),
    ],
    ids=["term", "int", "kill"],
)
def test_a_stopped_run_resumes_bit_for_bit(stop, status, algorithm, env, settings, trained, tmp_path):
    settings += " steps=16000 eval.every=2500 checkpoint.every=1700"
    uninterrupted = trained(algorithm, env, settings)
    process = start("train", algorithm, env, *f"{QUIET} {settings}".split(), "--out", tmp_path)
    wait_until(lambda: checkpoint_steps(tmp_path), process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(shoal.UsageError, match="Another process"):
        shoal.resume(tmp_path)
    process.send_signal(stop)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert not (tmp_path / "summary.json").exists()
    train(algorithm, env, settings, tmp_path, resume=True)
    assert_same_run(tmp_path, uninterrupted)


def test_a_small_budget_still_trains(tmp_path):
    assert [line["step"] for line in train(TRIVIAL, toy("Cue"), "steps=1", tmp_path).metrics] == [8]


@pytest.mark.slow
def test_a_run_from_two_devices_continues_on_one(copy):
    assert shoal.resume(copy, {"steps": 320, "devices": 1}).summary["final"]["step"] == 320
    assert [line["step"] for line in lines(copy)] == [160, 320]


@pytest.mark.slow
def test_a_fresh_process_acts_as_training_did_without_the_environment(seven):
    _, timestep = shoal.make_env(toy("Match")).reset(np.array([0, 3], np.uint32))
    script = f"""
import numpy as np, shoal, sys
policy = shoal.load({str(seven.path)!r})
observation = {{"cue": np.array({timestep.observation["cue"].tolist()}), "rest": [np.full((3, 2, 17), 7, np.uint8)]}}
print(policy.act(observation, policy.initial_carry())[2]["logits"].tolist())
assert not any("toys" in name for name in sys.modules)
"""
    logits = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    policy = shoal.load(seven.path)
    assert policy.params["statistics"].count == 224 * 3
    np.testing.assert_allclose(logits, policy.act(timestep.observation, policy.initial_carry())[2]["logits"], atol=1e-6)


def test_a_missing_checkpoint_is_an_error(copy_of):
    copy = copy_of()
    with pytest.raises(shoal.UsageError, match="no checkpoint '7'"):
        shoal.evaluate(copy, checkpoint=7)
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(shoal.UsageError, match="no checkpoint"):
        shoal.evaluate(copy)


@pytest.mark.slow
def test_another_runs_weights_are_the_start(seven, tmp_path):
    run(f"steps=1 algo.lr=1e-12 seed=5 init.run={seven.path}", tmp_path / "child")
    parent, child = shoal.load(seven.path).params, shoal.load(tmp_path / "child").params
    for network in ("actor", "critic"):
        np.testing.assert_allclose(
            child[network]["core"]["recurrent_kernel"], parent[network]["core"]["recurrent_kernel"], atol=1e-7
        )
    assert child["statistics"].count == (224 + 32) * 3
    assert stored(tmp_path / "child", "state")["algorithm.actor.steps"] == 4
    with pytest.raises(shoal.UsageError, match=r"actor\.core\.bias"):
        run(f"net.core_size=9 init.run={seven.path}", tmp_path / "wider")
    assert not (tmp_path / "wider").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("env.nan_at=30", "Environment 0 returned a non-finite"), ("env.reward=1e30", "size became non-finite")],
)
def test_a_non_finite_number_stops_the_run_and_keeps_the_last_checkpoint(fault, message, tmp_path):
    settings = f"{QUIET} env.length=50 checkpoint.every=16 {fault}"
    status, _, said = cli("train", TRIVIAL, toy("Counter"), *settings.split(), "--out", tmp_path)
    assert status == 1 and message in said
    assert checkpoint_steps(tmp_path) == ([32, 48] if "nan" in fault else [])


@pytest.mark.slow
def test_code_that_only_the_folder_names_needs_trust(copy, monkeypatch, tmp_path):
    monkeypatch.delenv("SHOAL_TRUST")
    attempts = [
        lambda: shoal.evaluate(copy),
        lambda: shoal.resume(copy, words("steps=999")),
        lambda: shoal.train(config=copy / "config.yaml", out=tmp_path / "again"),
    ]
    for attempt in attempts:
        with pytest.raises(shoal.UsageError, match=r"toys\.py:Match.*--trust"):
            attempt()
    assert shoal.load(copy).step == shoal.evaluate(copy, env=toy("Match"))["step"] == 224
    planted = tmp_path / "planted.py"
    planted.write_text("raise SystemExit")
    original = (copy / "config.yaml").read_text()
    for old, new in (
        ("encoder: mlp", f"encoder: {planted}:Net"),
        ("algorithm: rec_mappo", f"algorithm: {planted}:Mine"),
    ):
        (copy / "config.yaml").write_text(original.replace(old, new))
        with pytest.raises(shoal.UsageError, match="--trust"):
            shoal.load(copy)


@pytest.mark.slow
def test_a_repeated_command_trusts_only_the_code_that_it_names(copy, monkeypatch):
    monkeypatch.delenv("SHOAL_TRUST")
    assert run("steps=200", copy, resume=True).summary["final"]["step"] == 224
    settings = copy / "config.yaml"
    settings.write_text(settings.read_text().replace("encoder: mlp", "encoder: other.py:Net"))
    with pytest.raises(shoal.UsageError, match=r"other\.py:Net.*--trust"):
        run("steps=200", copy, resume=True)


@pytest.mark.slow
def test_an_environments_own_time_limit_follows_its_settings_in_eval(tmp_path):
    train(TRIVIAL, toy("Constant"), "steps=1", tmp_path)
    assert shoal.evaluate(tmp_path, {"env.limit": 9})["length"] == 9
