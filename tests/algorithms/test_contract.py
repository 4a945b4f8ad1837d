"""What every algorithm gets from the run loop: evaluation, resuming, devices, seeds and recording."""

import shutil

import jax
import numpy as np
import pytest
import xarray
from families import FAMILIES, ON_PYTHON
from support import assert_close_weights, assert_same_run, lines, train

import shoal
from shoal.api.requests import algorithm_class
from shoal.settings.catalogue import presets

pytestmark = pytest.mark.slow

BUDGET = "steps=300 eval.every=200"


@pytest.mark.parametrize("table", [FAMILIES, ON_PYTHON], ids=["jax", "python"])
def test_these_tests_cover_every_algorithm(table):
    assert {algorithm_class(name) for name, _, _ in table.values()} == set(map(algorithm_class, presets()))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """A way to train it, and a finished run."""
    algorithm, env, settings = FAMILIES[request.param]

    def run(extra, out):
        return train(algorithm, env, f"{settings} {BUDGET} {extra}", out).path

    return run, run("", tmp_path_factory.mktemp(request.param))


def test_a_run_cut_back_to_its_first_checkpoint_resumes_bit_for_bit(family, tmp_path):
    copy = shutil.copytree(family[1], tmp_path / "copy")
    (copy / "summary.json").unlink()
    shutil.rmtree(copy / "checkpoints" / str(lines(copy)[-1]["step"]))
    shoal.resume(copy)
    assert_same_run(copy, family[1])


def test_seeds_trained_together_match_a_seed_trained_alone(family, tmp_path):
    run, alone = family
    together = run("num_seeds=4 devices=2", tmp_path)
    assert_close_weights(alone, together / "seed-0")
    assert lines(together / "seed-1") != lines(together / "seed-0")
    assert shoal.evaluate(together / "seed-3")["return"] == lines(together / "seed-3")[-1]["eval/return"]


def test_a_recording_agrees_with_eval_and_replays_row_for_row(family, tmp_path):
    run, policy = family[1], shoal.load(family[1])
    recording = xarray.open_dataset(shoal.record(run, tmp_path / "a.h5"))
    assert recording.episode_return.values.tolist() == shoal.evaluate(run)["returns"]
    assert recording.episode_return.values.mean() == lines(run)[-1]["eval/return"]
    for index, length in enumerate(recording.length.values):
        episode, carry, reward = recording.isel(episode=index), policy.initial_carry(), np.zeros(3)
        for row in (episode.isel(time=time) for time in range(length)):
            observation = {
                "cue": row["observation.cue"].values,
                "rest": (row["observation.rest.0"].values.astype(np.uint8),),
            }
            _, carry, extras = policy.act(observation, carry, mask=row.action_mask.values, reward=reward)
            np.testing.assert_allclose(extras["hidden"], row.hidden, atol=1e-5)
            reward = row.reward.values
    replayed = xarray.open_dataset(shoal.record(run, tmp_path / "b.h5", replay=tmp_path / "a.h5"))
    for name in {"hidden", "cell", "value", "q_values", "action", "info.cue"} & set(recording):
        np.testing.assert_allclose(replayed[name], recording[name], atol=1e-5)


def test_the_one_step_function_is_differentiable(family):
    policy = shoal.load(family[1])

    def hidden(cue):
        observation = {"cue": cue, "rest": (np.full((3, 2, 17), 7, np.uint8),)}
        return policy.apply(policy.params, observation, policy.initial_carry())[2]["hidden"]

    jacobian = jax.jit(jax.jacfwd(hidden))(np.eye(3, 13, dtype="f"))
    sees_teammates = isinstance(policy._policy, shoal.networks.OrderedPolicy)
    assert jacobian[0, :, 0].any() and jacobian[0, :, 1:].any() == sees_teammates


def test_an_intervention_holds_its_units_agents_and_steps(family, tmp_path):
    path = shoal.record(family[1], tmp_path / "a.h5", clamp={"1": 0.7}, during=0, agents=2, episodes=2)
    held = np.isclose(xarray.open_dataset(path).hidden, 0.7, rtol=1e-6)
    assert np.argwhere(held).tolist() == [[0, 0, 2, 1], [1, 0, 2, 1]]


@pytest.mark.parametrize("name", ON_PYTHON)
def test_it_trains_resumes_and_evaluates_on_a_python_environment(name, tmp_path):
    algorithm, env, settings = ON_PYTHON[name]
    train(algorithm, env, f"{settings} steps=100 eval.every=100", tmp_path)
    last = shoal.resume(tmp_path, {"steps": 200}).metrics[-1]
    assert last["step"] >= 200 and shoal.evaluate(tmp_path)["return"] == last["eval/return"]


def test_erl_offers_each_of_its_policies_and_takes_a_budget_in_episodes(tmp_path):
    algorithm, env, settings = FAMILIES["erl"]
    last = train(algorithm, env, f"{settings} episodes=30 devices=2", tmp_path).metrics[-1]
    assert last["train/episodes"] == 35
    assert last["eval/rl/return"] == max(last["eval/rl:0/return"], last["eval/rl:1/return"])
    assert last["eval/return"] == max(last["eval/rl/return"], last["eval/centre/return"])
    for name in ("centre", "rl", "rl:1"):
        assert shoal.evaluate(tmp_path, policy=name)["return"] == last[f"eval/{name}/return"]
    with pytest.raises(shoal.UsageError, match="Unknown policy 'rl:2'"):
        shoal.load(tmp_path, policy="rl:2")
    assert shoal.resume(tmp_path, {"episodes": 40}).metrics[-1]["train/episodes"] == 42
