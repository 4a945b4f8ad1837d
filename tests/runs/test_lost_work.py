"""No refusal, accident or tidy-up costs a user the work that a run folder holds."""

import hashlib
import json
import shutil

import jax
import pytest
from support import PLUMBING, QUIET, assert_same_run, lines, sim, toy, train
from trivial import Trivial

import shoal
from shoal.cli import main
from shoal.runs.runner import Runner
from shoal.settings import catalogue
from shoal.storage.run import FORMAT, RunFolder, checkpoint_steps

DRIFT = f"{__file__}:Drift"
SMALL = "net.hidden=[4] num_envs=4 eval.every=32"
TASK = """
import jax.numpy as jnp, shoal

class Task:
    spec = shoal.EnvSpec(1, shoal.Box([0.0], [2.0]), 3)

    def reset(self, key):
        return (), shoal.TimeStep(jnp.ones((1, 2)))

    def step(self, state, action, key):
        return (), shoal.TimeStep(jnp.ones((1, 2)), action[0])
"""


class Drift(Trivial):
    """Every weight moves by the mean reward, whatever the spaces are."""

    actions = (shoal.Box, shoal.Discrete)

    def tell(self, state, behaviour, steps, clock):
        return jax.tree.map(lambda weight: weight + self.settings.lr * steps.after.reward.mean() / 9, state), {}


def checksum(folder):
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "task.py").write_text(TASK)
    return train(DRIFT, f"{project}/task.py:Task", f"{SMALL} steps=96 checkpoint.keep=3", project / "run").path


@pytest.fixture
def run(finished, tmp_path):
    """A copy with a task file of its own, and without the lock file, as after a download."""
    shutil.copy(finished.parent / "task.py", tmp_path)
    copy = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns(".lock"))
    replace(copy / "config.yaml", str(finished.parent), str(tmp_path))
    return copy


def damage_checkpoints(run):
    for index in run.glob("checkpoints/*/index/metadata"):
        index.write_text("{")


def cut_settings(run):
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text[: text.index("  lr:")])


DAMAGE = {
    "damaged": damage_checkpoints,
    "its observation is": lambda run: replace(run.parent / "task.py", "(1, 2)", "(1, 3)"),
    "its action is": lambda run: replace(run.parent / "task.py", "[2.0]", "[9.0]"),
    "cut short": cut_settings,
    "There is no file": lambda run: (run.parent / "task.py").unlink(),
    "format version 99": lambda run: replace(run / "run.json", f'"format_version": {FORMAT}', '"format_version": 99'),
    "need shape": lambda run: replace(run / "config.yaml", "hidden: [4]", "hidden: [5]"),
}


def commands(run):
    again = [DRIFT, f"{run.parent}/task.py:Task", *f"{QUIET} {SMALL} steps=96 checkpoint.keep=3".split()]
    return {
        "resume": ["resume", str(run), "steps=128"],
        "train": ["train", *again, "--out", str(run), "--resume"],
        "eval": ["eval", str(run)],
        "record": ["record", str(run), "--out", str(run / "recordings/a.h5")],
    }


def assert_refused(arguments, message, run, capsys):
    before = checksum(run)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert checksum(run) == before


@pytest.mark.parametrize("command", ["resume", "train", "eval", "record"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_run_is_refused_and_no_byte_changes(message, command, run, capsys):
    DAMAGE[message](run)
    if command == "train":
        (run / "summary.json").unlink()
        message = {"There is no file": "no file", "need shape": "other settings"}.get(message, message)
    assert_refused(commands(run)[command], message, run, capsys)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: replace(run / "metrics.jsonl", '{"step": 64', 'oops {"step": 64'), "Line 2 of"),
        (lambda run: replace(run / "config.yaml", "  episodes: 2\n", ""), "it lacks eval.episodes"),
        (lambda run: (run / "summary.json").write_text("{}"), "summary.json is damaged"),
    ],
)
def test_a_resume_refuses_a_damaged_file_and_no_byte_changes(damage, message, run, capsys):
    damage(run)
    assert_refused(commands(run)["resume"], message, run, capsys)


@pytest.mark.parametrize(
    ("command", "extra", "message"),
    [
        ("train", ["algo.lr=0.5"], "other settings"),
        ("train", ["algo.lrr=0.5"], "Unknown setting"),
        ("resume", ["algo.lr=0.5"], "cannot change"),
        ("resume", ["devices=3"], "does not divide"),
        ("resume", ["workers=2"], "no effect"),
        ("resume", ["--env", toy("Counter")], "does not fit"),
        ("eval", ["--checkpoint", "5"], "no checkpoint"),
        ("eval", ["--policy", "other"], "Unknown policy"),
        ("eval", ["--silence", "99"], "out of range"),
        ("eval", ["env.wind=2"], "Unknown setting"),
        ("record", ["--layers", "retina"], "Unknown layer"),
        ("record", ["--replay", __file__], "Cannot open"),
    ],
)
def test_a_mistake_is_refused_and_no_byte_changes(command, extra, message, run, capsys):
    assert_refused([*commands(run)[command], *extra], message, run, capsys)


