"""Runs are seeds of one task and one method only if their code, and its arguments, are the same."""

import json
import shutil

import pytest
from support import PLUMBING, TESTS, TRIVIAL, train

import shoal
from shoal.analysis import grouping
from shoal.analysis.runs import find_runs
from shoal.storage.run import RunFolder

SPEC = shoal.EnvSpec(1, shoal.Discrete(2))


def stored(path, seed, fingerprints=None, **settings):
    """A run with one evaluation. Without `fingerprints`, it records only what format 2 did."""
    folder = RunFolder(path)
    folder.create({"algorithm": "ppo", "environment": "suite/a", "seed": seed} | settings, SPEC, {})
    description = json.loads((path / "run.json").read_text())
    description.pop("fingerprints", None)
    (path / "run.json").write_text(json.dumps(description | ({"fingerprints": fingerprints} if fingerprints else {})))
    folder.append({"step": 1, "seconds": 1, "eval/return": 1})


def pools(folder):
    """For each task, for each of its methods, the names of the runs that are its seeds."""
    tasks, _ = grouping.group(find_runs([folder])[0])
    return sorted(sorted([run.path.name for run in runs] for runs in methods.values()) for methods in tasks.values())


def test_an_edit_of_the_environments_file_makes_another_task_and_a_move_does_not(tmp_path):
    for name, seed, place, reward in (("a", 0, "here", 1), ("b", 1, "there", 1), ("c", 0, "here", 100)):
        (tmp_path / place).mkdir(exist_ok=True)
        (tmp_path / place / "task.py").write_text(f"REWARD = {reward}")
        stored(tmp_path / "runs" / name, seed, environment=f"{tmp_path / place}/task.py:Task")
    assert pools(tmp_path / "runs") == [[["a", "b"]], [["c"]]]
    tasks, notes = grouping.group(find_runs([tmp_path / "runs"])[0])
    assert [name[:-6] for name in tasks] == ["task.py:Task@"] * 2
    assert all(any(name in note for note in notes) for name in tasks)


@pytest.mark.parametrize("key", ["algorithm", "net.encoder"])
def test_an_edit_of_the_learners_file_makes_another_method(key, tmp_path):
    for seed, (name, width) in enumerate({"a": 1, "b": 1, "c": 2}.items()):
        (tmp_path / "own.py").write_text(f"WIDTH = {width}")
        stored(tmp_path / "runs" / name, seed, label="mine", **{key: f"{tmp_path}/own.py:Own"})
    assert pools(tmp_path / "runs") == [[["a", "b"], ["c"]]]


def test_a_run_without_fingerprints_joins_those_that_had_the_same_file(tmp_path):
    (tmp_path / "task.py").write_text("REWARD = 1")
    for seed, (name, history) in enumerate({"old": None, "new": ["1"], "mixed": ["0", "1"]}.items()):
        stored(tmp_path / name, seed, history and {"environment": history}, environment=f"{tmp_path}/task.py:Task")
    assert pools(tmp_path) == [[["mixed"]], [["old", "new"]]]


def test_lambdas_without_fingerprints_are_pooled_only_within_one_command(tmp_path):
    for seed, name in enumerate(["a", "b", "several/seed-2", "several/seed-3"]):
        stored(tmp_path / name, seed, environment="<python>:<lambda>")
    assert pools(tmp_path) == [[["a"]], [["b"]], [["seed-2", "seed-3"]]]


def test_one_lambda_is_one_method_whatever_number_its_process_gave_it(tmp_path):
    for seed, (name, number, digest) in enumerate([("a", "", "1"), ("b", "-2", "1"), ("c", "", "2")]):
        stored(tmp_path / name, seed, {"algo.penalty": [digest]}, **{"algo.penalty": f"<python>:<lambda>{number}"})
    assert pools(tmp_path) == [[["a", "b"], ["c"]]]


@pytest.mark.parametrize("other", [{"conventions": 1}, {"eval.env.level": 2}])
def test_another_way_of_scoring_makes_another_task(other, tmp_path):
    stored(tmp_path / "a", 0)
    stored(tmp_path / "b", 1, **other)
    assert pools(tmp_path) == [[["a"]], [["b"]]]


def test_a_run_of_an_earlier_format_is_pooled_with_its_like(tmp_path):
    old = RunFolder(shutil.copytree(TESTS / "fixtures/v1/sac", tmp_path / "old"))
    new = RunFolder(tmp_path / "new")
    new.create(old.settings() | {"seed": 99, "env.waive": [], "env.one_hot_codes": True}, old.spec(), {})
    new.append(old.metrics()[-1])
    assert pools(tmp_path) == [[["old", "new"]]]


def test_paths_that_end_alike_keep_the_folders_that_tell_them_apart(tmp_path):
    for seed, parent in enumerate(["/home/ada/easy/run", "/home/ada/hard/run"]):
        stored(tmp_path / str(seed), seed, **{"init.run": parent})
    tasks, _ = grouping.group(find_runs([tmp_path])[0])
    assert list(tasks["suite/a"]) == ["ppo init.run=easy/run", "ppo init.run=hard/run"]


@pytest.mark.slow
def test_lambdas_are_pooled_by_the_values_that_they_close_over(tmp_path):
    import toys

    def factory(reward):
        return lambda: toys.Cue(reward=reward)

    for seed, (name, reward) in enumerate({"a": 1.0, "b": 1.0, "c": 100.0}.items()):
        train(TRIVIAL, factory(reward), f"{PLUMBING[2]} seed={seed}", tmp_path / name)
    assert pools(tmp_path) == [[["a", "b"]], [["c"]]]


@pytest.mark.slow
def test_a_run_that_was_resumed_after_an_edit_is_a_seed_of_neither_version(tmp_path):
    def write(reward):
        (tmp_path / "task.py").write_text(f"import toys\ndef make(): return toys.Cue(reward={reward})")

    def run(name, seed, steps):
        return train(TRIVIAL, f"{tmp_path}/task.py:make", f"steps={steps} eval.every=16 seed={seed}", tmp_path / name)

    write(1.0)
    run("mixed", 0, 16)
    shoal.resume(run("unchanged", 1, 16).path, {"steps": 32})
    run("before", 2, 32)
    write(100.0)
    shoal.resume(tmp_path / "mixed", {"steps": 32})
    run("after", 3, 32)
    assert pools(tmp_path) == [[["after"]], [["mixed"]], [["unchanged", "before"]]]
