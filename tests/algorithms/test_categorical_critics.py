"""Critics with `algo.atoms`, which learn a value by classification, and with `algo.unit_weights`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from scipy import special, stats
from support import Rig, assert_resumes_exactly, planned, toy, train

import shoal
from shoal import ops
from shoal.ops.categorical_values import CategoricalValues

SMALL = "net.hidden=[16] num_envs=4 algo.batch_size=16 algo.buffer_size=500 algo.warmup_steps=8 algo.atoms=31"
QUICK = "env.continuous=true algo.gamma=0.9 algo.tau=0.1 algo.critic_lr=0.005"


def test_the_loss_and_the_value_match_their_equations():
    places, targets = np.arange(-10, 11) / 2, np.array([0.33, -5.0, 4.8, -70.0])
    outputs = np.random.default_rng(0).normal(size=(4, 22))
    logits, excess = outputs[:, :21], outputs[:, 21]
    bell = stats.norm.pdf(places, targets.clip(-5, 5)[:, None], 0.75 * 0.5)
    bell /= bell.sum(-1, keepdims=True)
    loss = -(bell * special.log_softmax(logits, -1)).sum(-1) + (excess + bell @ places - targets) ** 2
    np.testing.assert_allclose(CategoricalValues(21).loss(jnp.array(outputs), targets), loss, rtol=1e-5)
    mean = special.softmax(logits, -1) @ places + excess
    np.testing.assert_allclose(CategoricalValues(21).mean(jnp.array(outputs)), mean, rtol=1e-5)


@pytest.mark.parametrize("atoms", [2, 51])
@pytest.mark.parametrize("targets", [[0.123], [-5.0], [4.9, -0.2, 0.05], [0.5, 90.0], [-30.0, -5.01]])
def test_the_best_fit_is_the_mean_of_the_targets_wherever_they_lie(atoms, targets):
    values, targets = CategoricalValues(atoms), jnp.array(targets)
    slope = jax.grad(lambda outputs: values.loss(outputs, targets).mean())(jnp.zeros(atoms + 1))
    # At zero, the slopes are the uniform distribution less the best one, and minus twice the best excess.
    best = jnp.append(jnp.log(jnp.maximum(1 / atoms - slope[:-1], 1e-30)), -slope[-1] / 2)
    assert values.mean(best) == pytest.approx(float(targets.mean()), abs=1e-4)


def test_a_target_that_is_far_out_has_a_bounded_gradient():
    slope = jax.grad(lambda outputs: CategoricalValues(5).loss(outputs, jnp.float32(1e30)))(jnp.zeros(6))
    assert np.abs(slope).max() == 200


@pytest.mark.parametrize(("terminates", "largest"), [(True, 1.5), (False, 1.875)])
def test_the_largest_return_sums_through_a_truncation_and_not_through_a_termination(terminates, largest):
    ends = jnp.array([False, True, False, False])[:, None]
    after = shoal.TimeStep(None, -jnp.ones((4, 1, 1)), ends & terminates, ends & (not terminates))
    assert ops.follow_largest_return(jnp.zeros((1, 1)), 0.0, after, 0.5)[1] == largest
    assert ops.follow_largest_return(jnp.zeros((1, 1)), 7.0, after, 0.5)[1] == 7


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("algorithm", "settings", "largest", "value"),
    [
        ("td3", "critic.layer_norm=true algo.unit_weights=true", 10, 10),
        # The widest policy has an entropy of 0.684, which takes the value beyond the atoms.
        ("sac", "algo.tune_alpha=false algo.alpha=5 algo.lr=0.01", 5 * 5, 10 + 9 * 5 * 0.684),
    ],
)
def test_values_are_learnt_in_the_rewards_units_within_the_atoms_and_beyond(algorithm, settings, largest, value):
    rig = Rig(algorithm, toy("Constant"), f"{SMALL} {QUICK} {settings}")
    learnt = rig.iterate(400).metrics["critic_1_value"]
    assert rig.learner.statistics["largest_return"] == pytest.approx(largest, rel=1e-4)
    assert learnt.total / learnt.count == pytest.approx(value, rel=0.04)


@pytest.mark.numeric
def test_sac_learns_the_same_in_any_unit_of_reward():
    usual, loud = (
        Rig("sac", toy("Counter"), f"{SMALL} env.continuous=true env.reward={reward}") for reward in (1, 1024)
    )
    usual.iterate(10), loud.iterate(10)
    first, second = (rig.learner.agent for rig in (usual, loud))
    assert np.exp(second.log_alpha.params - first.log_alpha.params) == pytest.approx(1024, rel=1e-3)
    for name in ("actor", "critics"):
        ours, theirs = (jax.tree.leaves(getattr(agent, name).params) for agent in (first, second))
        assert max(float(jnp.abs(one - other).mean()) for one, other in zip(ours, theirs, strict=True)) < 1e-3


@pytest.mark.parametrize("unit_weights", [False, True])
def test_unit_weights_are_those_into_each_hidden_unit_of_each_agent(unit_weights):
    settings = f"{SMALL} env.actions=continuous algo.share_parameters=false algo.unit_weights={unit_weights}"
    critic = Rig("isac", toy("Match"), settings).algorithm.critic
    rng, shapes = np.random.default_rng(0), jax.eval_shape(critic.init, jax.random.PRNGKey(0))["critics"]
    before = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)
    for old, new in zip(before, critic.constrained(before), strict=True):
        kernel = old["hidden_0"]["kernel"]
        lengths = np.linalg.norm(kernel, axis=1, keepdims=True) if unit_weights else 1
        np.testing.assert_allclose(new["hidden_0"]["kernel"], kernel / lengths, rtol=1e-5)
        assert new["head"] is old["head"] and new["hidden_0"]["bias"] is old["hidden_0"]["bias"]


@pytest.mark.slow
def test_a_team_with_memory_resumes_records_its_values_and_starts_another_learner(tmp_path):
    task = "env.actions=continuous env.state=true steps=400 eval.every=200 eval.episodes=2"
    own = "algo.unit_weights=true algo.hold=8 algo.burn_in=2 algo.trace=4 algo.lr_decay=false net.core_size=4"
    run = train("rec_masac", toy("Match"), f"{SMALL} {task} {own}", tmp_path / "run").path
    assert_resumes_exactly(run, tmp_path / "copy")
    weights = shoal.load(run).params
    assert weights["critics"][0]["head"]["bias"].shape == (3 * 32,)
    with xarray.open_dataset(shoal.record(run, tmp_path / "a.h5", episodes=2, trust=True)) as recording:
        assert 0 < abs(recording.value).max() < 2 * weights["largest_return"]

    inherited = planned("rec_masac", toy("Match"), f"{task} init.run={run}")
    assert (inherited["algo.atoms"], inherited["algo.unit_weights"]) == (31, True)
    child = train("rec_masac", toy("Match"), f"{task} init.run={run} algo.atoms=0", tmp_path / "child").path
    start = shoal.load(child, checkpoint=0).params
    np.testing.assert_array_equal(start["actor"]["head"]["kernel"], weights["actor"]["head"]["kernel"])
    assert start["critics"][0]["head"]["bias"].shape == (3,)
    fresh = train("rec_masac", toy("Match"), f"{task} init.run={run} init.fresh=[critics]", tmp_path / "fresh").path
    assert shoal.load(fresh, checkpoint=0).params["largest_return"] == 0


@pytest.mark.parametrize("atoms", [1, 1025])
def test_a_useless_number_of_atoms_is_refused(atoms):
    with pytest.raises(shoal.UsageError, match="from 2 to 1,024 atoms"):
        planned("td3", toy("Constant"), f"env.continuous=true algo.atoms={atoms}")
