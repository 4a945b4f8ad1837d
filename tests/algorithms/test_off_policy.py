import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from support import Rig, assert_close, lines, toy, train

import shoal
from shoal.algorithms import sac, td3
from shoal.ops import trees

SMALL = "net.hidden=[16] num_envs=4 algo.batch_size=16 algo.buffer_size=500 algo.warmup_steps=8"


@pytest.mark.numeric
@pytest.mark.parametrize(("algorithm", "settings"), [("sac", "algo.tune_alpha=false algo.alpha=0"), ("td3", "")])
def test_a_time_limit_is_not_a_termination(algorithm, settings):
    rig = Rig(
        algorithm,
        toy("Constant"),
        f"{SMALL} env.continuous=true algo.gamma=0.9 algo.tau=0.1 algo.critic_lr=0.01 {settings}",
    )
    metrics = rig.iterate(300).metrics
    assert metrics["critic_1_value"].total / metrics["critic_1_value"].count == pytest.approx(10, abs=0.2)


@pytest.mark.numeric
@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_the_start_of_a_run(algorithm):
    rig = Rig(
        algorithm,
        toy("Counter"),
        f"{SMALL} env.continuous=true algo.rollout_length=100 algo.normalise_observations=true",
    )
    behaviour, steps = rig.collect()
    assert np.histogram(steps.action, 4, (2, 6))[0] == pytest.approx([100] * 4, abs=30), "warm-up spans the bounds"

    agent = rig.learner.agent
    assert (agent.critics.params[0]["head"]["kernel"] != agent.critics.params[1]["head"]["kernel"]).all()
    jax.tree.map(np.testing.assert_array_equal, agent.targets["critics"], agent.critics.params)
    silent = jax.tree.map(jnp.zeros_like, behaviour.weights)
    assert (
        rig.algorithm.policy.act(
            silent, {}, trees.take(steps.before, (0, 0)), rig.clock.key, type(behaviour.control)()
        )[1]
        == 4
    )

    rig.iterate()
    rows = rig.learner.replay.take(jnp.arange(0, 16, 4))
    assert rows.after.observation[:, 0, 0].tolist() == [1, 2, 3, 1], "the final observation is stored, not the reset's"
    np.testing.assert_allclose(rows.action[:, 0, 0], (steps.action[:4, 0, 0, 0] - 4) / 2, atol=1e-6)


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("algorithm", "num_envs", "updates", "actor_steps"), [("sac", 1, 1, 9), ("sac", 5, 4, 39), ("td3", 3, 5, 16)]
)
def test_the_actor_delay_counts_critic_updates_over_the_whole_run(algorithm, num_envs, updates, actor_steps):
    settings = f"env.continuous=true num_envs={num_envs} algo.updates={updates} algo.actor_delay=3 algo.warmup_steps=0"
    rig = Rig(algorithm, toy("Constant"), f"{SMALL} {settings}")
    reports = [rig.iterate().metrics for _ in range(10)]
    assert (rig.learner.agent.critics.steps, rig.learner.agent.actor.steps) == (10 * updates, actor_steps)
    assert sum(report["actor_loss"].count for report in reports) == actor_steps, "skipped updates are not averaged in"


@pytest.mark.numeric
def test_masac_targets_and_losses_match_their_equations():
    rig = Rig("masac", toy("Match"), f"{SMALL} env.actions=continuous env.state=true algo.gamma=0.9 algo.lr=0.01")
    rig.iterate(6)
    algorithm, agent, batch = rig.algorithm.learner(), rig.learner.agent, rig.learner.replay.take(jnp.arange(24))
    batch = batch._replace(after=batch.after._replace(terminated=jnp.arange(24) % 5 == 0))
    noise, alpha = np.random.default_rng(0).normal(size=(24, 3, 2)).astype("f"), np.exp(agent.log_alpha.params)

    def q(critics, timestep, joint):
        inputs = np.concatenate([timestep.global_state, joint.reshape(24, 6)], -1)
        hidden = [np.maximum(0, inputs @ own["hidden_0"]["kernel"] + own["hidden_0"]["bias"]) for own in critics]
        return np.array(
            [x @ own["head"]["kernel"] + own["head"]["bias"] for x, own in zip(hidden, critics, strict=True)]
        )

    @jax.jit
    def ours():
        samples = [
            algorithm.sample(agent.actor.params, {}, timestep, noise) for timestep in (batch.before, batch.after)
        ]
        return (
            samples,
            algorithm.update_critics({}, agent, batch, noise),
            algorithm.actor_loss(agent.actor.params, {}, agent, batch, noise)[0],
        )

    ((fresh, log_prob), (next_action, next_log_prob)), (updated, metrics), actor_loss = jax.tree.map(np.array, ours())
    soft = q(agent.targets["critics"], batch.after, next_action).min(0) - alpha * next_log_prob
    target = batch.after.reward + 0.9 * ~batch.after.terminated[:, None] * soft
    errors = ((q(agent.critics.params, batch.before, batch.action) - target) ** 2).mean((1, 2))
    np.testing.assert_allclose([metrics["critic_1_loss"], metrics["critic_2_loss"]], errors, rtol=1e-4)
    old, new = agent.targets["critics"][0]["head"]["kernel"], updated.critics.params[0]["head"]["kernel"]
    np.testing.assert_allclose(updated.targets["critics"][0]["head"]["kernel"], 0.99 * old + 0.01 * new, atol=1e-6)

    losses = []
    for index in range(3):
        joint = np.array(batch.action)
        joint[:, index] = fresh[:, index]
        losses.append(alpha[index] * log_prob[:, index] - q(agent.critics.params, batch.before, joint).min(0)[:, index])
    assert actor_loss == pytest.approx(np.mean(losses), rel=1e-4)


