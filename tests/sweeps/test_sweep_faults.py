"""What users and accidents do to a sweep's folder: second commands, extensions, deletions and passing problems."""

import errno
import importlib.util
import json
import shutil
import sqlite3

import pytest
from support import QUIET, TESTS, TRIVIAL, cli, contents, lines, toy, words
from toys import Cue

import shoal
from shoal.analysis import sweep_page
from shoal.runs.runner import Runner
from shoal.storage import files
from shoal.storage.run import RunFolder, checkpoint_steps
from shoal.storage.sweeps import SweepFolder
from shoal.support.errors import TooLarge
from shoal.training.machine import memory

pytestmark = pytest.mark.slow

# Actions are drawn, so a score rises with both the rate and the budget.
SETTINGS = f"{QUIET} steps=64 eval.every=16 eval.episodes=32 eval.greedy=false"
GRID = {"vary": {"algo.lr": [0.05, 0.2]}}
POPULATION = {"vary": {"algo.lr": "log:0.01..1"}, "pbt": 2}
SEARCH = {"vary": {"algo.lr": "log:0.01..1"}, "trials": 4}
IN_TURNS = {"vary": {"checkpoint.keep": [2, 3]}}
"""Its trials are in two batches, though they compile the same programs."""


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr(sweep_page, "sections", lambda *_: [])


def sweep(out, kind, settings="", **options):
    options = {"env": toy("Cue"), "fresh_seeds": 0} | kind | options
    return shoal.sweep(TRIVIAL, settings=words(f"{SETTINGS} {settings}"), out=out, **options)


def stopped_at(step, out, kind, settings="", **options):
    def listener(line):
        if line["step"] == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(out, kind, settings, on_metrics=listener, **options)
    return out


def statuses(result):
    return [trial["status"] for trial in result.trials]


def before_the_lock(monkeypatch, action):
    """The next command to take a lock is held up until `action` has run, as if it had been slow to start."""
    locked = RunFolder.locked

    def late(folder):
        monkeypatch.setattr(RunFolder, "locked", locked)
        action()
        return locked(folder)

    monkeypatch.setattr(RunFolder, "locked", late)


def test_a_resume_that_was_overtaken_goes_on_from_what_the_other_did(tmp_path, monkeypatch):
    out, first = stopped_at(32, tmp_path, POPULATION), []
    before_the_lock(monkeypatch, lambda: first.extend([shoal.resume(out), (out / "copies.csv").read_text()]))
    assert [shoal.resume(out), (out / "copies.csv").read_text()] == first
    assert max(copy.step for copy in SweepFolder(out).load().copies) > 16


def test_a_new_sweep_that_was_overtaken_is_refused(tmp_path, monkeypatch):
    first = {}
    before_the_lock(monkeypatch, lambda: sweep(tmp_path, GRID) and first.update(contents(tmp_path)))
    with pytest.raises(shoal.UsageError, match="holds a sweep"):
        sweep(tmp_path, POPULATION, resume=True)
    assert contents(tmp_path) == first


@pytest.mark.parametrize(("seeds", "extended"), [(1, "trial-0"), (2, "trial-0/seed-1")])
def test_a_trial_that_was_extended_before_it_had_a_score_is_scored_at_the_sweeps_budget(seeds, extended, tmp_path):
    whole = sweep(tmp_path / "whole", GRID, f"num_seeds={seeds}")
    out = stopped_at(32, tmp_path / "sweep", GRID, f"num_seeds={seeds}")
    longer = shoal.resume(out / extended, {"steps": 640})
    assert longer.summary["final"]["return"] > whole.summary["when_chosen"] and whole.summary["trial"] == 1
    mine, result = contents(out / "trial-0"), shoal.resume(out)
    assert (result.trials, result.summary) == (whole.trials, whole.summary)
    assert {line["step"] for line in result.metrics} == {16, 32, 48, 64} and contents(out / "trial-0") == mine


def test_a_trial_that_is_waiting_for_its_score_cannot_be_extended_meanwhile(tmp_path):
    out = stopped_at(32, tmp_path, GRID)
    shoal.resume(out / "trial-0")

    def listener(line):
        with pytest.raises(shoal.UsageError, match="Another process"):
            shoal.resume(out / "trial-0", {"steps": 80})

    assert [trial["step"] for trial in shoal.resume(out, on_metrics=listener).trials] == [64, 64]


