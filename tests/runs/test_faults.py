"""Kills, damage, full disks and diverging seeds."""

import errno
import json
import os
import random
import shutil
import time

import numpy as np
import pytest
from families import FAMILIES, SELF_PLAY
from support import PLUMBING, QUIET, TESTS, TRIVIAL, assert_same_run, cli, in_ci, lines, start, toy, train, wait_until

import shoal
from shoal.storage import arrays
from shoal.storage import log as stored_log
from shoal.storage.run import checkpoint_steps

KILLS = int(os.environ.get("SHOAL_KILLS", 1))
"""For each family. `make kills` raises it."""


@pytest.fixture
def unfinished(copy_of):
    copy = copy_of()
    (copy / "summary.json").unlink()
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["sac"], ["sac", "erl", "pool", "ppo", "r2d2"]))
def test_kills_at_random_moments_lose_nothing(name, tmp_path):
    algorithm, env, settings = (FAMILIES | {"pool": SELF_PLAY})[name]
    settings, rng = f"{settings} steps={1200 * KILLS + 1200} eval.every=500 checkpoint.every=150", random.Random(name)
    for _ in range(KILLS):
        reached = checkpoint_steps(tmp_path / "killed")
        process = start(
            "train", algorithm, env, *f"{QUIET} {settings}".split(), "--out", tmp_path / "killed", "--resume"
        )
        wait_until(lambda reached=reached: checkpoint_steps(tmp_path / "killed") != reached, process)
        time.sleep(rng.uniform(0, 0.2))  # Most of such a run's time goes into writing checkpoints.
        process.kill()
        process.communicate()
        assert not (tmp_path / "killed/summary.json").exists()
    assert_same_run(shoal.resume(tmp_path / "killed").path, train(algorithm, env, settings, tmp_path / "whole").path)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "index", "half-written"])
def test_a_damaged_newest_checkpoint_and_log_cost_only_the_last_interval(damage, unfinished, trained, capsys):
    newest = unfinished / "checkpoints/32"
    if damage == "half-written":
        newest.rename(unfinished / "checkpoints/32.new-tmp")
    elif damage == "index":
        (newest / "index/metadata").write_text(
            (newest / "index/metadata").read_text().replace('"step": 32', '"step": 31')
        )
    else:
        for path in newest.glob("*/+packed/0"):
            content = path.read_bytes()
            middle = len(content) // 2
            path.write_bytes(
                content[:middle] + (b"" if damage == "truncated" else bytes(byte ^ 1 for byte in content[middle:]))
            )
    with (unfinished / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    if damage != "half-written":
        with pytest.raises(shoal.UsageError, match="damaged"):
            shoal.evaluate(unfinished)
    shoal.resume(unfinished)
    message = capsys.readouterr().err
    assert "from step 16" in message and "half-written" in message
    assert_same_run(unfinished, trained())


def no_room(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def no_room_for_arrays(*arguments):
    raise ValueError("RESOURCE_EXHAUSTED: Error writing local file\n[os_error_code='28'] [tensorstore_spec='...']")


@pytest.mark.parametrize("fault", [(arrays, "_write_array", no_room_for_arrays), (stored_log, "append", no_room)])
def test_a_full_disk_keeps_the_last_checkpoint_and_says_how_to_resume(fault, unfinished, trained, monkeypatch):
    shutil.rmtree(unfinished / "checkpoints/32")
    with monkeypatch.context() as patch:
        patch.setattr(*fault)
        status, _, message = cli("resume", unfinished)
    last = message.splitlines()[-1]
    assert status == 1 and last.startswith("shoal: Could not write") and last.count(str(unfinished)) == 2
    assert last.endswith(
        f"No space left on device. Is the disk full? Make room, and continue with: shoal resume {unfinished}"
    )
    assert sorted(path.name for path in unfinished.glob("checkpoints/*")) == ["0", "16"]
    assert_same_run(shoal.resume(unfinished).path, trained())


@pytest.mark.parametrize(("error", "step"), [(ValueError, 16), (SystemExit, 32)])
def test_raising_in_on_metrics_saves_the_weights_that_earned_that_line(error, step, trained, tmp_path):
    def listener(line):
        if line["step"] == step:
            raise error("good enough")

    with pytest.raises(error, match="good enough"):
        train(TRIVIAL, toy("Cue"), "steps=32 eval.every=16 checkpoint.every=1000", tmp_path, on_metrics=listener)
    assert checkpoint_steps(tmp_path) == [step] and lines(tmp_path)[-1]["step"] == step
    np.testing.assert_equal(shoal.load(tmp_path).params, shoal.load(trained(), step).params)
    assert_same_run(shoal.resume(tmp_path).path, trained())


def test_a_format_from_the_future_is_refused_by_name(unfinished):
    description = json.loads((unfinished / "run.json").read_text())
    (unfinished / "run.json").write_text(json.dumps(description | {"format_version": 99}))
    for command in (shoal.resume, shoal.load, lambda run: shoal.report(run, unfinished / "a.html")):
        with pytest.raises(shoal.UsageError, match="format version 99"):
            command(unfinished)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["seed-5/checkpoints/32", "seed-4/checkpoints"])
def test_a_seed_that_is_left_behind_catches_up_exactly(lost, trained, tmp_path):
    result = shoal.resume(trained(*PLUMBING[:2], f"{PLUMBING[2]} num_seeds=2 seed=4"))
    assert [line["seed"] for line in result.metrics] == [4, 4, 5, 5]
    assert result.summary["final"]["returns"] == [seed.summary["final"]["return"] for seed in result.seeds]
    copy = shutil.copytree(result.path, tmp_path / "copy")
    for summary in copy.rglob("summary.json"):
        summary.unlink()
    shutil.rmtree(copy / lost)
    shoal.resume(copy)
    for seed in ("seed-4", "seed-5"):
        assert_same_run(copy / seed, result.path / seed)
    with pytest.raises(shoal.UsageError, match="holds 2 seeds"):
        shoal.load(copy)


@pytest.mark.slow
def test_one_diverging_seed_does_not_spoil_the_others(tmp_path):
    # Only long episodes meet the NaN, and some of these seeds draw none.
    settings = "env.length=2 env.other=3 env.nan_at=3 num_envs=1 steps=4 eval.episodes=1"
    with pytest.raises(shoal.TrainingError, match="non-finite") as failure:
        train(TRIVIAL, toy("Counter"), f"{settings} num_seeds=16", tmp_path)
    finished = [path.parent for path in tmp_path.glob("seed-*/summary.json")]
    assert 0 < len(finished) == 16 - str(failure.value).count("non-finite") < 16
    assert all(lines(seed)[-1]["eval/return"] == 2 for seed in finished)


@pytest.mark.slow
def test_every_logger_gets_every_line(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "SILENT": "true",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    algorithm, env, settings = FAMILIES["es"]
    heard, settings = [], f"{settings} steps=200 eval.every=100 log.tensorboard=true log.wandb=true"
    log = train(algorithm, env, settings, tmp_path / "run", on_metrics=heard.append).metrics
    pytest.importorskip("wandb").teardown()
    assert heard == [{"seed": 0} | line for line in log]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("eval/return")] == [
        (line["step"], pytest.approx(line["eval/return"])) for line in log
    ]
    assert events.Histograms("train/fitness")[0].histogram_value.num == 5
    (offline,) = tmp_path.glob("run/wandb/offline-*/*.wandb")
    assert offline.read_bytes().count(b"train/fitness_max") >= len(log)
    assert b"toys.py:" in offline.read_bytes() and bytes(TESTS) not in offline.read_bytes()