def mlp(params, x, head="head"):
    x = jnp.maximum(0, x @ params["hidden_0"]["kernel"] + params["hidden_0"]["bias"])
    return x @ params[head]["kernel"] + params[head]["bias"]


def q_value(params, observation, action):
    return mlp(params, jnp.concatenate([observation, action], -1))[..., 0]


def descend(params, loss, rate):
    return jax.tree.map(lambda value, slope: value - rate * slope, params, jax.grad(loss)(params))


def plain_td3_update(number, nets, batch, noise):
    """Algorithm 1 of Fujimoto et al. 2018."""
    seen, following = batch.before.observation, batch.after.observation
    action = jnp.clip(jnp.tanh(mlp(nets["target_actor"], following)) + jnp.clip(0.2 * noise[0], -0.5, 0.5), -1, 1)
    future = jnp.minimum(*(q_value(critic, following, action) for critic in nets["target_critics"]))
    target = batch.after.reward + 0.9 * ~batch.after.terminated[:, None] * future
    nets["critics"] = tuple(
        descend(critic, lambda own: ((q_value(own, seen, batch.action) - target) ** 2).mean(), 0.02)
        for critic in nets["critics"]
    )
    if number % 2 == 0:
        nets["actor"] = descend(
            nets["actor"], lambda own: -q_value(nets["critics"][0], seen, jnp.tanh(mlp(own, seen))).mean(), 0.05
        )
        for name in ("actor", "critics"):
            nets[f"target_{name}"] = jax.tree.map(
                lambda old, new: 0.9 * old + 0.1 * new, nets[f"target_{name}"], nets[name]
            )


def plain_sac_update(number, nets, batch, noise):
    """Algorithm 1 of Haarnoja et al. 2018 with a temperature of 0.3, and two actor steps at every second update."""

    def soft_value(actor, critics, observation, noise):
        mean, std = mlp(actor, observation), jnp.exp(mlp(actor, observation, "spread"))
        action = jnp.tanh(mean + std * noise)
        log_prob = (norm.logpdf(mean + std * noise, mean, std) - jnp.log(1 - action**2)).sum(-1)
        return jnp.minimum(*(q_value(critic, observation, action) for critic in critics)) - 0.3 * log_prob

    seen = batch.before.observation
    future = soft_value(nets["actor"], nets["target_critics"], batch.after.observation, noise[0])
    target = batch.after.reward + 0.9 * ~batch.after.terminated[:, None] * future
    nets["critics"] = tuple(
        descend(critic, lambda own: ((q_value(own, seen, batch.action) - target) ** 2).mean(), 0.02)
        for critic in nets["critics"]
    )
    nets["target_critics"] = jax.tree.map(
        lambda old, new: 0.9 * old + 0.1 * new, nets["target_critics"], nets["critics"]
    )
    for row in noise[1:] if number % 2 == 0 else ():
        nets["actor"] = descend(
            nets["actor"], lambda own, row=row: -soft_value(own, nets["critics"], seen, row).mean(), 0.05
        )


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("name", "own", "update", "actor_steps"),
    [("td3", "", plain_td3_update, 1), ("sac", "algo.tune_alpha=false algo.alpha=0.3", plain_sac_update, 2)],
    ids=["td3", "sac"],
)
def test_an_iterations_updates_equal_a_plain_loop(name, own, update, actor_steps):
    settings = "algo.optimiser=sgd algo.lr=0.05 algo.critic_lr=0.02 algo.gamma=0.9 algo.tau=0.1 algo.updates=3"
    rig = Rig(name, toy("Counter"), f"{SMALL} env.continuous=true {settings} {own}")
    rig.iterate(4)
    agent, replay, key = rig.learner.agent, rig.learner.replay, rig.clock.key
    assert agent.critics.steps == 9 and replay.rows.after.terminated.any()
    ours, _ = jax.jit(rig.algorithm.learner().learn)({}, agent, replay, key, True)

    @jax.jit
    def plain():
        sample_key, noise_key = jax.random.split(key)
        places, noise = (
            replay.sample(sample_key, (3, 16)),
            jax.random.normal(noise_key, (3 + 2 * actor_steps, 16, 1, 1)),
        )
        nets = {"actor": agent.actor.params, "critics": agent.critics.params}
        nets |= {f"target_{name}": params for name, params in agent.targets.items()}
        for index in range(3):
            turn = 3 + index // 2 * actor_steps
            update(10 + index, nets, replay.take(places[index]), [noise[index], *noise[turn : turn + actor_steps]])
        return nets

    nets = plain()
    assert_close((ours.actor.params, ours.critics.params), (nets["actor"], nets["critics"]))
    assert_close(ours.targets, {name: nets[f"target_{name}"] for name in ours.targets})