@pytest.mark.parametrize(("fresh_seeds", "extended"), [(0, "trial-1"), (1, "retrained-1")])
def test_extending_the_winner_changes_none_of_its_scores(fresh_seeds, extended, tmp_path):
    first = sweep(tmp_path, GRID, "eval.absolute_episodes=32", fresh_seeds=fresh_seeds)
    assert shoal.resume(tmp_path / extended, {"steps": 320}).summary["absolute"]["return"] > first.summary["score"]
    record = SweepFolder(tmp_path).load()
    record.winner = None  # As after a kill just before the end.
    SweepFolder(tmp_path).save(record)
    assert shoal.resume(tmp_path) == first


@pytest.mark.parametrize("loss", [shutil.rmtree, lambda run: shoal.resume(run, {"steps": 80})], ids=["gone", "longer"])
def test_a_member_whose_copied_learner_is_lost_leaves_the_population(loss, tmp_path):
    record = SweepFolder(stopped_at(32, tmp_path, POPULATION)).load()
    copier = record.trials[record.copies[0].trial]
    loss(tmp_path / copier.name)
    result = shoal.resume(tmp_path)
    row = result.trials[copier.number]
    assert (row["status"], row["step"], row["score"]) == ("stopped", 16, copier.score)
    assert result.trials[result.summary["trial"]]["step"] == 64


def test_a_search_goes_on_the_same_without_its_ended_trials_folders(tmp_path):
    kept = sweep(tmp_path / "kept", SEARCH, "eval.absolute_episodes=32").path
    tidied = shutil.copytree(kept, tmp_path / "tidied", ignore=shutil.ignore_patterns("trial-*"))
    ours, theirs = (sweep(out, SEARCH, "eval.absolute_episodes=32", trials=8, resume=True) for out in (tidied, kept))
    assert (ours.trials, ours.summary) == (theirs.trials, theirs.summary) and "stopped" in statuses(ours)[4:]


def test_a_deleted_winner_keeps_its_scores(tmp_path):
    first = sweep(tmp_path, GRID, "eval.absolute_episodes=32", fresh_seeds=1)
    for name in ("trial-1", "retrained-1"):
        shutil.rmtree(tmp_path / name)
    (tmp_path / "report.html").unlink()
    again = shoal.resume(tmp_path)
    assert (again.trials, again.summary) == (first.trials, first.summary) and not (tmp_path / "retrained-1").exists()
    assert again.metrics == [line for line in first.metrics if line["trial"] == 0]


def test_format_1_takes_its_curves_from_the_folders_as_far_as_they_agree_with_its_scores(tmp_path):
    out = shutil.copytree(TESTS / "fixtures/sweep-v1", tmp_path / "sweep")
    logged = [(line["step"], line["eval/return"]) for line in lines(out / "trial-0") if line["step"] <= 32]
    with (out / "trial-0/metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 640, "eval/return": 500}) + "\n")
    shutil.rmtree(out / "trial-1")
    record = SweepFolder(out).load()
    assert [trial.curves for trial in record.trials] == [[logged], [[(32, 15)]]] and logged[-1] == (32, 21)
    SweepFolder(out).save(record)
    assert SweepFolder(out).load() == record


def unbegun_second_batch(out, settings="", **options):
    """Stops between the two batches."""
    hold = Runner.locked

    def locked(runner, runs):
        if runs[0].folder.path.name == "trial-1":
            raise KeyboardInterrupt
        return hold(runner, runs)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "locked", locked)
        sweep(out, IN_TURNS, settings, **options)
    return out


def test_a_moved_parent_refuses_a_resume_and_fails_no_trial(copy_of, tmp_path):
    parent = copy_of()
    out = unbegun_second_batch(tmp_path / "sweep", f"init.run={parent}")
    before, moved = contents(out), parent.rename(tmp_path / "moved")
    status, _, message = cli("resume", out)
    assert status == 2 and str(parent) in message and contents(out) == before
    moved.rename(parent)
    assert statuses(shoal.resume(out)) == ["done", "done"]