def test_an_occupied_untrusted_or_locked_run_is_refused_and_no_byte_changes(run, capsys, monkeypatch):
    assert_refused(commands(run)["train"][:-1], "already holds a run", run, capsys)
    with RunFolder(run).locked():
        assert_refused(commands(run)["resume"], "Another process", run, capsys)
    monkeypatch.delenv("SHOAL_TRUST")
    for command in ("resume", "eval", "record"):
        assert_refused(commands(run)[command], "--trust", run, capsys)


def overtaken_by(other, monkeypatch):
    """The next command is held up before it plans its run, until `other` has run."""
    plan = Runner.plan_for

    def late(runner, request):
        monkeypatch.setattr(Runner, "plan_for", plan)
        other()
        return plan(runner, request)

    monkeypatch.setattr(Runner, "plan_for", late)


def test_a_resume_that_was_overtaken_does_not_put_back_the_budget_that_it_read(copy_of, monkeypatch):
    def stop(line):
        raise KeyboardInterrupt

    def extend():
        with pytest.raises(KeyboardInterrupt):
            shoal.resume(run, {"steps": 640}, on_metrics=stop)
        left.update(checksum(run))

    run, left = copy_of(), {}
    (run / "summary.json").unlink()
    overtaken_by(extend, monkeypatch)
    with pytest.raises(shoal.UsageError, match="Another process"):
        shoal.resume(run)
    assert checksum(run) == left and RunFolder(run).settings()["steps"] == 640


def test_a_new_run_that_was_overtaken_does_not_give_the_others_results_as_its_own(copy_of, tmp_path, monkeypatch):
    overtaken_by(copy_of, monkeypatch)
    with pytest.raises(shoal.UsageError, match="Another process"):
        train(*PLUMBING[:2], f"{PLUMBING[2]} algo.lr=0", tmp_path / "run")


@pytest.mark.parametrize(
    "resave", [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text.replace("\n", "\n\n").strip()]
)
def test_a_log_that_an_editor_saved_loses_no_line(resave, run):
    before = lines(run)
    (run / "metrics.jsonl").write_bytes(resave((run / "metrics.jsonl").read_text()).encode())
    shoal.resume(run, {"steps": 128})
    assert lines(run)[:-1] == before and len(before) == 3


def test_a_run_without_checkpoints_starts_again_and_keeps_its_results(run, capsys):
    log, summary = (run / "metrics.jsonl").read_bytes(), (run / "summary.json").read_bytes()
    shutil.rmtree(run / "checkpoints")
    assert [line["step"] for line in shoal.resume(run, {"steps": 128}).metrics] == [32, 64, 96, 128]
    assert "kept as metrics.1.jsonl and summary.1.json" in capsys.readouterr().err
    assert ((run / "metrics.1.jsonl").read_bytes(), (run / "summary.1.json").read_bytes()) == (log, summary)


def test_a_damaged_checkpoint_is_set_aside(run):
    (run / "checkpoints/96/index/metadata").write_text("{")
    shoal.resume(run, {"steps": 128})
    assert (run / "checkpoints/96.1.damaged/state").is_dir() and checkpoint_steps(run) == [64, 96, 128]


@pytest.mark.slow
@pytest.mark.parametrize("env", [toy("Cue"), "gymnasium/CartPole-v1"])
def test_only_the_seed_without_checkpoints_starts_again(env, tmp_path):
    train(DRIFT, env, f"{SMALL} steps=64 num_seeds=3 checkpoint.keep=1", tmp_path)
    shutil.rmtree(tmp_path / "seed-1/checkpoints")
    heard = []
    shoal.resume(tmp_path, {"steps": 96}, on_metrics=heard.append)
    assert sorted((line["seed"], line["step"]) for line in heard) == [(0, 96), (1, 32), (1, 64), (1, 96), (2, 96)]


@pytest.mark.slow
def test_a_later_seed_is_refused_before_an_earlier_one_trains(tmp_path, capsys):
    train(DRIFT, "gymnasium/CartPole-v1", f"{SMALL} steps=32 num_seeds=2", tmp_path)
    damage_checkpoints(tmp_path / "seed-1")
    assert_refused(["resume", str(tmp_path), "steps=64"], "seed-1 is damaged", tmp_path, capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "fault"), [(toy("Counter"), "env.nan_at=1"), (sim("Awkward"), "env.fault=raise env.at=3")]
)
@pytest.mark.parametrize("seeds", [1, 2])
def test_a_failure_before_the_first_step_leaves_nothing(env, fault, seeds, tmp_path):
    with pytest.raises(shoal.TrainingError):
        train(DRIFT, env, f"{SMALL} {fault} num_seeds={seeds}", tmp_path / "new/run")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_under_a_path_with_brackets_resumes(finished, tmp_path):
    settings = f"{SMALL} steps=64 checkpoint.keep=3 log.tensorboard=true"
    out = train(DRIFT, f"{finished.parent}/task.py:Task", settings, tmp_path / "sweep/hidden=[64,64]").path
    assert_same_run(shoal.resume(out, {"steps": 96}).path, finished)