@pytest.mark.numeric
def test_the_temperature_moves_against_the_gap_to_the_target_entropy():
    rig = Rig("sac", toy("Counter"), f"{SMALL} env.continuous=true algo.warmup_steps=400 algo.initial_alpha=2")
    rig.iterate(4)
    agent, batch, update = (
        rig.learner.agent,
        rig.learner.replay.take(jnp.arange(16)),
        jax.jit(rig.algorithm.learner().update_actor),
    )
    for log_std, direction in ((0.0, -1), (-4.0, 1)):  # The entropy is then above its target of -1, and below.
        params = agent.actor.params | {"spread": {"kernel": jnp.zeros((16, 1)), "bias": jnp.full(1, log_std)}}
        updated, metrics = update(
            {}, agent._replace(actor=agent.actor._replace(params=params)), batch, jnp.zeros((16, 1, 1))
        )
        assert float(metrics["alpha_loss"]) == pytest.approx(2 * (float(metrics["entropy"]) + 1), rel=1e-4)
        assert float(updated.log_alpha.params[0]) == pytest.approx(np.log(2) + direction * 3e-3, rel=1e-4), (
            "Adam's first step"
        )


def test_small_formulas_match_numbers_worked_by_hand():
    np.testing.assert_allclose(
        sac.temperature_loss(jnp.log(jnp.array([2.0, 0.5])), jnp.array([[3.0, 0.0]]), -1.0), [[-4, 0.5]]
    )
    np.testing.assert_allclose(
        td3.smoothed(jnp.array([0.0, 0.0, 0.9]), jnp.array([1.0, -9.0, 1.0]), 0.2, 0.5), [0.2, -0.5, 1]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("masac", "algo.entropy_scale=2"),
        (
            "td3",
            "algo.centralised=true algo.share_parameters=false algo.critics=3 algo.actor_follows=min "
            "algo.max_grad_norm=5",
        ),
    ],
)
def test_a_team_solves_a_game_of_joint_actions(algorithm, settings, tmp_path):
    train(
        algorithm,
        toy("Balance"),
        "net.hidden=[32,32] num_envs=8 algo.batch_size=64 algo.buffer_size=1000 algo.warmup_steps=500 "
        f"steps=6000 {settings}",
        tmp_path,
    )
    policy = shoal.load(tmp_path)
    np.testing.assert_allclose(policy.act(np.ones((2, 1)), {})[0].ravel(), [0.7, 0.3], atol=0.1)
    if algorithm == "masac":
        assert lines(tmp_path)[-1]["train/alpha"] < 0.1


@pytest.mark.slow
def test_only_filled_rows_are_saved_and_a_run_without_them_refills(tmp_path, capsys):
    settings = f"{SMALL} env.continuous=true algo.buffer_size=2e6 algo.warmup_steps=40 steps=80 eval.every=20"
    train("sac", toy("Counter"), settings, tmp_path / "with")
    assert sum(path.stat().st_size for path in (tmp_path / "with/checkpoints/80").rglob("*")) < 300_000
    train("sac", toy("Counter"), f"{settings} checkpoint.replay=false", tmp_path / "without")
    log = shoal.resume(tmp_path / "without", {"steps": 120}).metrics
    assert "refilled" in capsys.readouterr().err
    assert [line["train/critic_updates"] for line in log] == [0, 8, 48, 88, 88, 96]
    assert ["train/actor_loss" in line for line in log] == [False, True, True, True, False, True]


@pytest.mark.numeric
@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_decay_scales_each_networks_step_by_what_is_left_of_the_budget(algorithm):
    plain = "env.continuous=true algo.optimiser=sgd algo.updates=1 algo.actor_delay=1 algo.lr=0.1"
    rig = Rig(algorithm, toy("Constant"), f"{SMALL} {plain} algo.lr_decay=true steps=400")
    rig.iterate(3)
    behaviour, steps = rig.collect()
    tell = jax.jit(lambda step: rig.algorithm.tell(rig.learner, behaviour, steps, rig.clock._replace(step=step))[0])

    def moved(step, name):
        return np.subtract(*(trees.flatten(getattr(each.agent, name).params) for each in (tell(step), rig.learner)))

    assert np.abs(moved(0.0, "critics")).max() > 1e-3 and moved(0.0, "actor").any()
    np.testing.assert_allclose(moved(300.0, "critics"), moved(0.0, "critics") / 4, atol=1e-6)
    assert not moved(500.0, "critics").any() and not moved(500.0, "actor").any()