def test_so_does_a_missing_package(tmp_path, monkeypatch):
    before, find = contents(unbegun_second_batch(tmp_path)), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "wandb" else find(name, *rest))
    status, _, message = cli("resume", tmp_path, "log.wandb=true")
    assert status == 2 and "wandb" in message and contents(tmp_path) == before


def no_memory(*_):
    raise TooLarge("No memory is free.")


def test_so_does_a_refusal_of_a_program_that_has_trained_before(tmp_path, monkeypatch):
    sweep(tmp_path, SEARCH)
    monkeypatch.setattr(memory, "check_state", no_memory)
    with pytest.raises(shoal.UsageError, match="No memory"):
        sweep(tmp_path, SEARCH, trials=8, resume=True)
    assert len(SweepFolder(tmp_path).load().waiting()) == 4


def test_a_trial_that_may_itself_be_too_large_fails_alone_and_is_tried_again(tmp_path, monkeypatch):
    unbegun_second_batch(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "check_state", no_memory)
        status, _, message = cli("resume", tmp_path)
    assert status == 0 and f"To try them again: shoal resume {tmp_path}" in message
    assert statuses(shoal.resume(tmp_path)) == ["done", "done"]


def test_a_search_tries_again_the_points_that_were_refused_and_mends_its_study(tmp_path):
    import optuna

    refused = set()

    def make(reward=1):
        if reward in refused:
            raise ValueError("that one is out of stock")
        return Cue()

    kind = {"vary": {"env.reward": "1..4"}, "trials": 1, "env": make}
    tried = sweep(tmp_path, kind).trials[0]["env.reward"]
    refused.add(3 if tried == 2 else 2)  # A range's ends are checked before any trial.
    assert statuses(sweep(tmp_path, kind, trials=4, resume=True)).count("failed") == 1
    refused.clear()
    result = sweep(tmp_path, kind, trials=4, resume=True)
    assert "failed" not in statuses(result)
    assert [RunFolder(tmp_path / f"trial-{n}").settings()["env.reward"] for n in range(4)] == [
        trial["env.reward"] for trial in result.trials
    ]
    study = optuna.load_study(study_name="sweep", storage=f"sqlite:///{tmp_path}/optuna.db")
    assert [trial.value for trial in study.trials] == [trial["score"] for trial in result.trials]


def test_a_trial_that_diverged_is_tried_again_only_once_the_sweep_has_ended(tmp_path):
    def listener(line):
        if line["trial"] is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(tmp_path, {"vary": {"algo.lr": [1e30, 0.2]}}, fresh_seeds=1, on_metrics=listener)
    assert ["trial-0 failed" in cli("resume", tmp_path).err for _ in range(2)] == [False, True]


def test_an_error_in_on_metrics_saves_every_trial_and_fails_none(tmp_path):
    def listener(line):
        raise shoal.TrainingError("the callback's own")

    with pytest.raises(shoal.TrainingError, match=r"^the callback's own$"):
        sweep(tmp_path, GRID, "checkpoint.every=64", on_metrics=listener)
    assert [checkpoint_steps(tmp_path / f"trial-{number}") for number in range(2)] == [[16], [16]]
    assert len(SweepFolder(tmp_path).load().waiting()) == 2


@pytest.mark.parametrize("name", ["trials.csv", "config.yaml", "optuna.db"])
def test_a_full_disk_gives_one_line_that_says_how_to_resume(name, tmp_path, monkeypatch):
    replace, connect = files.replace, sqlite3.connect

    def replace_or_fail(path, content):
        if path.name == name:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(path, content)

    def connect_with_no_room(path, *arguments, **options):
        database = connect(path, *arguments, **options)
        if name in str(path):
            database.execute("PRAGMA max_page_count = 1")
        return database

    request = ["sweep", TRIVIAL, toy("Cue"), *SETTINGS.split(), "--vary", "algo.lr=log:0.01..1", "--trials", 4]
    with monkeypatch.context() as patch:
        patch.setattr(files, "replace", replace_or_fail)
        patch.setattr(sqlite3, "connect", connect_with_no_room)
        status, _, message = cli(*request, "--fresh-seeds", 0, "--out", tmp_path)
    last = message.splitlines()[-1]
    assert status == 1 and last.startswith("shoal: Could not write") and last.endswith(f"shoal resume {tmp_path}")
    assert set(statuses(shoal.resume(tmp_path))) == {"done", "stopped"}
