"""PPO learns whatever the sizes of rewards and actions, and values are in the reward's units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from jax.sharding import Mesh, PartitionSpec
from support import TESTS, Rig, stored, train

import shoal
from shoal import networks, ops
from shoal.ops import parallel
from shoal.setup import requests
from shoal.storage import migrations

STORED = TESTS / "fixtures/v1/rec_ppo"


def task(name):
    return f"{TESTS / 'scales.py'}:{name}"


def mean(metric):
    return float(metric.total / metric.count)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "iterations", "mark"), [("Minefield", 95, 7.2), ("Dial", 95, 5)])
def test_huge_early_costs_do_not_stop_later_learning(name, iterations, mark):
    """These are returns while exploring, of at most 8. On the dial, the best setting that ignores the sign earns 0."""
    assert mean(Rig("ppo", task(name)).iterate(iterations).metrics["return"]) > mark


@pytest.mark.slow
def test_values_do_not_feed_on_themselves_where_episodes_only_time_out():
    rig = Rig("ff_ippo", task("Drift"), "num_envs=32")
    rig.iterate(300)
    values = []
    for _ in range(20):  # They swing about the truth from one update to the next.
        rig.iterate(7)
        values.append(rig.algorithm.value(rig.algorithm.policies(rig.learner)["policy"], rig.collect()[1]).mean())
    assert np.mean(values) == pytest.approx(100, rel=0.15)


@pytest.mark.slow
def test_a_recorded_value_is_in_the_rewards_units_at_every_checkpoint(tmp_path):
    settings = "num_envs=4 net.hidden=[16] algo.lr=0.005 algo.gamma=0.5 steps=10240 eval.every=5120"
    run = train("ppo", task("Wages"), settings, tmp_path / "run")
    returns = [562.5, 525, 450, 300]
    for checkpoint in ("last", "best", 5120):
        path = shoal.record(run.path, tmp_path / f"{checkpoint}.h5", checkpoint=checkpoint, episodes=1)
        np.testing.assert_allclose(xarray.open_dataset(path).value.squeeze(), returns, rtol=0.03)
    line = run.metrics[-1]
    assert line["train/value"] == pytest.approx(np.mean(returns), rel=0.03)
    assert line["train/largest_reward"] == line["train/reward_rate"] == 300


def test_a_stored_runs_value_is_recorded_in_the_rewards_units(tmp_path):
    """The recording beside the run is from a release that wrote values in scaled units."""
    old = STORED.with_suffix(".h5")
    new = xarray.open_dataset(shoal.record(STORED, tmp_path / "a.h5", replay=old))
    deviation = np.sqrt(stored(STORED, "state")["algorithm.return_moments.variance"])
    assert deviation > 2
    np.testing.assert_allclose(new.value, deviation * xarray.open_dataset(old).value, rtol=1e-3, atol=1e-4)


def test_a_stored_critic_gets_the_units_of_the_state_that_holds_it_or_none():
    def state(weight, variance):
        moments = {f"a.return_moments.{part}": variance for part in ("count", "mean", "variance")}
        return {"a.critic.params.head.bias": np.array([weight])} | moments

    policies = {f"{name}.critic.head.bias": np.array([weight]) for weight, name in enumerate(("last", "best", "lost"))}
    units = migrations.critic_units(policies, [state(0, 4.0), state(1, 9.0)], step=64)
    variances = [units[f"{name}.return_moments.variance"] for name in ("last", "best", "lost")]
    np.testing.assert_equal(variances, [4, 9, np.nan])
    assert np.isnan(ops.return_scale(shoal.Moments(np.nan, np.nan, np.nan)))
    assert migrations.critic_units(policies, [], step=0)["last.return_moments.variance"] == 0


def test_the_units_of_values_are_no_part_of_the_hash_that_recordings_hold():
    weights = shoal.load(STORED).params
    networks_alone = {name: part for name, part in weights.items() if name != "return_moments"}
    assert len(networks_alone) < len(weights) and ops.trees.fingerprint(networks_alone) == ops.trees.fingerprint(
        weights
    )


def test_a_stored_copy_of_ppo_is_not_given_settings_that_it_lacks():
    class Copy(shoal.PPO):
        class Settings(shoal.settings.AlgoSettings):
            gae_lambda: float = 0.95
            scale_returns: bool = True

    then = {"algo.gae_lambda": 0.9, "algo.scale_returns": True}
    then |= {
        key: value
        for key, value in migrations.implied_settings(2, {"algorithm": "a.py:Copy"} | then).items()
        if key.startswith("algo.")
    }
    assert then["algo.limit_bootstrap"] is False
    assert requests.request(requests.gather(Copy, "a/b", then, None, True), tune=False).config.algo.gae_lambda == 0.9


def test_r2d2_gives_values_in_the_rewards_units():
    """h(24) = sqrt(25) - 1 + 0.024, and h(-8) = -(sqrt(9) - 1) - 0.008."""
    algorithm = Rig("r2d2", task("Wages"), "algo.duelling=false").algorithm
    action, extras = algorithm.policy.choose({"head": jnp.array([[-2.008, 4.024]])}, np.ones((1, 2), bool), None, None)
    np.testing.assert_allclose(extras["q_values"], [[-8, 24]], rtol=1e-5)
    assert action == 1


def forgetting(rollouts, lengths=4):
    """Whether the scale is forgotten at each of these rollouts, which have 8 steps of 16 environments."""
    recent, moments, found = ops.RecentReturns(*jnp.zeros(5)), ops.empty_moments(jnp.zeros(())), []
    ended, discounted = np.tile((np.arange(1, 9) % lengths == 0)[:, None], 16), np.zeros((16, 1), np.float32)
    for rewards in rollouts:
        after = shoal.TimeStep(None, np.broadcast_to(np.float32(rewards), (8, 16))[..., None], ended, ended & False)
        recent, kept = FORGET(recent, discounted, moments, after, 0.9)
        found.append(bool(kept.count < moments.count))
        _, moments, _ = SCALE(discounted, kept, after, 0.9)
    return np.flatnonzero(found).tolist()


FORGET, SCALE = jax.jit(ops.forget_stale_returns), jax.jit(ops.scale_rewards)


@pytest.mark.parametrize(
    ("rewards", "lengths", "forgotten"),
    [([-900, 1, 1, 1], 4, [1]), ([900, -1, -1], 8, [2]), ([900, 1, 900, 1], 8, []), ([900, 0, 0, 1], 4, [3])],
)
def test_the_scale_is_forgotten_once_32_rewarded_episodes_all_fall_short_of_it(rewards, lengths, forgotten):
    assert forgetting(rewards, lengths) == forgotten


def test_the_quiet_between_rare_jackpots_is_no_reason_to_forget_them():
    """One jackpot in two rollouts makes ten expected in twenty."""
    jackpot = np.pad([[100]], [(0, 7), (0, 15)]) - 0.001
    assert forgetting([-0.001, jackpot, *[-0.001] * 15, jackpot, *[-0.001] * 30]) == []
    assert forgetting([-0.001, jackpot, *[-0.001] * 25]) == [21]


@pytest.mark.slow
def test_a_borrowed_critics_units_are_dropped_if_returns_are_not_scaled():
    algorithm = Rig("ppo", task("Wages"), "algo.scale_returns=false").algorithm
    weights = algorithm.init_weights(jax.random.PRNGKey(0)) | {"return_moments": shoal.Moments(9.0, 5.0, 121.0)}
    assert ops.return_scale(algorithm.init(weights, jax.random.PRNGKey(0)).return_moments) == 1


def test_only_a_timeout_before_the_horizon_is_early_however_rollouts_divide_the_episode():
    """0.9^8 is 0.43, and 0.9^9 is 0.39."""
    first, truncated = np.zeros((2, 4, 3), bool)
    truncated[2], first[0, 2], first[3] = True, True, True
    rollout = shoal.Transition(None, first, {}, None, {}, shoal.TimeStep(None, truncated=truncated))
    elapsed, early = jax.jit(ops.early_timeouts)(np.array([5, 6, 700]), rollout, 0.9)
    assert np.argwhere(early).tolist() == [[2, 0], [2, 2]] and elapsed.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("rewards", "gamma", "final", "limited"),
    [
        ([2, 2], 0.9, [5, 36], [5, 36]),
        ([2, 2], 0.9, [21, 63], [10.5, 31.5]),
        ([0, 2], 0.9, [21, 63], [10.5, 31.5]),
        ([4, 0], 0.9, [21, 63], [10.5, 31.5]),
        ([-2, -2], 0.9, [8, -30], [2, -30]),
        ([2, 2], 1.0, [1e6, -8], [1e6, -2]),
    ],
)
def test_final_values_are_limited_to_what_the_rewards_sum_to(rewards, gamma, final, limited):
    """Two environments, each on its own device, time out at their second step. A rate of 2 allows a mean of 21."""
    reward = np.tile(np.float32(rewards)[:, None, None], (1, 2, 1))
    next_value, cut = np.float32([[999, -999], final])[..., None], np.array([[False] * 2, [True] * 2])
    for limit in (LIMIT_ON_ONE, LIMIT_ON_TWO):
        np.testing.assert_allclose(limit(next_value, reward, cut, gamma)[..., 0], [[999, -999], limited], rtol=1e-5)


BY_ENV = PartitionSpec(None, parallel.AXIS)
LIMIT_ON_ONE = jax.jit(lambda *arguments: ops.limit_bootstrap(*arguments))
LIMIT_ON_TWO = jax.jit(
    jax.shard_map(
        lambda *arguments: ops.limit_bootstrap(*arguments),
        mesh=Mesh(jax.devices("cpu")[:2], (parallel.AXIS,)),
        in_specs=(BY_ENV, BY_ENV, BY_ENV, PartitionSpec()),
        out_specs=BY_ENV,
        check_vma=False,
    )
)


@pytest.mark.parametrize("space", [shoal.Discrete(3), shoal.Box([-3.0, 10.0], [3.0, 11.0])])
def test_ordinary_actions_are_not_paced(space):
    before, after, architecture = {"spread": np.full(2, -4.0)}, {"spread": np.zeros(2)}, networks.Architecture()
    assert networks.WideBounds(space).paced(before, after, separate=False) is after
    assert networks.WideBounds(space).refined(architecture) == architecture


def test_within_wide_bounds_the_deviation_hurries_and_a_precise_agents_other_weights_slow_down():
    wide = networks.WideBounds(shoal.Box([-1, -3 * np.e**2], [1, 3 * np.e**2]))
    before = {"spread": np.log(np.float32([[1, 1], [1, 0.005]])), "kernel": np.zeros((2, 3), np.float32)}
    paced = wide.paced(before, jax.tree.map(lambda leaf: leaf + 0.1, before), separate=True)
    np.testing.assert_allclose(paced["spread"] - before["spread"], [[0.1, 0.7]] * 2, rtol=1e-4)
    np.testing.assert_allclose(paced["kernel"], [[0.1] * 3, [0.01] * 3], rtol=1e-4)
    assert wide.refined(networks.Architecture()).min_log_std == pytest.approx(-7)