@pytest.mark.slow
def test_a_moved_project_resumes_and_evaluates(finished, tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/task.py").write_text(TASK)
    train(DRIFT, f"{tmp_path}/here/task.py:Task", f"{SMALL} steps=32 checkpoint.keep=3", tmp_path / "here/runs/a")
    moved = (tmp_path / "here").rename(tmp_path / "there") / "runs/a"
    assert shoal.evaluate(moved)["return"] == lines(finished)[0]["eval/return"]
    shoal.resume(moved, {"steps": 64})
    elsewhere = (tmp_path / "there/task.py").rename(tmp_path / "task.py")
    assert main(["resume", str(moved), "steps=96", "--env", f"{elsewhere}:Task"]) == 0
    assert_same_run(moved, finished)
    assert shoal.evaluate(moved)["step"] == 96


def test_a_run_neither_replaces_a_users_file_nor_lies_where_it_would_be_removed(finished, tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    refusals = {
        tmp_path: "holds run.json",
        finished / "checkpoints/7": "another run's",
        tmp_path / ("a" * 300): "too long",
    }
    for out, message in refusals.items():
        with pytest.raises(shoal.UsageError, match=message):
            train(DRIFT, toy("Counter"), SMALL, out)
    assert (tmp_path / "run.json").read_text() == '{"mine": 1}'


def test_a_finished_run_says_that_it_has_lost_its_checkpoints(finished, tmp_path, capsys):
    run = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert shoal.resume(run).metrics == shoal.resume(finished).metrics
    assert capsys.readouterr().err.count("has lost its last checkpoint") == 1


@pytest.mark.slow
def test_an_edited_file_is_what_runs_even_in_a_copied_project_and_the_run_says_so(tmp_path, capsys):
    task = "from toys import Counter\ndef make():\n    return Counter(reward=1.0)"
    (tmp_path / "first").mkdir()
    (tmp_path / "first/task.py").write_text(task)
    train(DRIFT, f"{tmp_path}/first/task.py:make", f"{SMALL} steps=32", tmp_path / "first/run")
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    assert shoal.evaluate(copy / "run")["return"] == 3 and "has changed" not in capsys.readouterr().err
    (copy / "task.py").write_text(task.replace("1.0", "2.0"))
    assert shoal.evaluate(copy / "run")["return"] == 6 and f"{copy}/task.py has changed" in capsys.readouterr().err
    assert shoal.evaluate(tmp_path / "first/run")["return"] == 3


@pytest.mark.slow
def test_an_environment_that_changes_folder_moves_no_path(finished, tmp_path, monkeypatch):
    (tmp_path / "assets").mkdir()
    (tmp_path / "task.py").write_text(f"{TASK}\ndef make():\n    __import__('os').chdir('assets')\n    return Task()")
    shutil.copytree(finished, tmp_path / "parent")
    monkeypatch.chdir(tmp_path)
    result = train(DRIFT, "task.py:make", f"{SMALL} steps=32 init.run=parent", "run")
    assert json.loads((tmp_path / "run/summary.json").read_text()) == result.summary and result.path.samefile("../run")
    for command in (["resume", "run", "steps=64"], ["eval", "run"], ["record", "run", "--out", "a.h5"]):
        monkeypatch.chdir(tmp_path)
        assert main(command) == 0
    assert (tmp_path / "a.h5").exists() and checkpoint_steps(tmp_path / "run") == [32, 64]
    assert not list((tmp_path / "assets").iterdir())


@pytest.mark.slow
def test_the_command_that_began_a_run_continues_it_after_the_defaults_have_changed(trained, copy_of, monkeypatch):
    request = ("ppo", toy("Cue"), f"{SMALL} algo.rollout_length=4 algo.minibatches=1 algo.epochs=1 steps=64")
    finished, run = trained(*request), copy_of(*request)
    shutil.rmtree(run / "checkpoints/64")
    (run / "summary.json").unlink()
    monkeypatch.setitem(catalogue.presets()["ppo"].settings, "algo.gamma", 0.5)
    monkeypatch.setattr(catalogue, "tuned", lambda *names: {"algo.clip": 0.9, "schedule.algo.lr": [[0, 1.0]]})
    train(*request, run, resume=True)
    assert_same_run(run, finished)
