"""`init.run`: which weights a run begins with, and in what network."""

import itertools
import shutil

import numpy as np
import pytest
from support import PLUMBING, TESTS, TRIVIAL, cli, contents, in_ci, lines, toy, train

import shoal
from shoal.setup import borrowing

RELU = TESTS / "fixtures/v2/dqn"
WALK = "stored_envs:Walk"


def test_the_network_takes_its_form_from_the_parent():
    config = shoal.make_algorithm("ppo", WALK, {"init.run": RELU}).config
    assert (config.net.activation, config.net.hidden, config.algo.normalise_observations) == ("relu", (4,), False)
    assert (config.critic.activation, config.critic.hidden) == ("relu", (4,))


def test_a_fresh_critic_leaves_the_parents_units_behind():
    shapes = {name: {"w": np.ones(1)} for name in ("actor", "critic", "return_moments")}
    arrays = {f"{name}.w": np.ones(1) for name in shapes}
    assert borrowing.borrowed(shapes, arrays, [], "it").anew == []
    assert borrowing.borrowed(shapes, arrays, ["critic"], "it").anew == ["critic", "return_moments"]


def test_a_promised_core_is_not_dropped_for_a_parent_without_one(tmp_path):
    with pytest.raises(shoal.UsageError, match=r"actor\.core.* is missing"):
        train("rec_ppo", WALK, f"init.run={RELU}", tmp_path / "run")


def test_a_form_that_the_weights_would_fit_and_misread_is_refused(tmp_path):
    status, _, message = cli("train", "ppo", WALK, f"init.run={RELU}", "net.activation=tanh", "--out", tmp_path / "run")
    assert status == 2 and "net.activation=relu" in message and not contents(tmp_path)


def test_the_stored_settings_name_the_same_weights_from_any_folder_and_for_good(copy_of, tmp_path, monkeypatch):
    parent = copy_of(name="parent")
    monkeypatch.chdir(tmp_path)
    command = (TRIVIAL, toy("Cue"), f"{PLUMBING[2]} init.run=parent", "child")
    child = train(*command).path.absolute()
    assert lines(child)[0]["train/size"] > lines(parent)[-1]["train/size"]

    def repeated(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        return lines(shoal.train(config=child / "config.yaml", out="run").path)

    shoal.resume(parent, {"steps": 48})
    assert repeated("beside a newer checkpoint") == lines(child)
    shutil.rmtree(parent)
    train(TRIVIAL, toy("Cue"), f"{PLUMBING[2]} seed=1", parent)
    assert repeated("beside another run of that name") == lines(child)

    shutil.copy(child / "config.yaml", tmp_path / "alone.yaml")
    with pytest.raises(shoal.UsageError, match="no longer holds the weights"):
        shoal.train(config=tmp_path / "alone.yaml", out=tmp_path / "alone")

    shutil.rmtree(parent)
    monkeypatch.chdir(tmp_path)
    expected = lines(child)
    shutil.rmtree(child / "checkpoints")
    (child / "summary.json").unlink()
    np.testing.assert_equal(lines(train(*command, resume=True).path), expected)


@pytest.mark.slow
def test_runs_from_the_same_weights_are_seeds_of_one_method_wherever_those_lay(copy_of, tmp_path):
    for seed in range(2):
        parent = copy_of(name=f"parent-{seed}")
        train(*PLUMBING[:2], f"steps=16 seed={seed} init.run={parent}", tmp_path / f"runs/{seed}")
    assert [row["seeds"] for row in shoal.report(tmp_path / "runs", tmp_path / "a.html").tables["Final scores"]] == [
        "2"
    ]


def first_weights(run):
    return shoal.load(run, checkpoint=0).params


@pytest.mark.slow
def test_fresh_layers_let_the_spaces_differ_and_the_others_are_kept(tmp_path):
    small = "num_envs=4 algo.rollout_length=8 steps=64 eval.episodes=2"
    parent = train("ppo", toy("Cue"), f"{small} net.hidden=[5,6]", tmp_path / "parent").path
    child = "ppo", toy("Constant"), f"{small} env.continuous=true init.run={parent}"
    with pytest.raises(shoal.UsageError, match=r"init\.fresh=\[head,hidden_0\]"):
        train(*child, tmp_path / "child")
    with pytest.raises(shoal.UsageError, match=r"haed.*head"):
        train(*child[:2], f"{child[2]} init.fresh=[haed]", tmp_path / "child")

    ours = first_weights(train(*child[:2], f"{child[2]} init.fresh=[head,hidden_0]", tmp_path / "child").path)
    theirs = shoal.load(parent).params
    np.testing.assert_equal(ours["actor"]["hidden_1"], theirs["actor"]["hidden_1"])
    assert ours["actor"]["hidden_0"]["kernel"].shape == (1, 5) and ours["actor"]["head"]["kernel"].shape == (6, 1)


CONTINUOUS = {
    "ppo": "num_envs=4 algo.rollout_length=8",
    "sac": "algo.warmup_steps=16 algo.batch_size=4",
    "td3": "algo.warmup_steps=16 algo.batch_size=4",
    "openes": "algo.population=4",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"), in_ci([("sac", "ppo"), ("ppo", "td3")], itertools.permutations(CONTINUOUS, 2))
)
def test_one_learner_starts_with_the_actions_of_another(first, second, trained, tmp_path):
    common = "env.continuous=true steps=64 eval.episodes=2"
    parent = trained(first, toy("Counter"), f"{common} net.hidden=[5] {CONTINUOUS[first]}")
    child = train(second, toy("Counter"), f"{common} init.run={parent} {CONTINUOUS[second]}", tmp_path).path
    seen = np.float32([[2, 0.3]])
    theirs, ours = (
        policy.act(seen, policy.initial_carry())[0] for policy in (shoal.load(parent), shoal.load(child, 0))
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert theirs != 4
