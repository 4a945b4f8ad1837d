"""Critics with `algo.atoms`, which learn a value as a histogram."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from scipy import special, stats
from support import Rig, planned, toy, train

import shoal
from shoal import ops
from shoal.ops.histograms import Histogram

SMALL = "net.hidden=[16] num_envs=4 algo.batch_size=16 algo.buffer_size=500 algo.warmup_steps=8 algo.atoms=32"


def test_the_loss_and_the_value_match_their_equations():
    rng, places = np.random.default_rng(0), np.arange(-13, 14) / 10
    logits, excess, target = rng.normal(size=(4, 27)), rng.normal(size=4), np.array([0.33, -1.0, 2.5, -7.0])
    bell = stats.norm.pdf(places, target.clip(-1, 1)[:, None], 0.075)
    entropy = -(bell / bell.sum(-1, keepdims=True) * special.log_softmax(logits, -1)).sum(-1)
    expected = entropy + (excess - [0, 0, 1.5, -6]) ** 2
    np.testing.assert_allclose(Histogram(27).loss(logits, excess, target), expected, rtol=1e-5)
    np.testing.assert_allclose(Histogram(27).value(logits, excess), special.softmax(logits, -1) @ places + excess, 1e-5)


@pytest.mark.parametrize("targets", [[0.123], [-1.0], [0.9, -0.2, 0.05], [0.5, 40.0], [-3.0, -1.01]])
def test_the_best_fit_is_the_mean_of_the_targets_wherever_they_lie(targets):
    histogram, targets = Histogram(48), jnp.array(targets)
    slope = jax.grad(lambda *outputs: histogram.loss(*outputs, targets).mean(), (0, 1))(jnp.zeros(48), 0.0)
    # At zero, the slopes are the uniform distribution less the best one, and minus twice the best excess.
    best = jnp.log(jnp.maximum(1 / 48 - slope[0], 1e-30)), -slope[1] / 2
    assert histogram.value(*best) == pytest.approx(float(targets.mean()), abs=1e-4)


def test_the_range_sums_through_a_truncation_and_not_through_a_termination():
    reward, ends = jnp.ones((4, 1, 1)), jnp.array([False, True, False, False])[:, None]
    for terminated, largest in ((ends, 1.5), (ends & False, 1.875)):
        after = shoal.TimeStep(None, reward, terminated, ends & ~terminated)
        returns, ends_so_far = ops.widen_value_range(jnp.zeros((1, 1)), jnp.zeros(2), after, 0.5)
        assert ends_so_far.tolist() == [0, largest]
        _, (low, high) = ops.widen_value_range(returns, ends_so_far, after._replace(reward=-reward), 0.5)
        assert -1.875 <= low < -1.25 and high == largest


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("algorithm", "settings", "value"),
    [
        ("td3", "", 10),
        # The widest policy has an entropy of 0.684, which takes the value far beyond any sum of rewards.
        ("sac", "algo.tune_alpha=false algo.alpha=5 algo.lr=0.01", 10 + 9 * 5 * 0.684),
    ],
)
def test_values_are_learnt_in_the_rewards_units_within_the_range_and_beyond(algorithm, settings, value):
    quick = "env.continuous=true algo.gamma=0.9 algo.tau=0.1 algo.critic_lr=0.005"
    rig = Rig(algorithm, toy("Constant"), f"{SMALL} {quick} {settings}")
    learnt = rig.iterate(400).metrics["critic_1_value"]
    assert rig.learner.statistics["value_range"].tolist() == pytest.approx([0, 10], rel=1e-4)
    assert learnt.total / learnt.count == pytest.approx(value, rel=0.04)


@pytest.mark.numeric
def test_a_first_prize_does_not_multiply_the_values_of_critics_or_targets():
    quick = "env.continuous=true algo.gamma=0.9 algo.tau=0.1 algo.tune_alpha=false algo.alpha=5"
    rig = Rig("sac", toy("Constant"), f"{SMALL} {quick}")
    rig.iterate(100)
    behaviour, steps = rig.collect()
    prized = steps._replace(after=steps.after._replace(reward=steps.after.reward.at[0, 0].set(1000)))
    told, _ = jax.jit(rig.algorithm.tell)(rig.learner, behaviour, prized, rig.clock)
    assert told.statistics["value_range"][1] > 1000

    for state in (rig.learner, told):
        for critics in ({"critics": state.agent.critics.params}, state.agent.targets):
            values = rig.algorithm.critic.values(critics | state.statistics, steps.before, steps.action)
            assert values.min() > 10 and values.max() < 100, "about 41, where stretching would give 4,000"


@pytest.mark.slow
def test_a_centralised_team_records_its_values_and_starts_another_kind_of_learner(tmp_path):
    task = "env.actions=continuous env.state=true steps=400 eval.episodes=2"
    run = train("masac", toy("Match"), f"{SMALL} {task}", tmp_path / "run").path
    weights = shoal.load(run).params
    low, high = weights["value_range"]
    assert weights["critics"][0]["atoms"]["bias"].shape == (3 * 32,)
    with xarray.open_dataset(shoal.record(run, tmp_path / "a.h5", episodes=2, trust=True)) as recording:
        assert low < recording.value.mean() < high

    assert planned("masac", toy("Match"), f"{task} init.run={run}")["algo.atoms"] == 32
    child = train("masac", toy("Match"), f"{task} init.run={run} algo.atoms=0", tmp_path / "child").path
    start = shoal.load(child, checkpoint=0).params
    np.testing.assert_array_equal(start["actor"]["head"]["kernel"], weights["actor"]["head"]["kernel"])
    assert "atoms" not in start["critics"][0]


def test_too_few_atoms_are_refused():
    with pytest.raises(shoal.UsageError, match="from 16 to 1,024 atoms"):
        planned("td3", toy("Constant"), "env.continuous=true algo.atoms=5")
