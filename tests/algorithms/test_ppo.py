import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from support import Rig, assert_close, toy, train

import shoal
from shoal import ops
from shoal.algorithms import ppo
from shoal.ops import parallel
from shoal.training.cycle import Cycle

SMALL = "net.hidden=[16] num_envs=8 algo.rollout_length=14"


def prepared(rig, rollout=None):
    """A rollout's batch, and the carries from before its sequences."""
    rollout = rollout or rig.collect()[1]
    return jax.jit(rig.algorithm._advantages)(rig.learner, rollout, rollout.after.reward)[1:]


def gradients(algorithm, state, batch, carries):
    return algorithm._gradients(state, batch, carries, ppo.moments_of(batch.advantage, batch.before.alive))


def test_losses_match_numbers_worked_by_hand():
    ratio, advantage = jnp.array([1.5, 1.5, 0.5, 0.5]), jnp.array([2.0, -2.0, 2.0, -2.0])
    np.testing.assert_allclose(ppo.clipped_surrogate(ratio, advantage, 0.2), [-2.4, 3.0, -1.0, 1.6], rtol=1e-6)
    value, old, target = jnp.array([1.0, 1.0]), jnp.zeros(2), jnp.array([2.0, -1.0])
    np.testing.assert_allclose(ppo.clipped_value_loss(value, old, target, 0.2), [0.5 * 1.8**2, 2.0], rtol=1e-6)
    np.testing.assert_allclose(ppo.clipped_value_loss(value, old, target, None), [0.5, 2.0])


@pytest.mark.parametrize("axis", [None, -1])
def test_a_policy_loss_that_averages_over_agents_is_refused(axis):
    class Averaged(shoal.PPO):
        def policy_loss(self, ratio, advantage):
            return -(ratio * advantage).mean(axis, keepdims=axis is not None)

    rig = Rig("ff_ippo", toy("Sacrifice"), SMALL)
    cycle = Cycle(Averaged(rig.algorithm.config, rig.algorithm.spec), rig.collector)
    with pytest.raises(shoal.UsageError, match=r"`policy_loss` must give a number for each step .* Take no mean"):
        jax.eval_shape(cycle, rig.shapes)


def test_chunks_are_consecutive():
    steps = jnp.arange(8)[:, None] + jnp.array([0, 100])
    assert ops.cut_sequences(steps, 4).T.tolist() == [
        [0, 1, 2, 3],
        [100, 101, 102, 103],
        [4, 5, 6, 7],
        [104, 105, 106, 107],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("rec_ippo", "algo.chunk_length=7 algo.normalise_observations=true env.actions=multi"),
        ("rec_mappo", "net.core=lstm algo.share_parameters=false env.actions=continuous"),
    ],
)
def test_the_ratio_is_one_before_the_first_update_across_episode_ends(algorithm, settings):
    rig = Rig(algorithm, toy("Match"), f"{SMALL} net.core_size=19 algo.lr=0.02 {settings}")
    rig.iterate(2)
    _, rollout = rig.collect()
    assert rollout.first[1:].any() and not rollout.first[0].all()
    batch, carries = prepared(rig, rollout)
    heads = rig.algorithm.policy.forward(
        rig.algorithm.policies(rig.learner)["policy"], batch.before, carries["actor"], batch.first
    ).heads
    log_prob = rig.algorithm.policy.distribution(heads, batch.before.action_mask).log_prob(batch.sample)
    np.testing.assert_allclose(log_prob, batch.log_prob, atol=1e-4)
    weights = rig.algorithm.policies(rig.learner)["policy"]
    value, _ = rig.algorithm.critic.values(weights, batch.before, carries["critic"], batch.first)
    np.testing.assert_allclose(value, batch.value, atol=1e-4)


def test_a_truncation_bootstraps_from_the_final_observation_with_its_own_episodes_carry():
    rig = Rig(
        "rec_ippo", toy("Counter"), f"{SMALL} env.length=9 env.time_limit=3 algo.gae_lambda=0 algo.scale_returns=false"
    )
    _, rollout = rig.collect()
    batch, _ = prepared(rig, rollout)
    episode = jnp.concatenate([rollout.before.observation[3:6], rollout.after.observation[5:6]])
    fresh = {"hidden": jnp.zeros((8, 1, 64))}
    value = rig.algorithm.critic.network.apply(rig.learner.critic.params, episode, None, fresh, jnp.zeros((4, 8), bool))
    value = value.heads["head"][..., 0]
    np.testing.assert_allclose(batch.target[5], 1 + 0.99 * value[3], atol=1e-5)


def test_an_iteration_equals_a_plain_loop():
    """Schulman et al. 2017, algorithm 1, with scaled rewards, a clipped value and a clipped gradient."""
    settings = "algo.optimiser=sgd algo.lr=0.5 algo.critic_lr=0.1 algo.epochs=2 algo.minibatches=2 algo.gamma=0.9"
    rig = Rig(
        "ff_ippo", toy("Counter"), f"{SMALL} net.activation=tanh env.length=5 env.other=9 env.time_limit=6 {settings}"
    )
    (behaviour, rollout), state = rig.collect(), rig.learner
    ours, _ = jax.jit(rig.algorithm.tell)(state, behaviour, rollout, rig.clock)
    before, _, _, action, extras, after = jax.tree.map(np.asarray, rollout)
    assert after.terminated.any() and after.truncated.any()

    def mlp(params, x):
        x = jnp.tanh(x @ params["hidden_0"]["kernel"] + params["hidden_0"]["bias"])
        return x @ params["head"]["kernel"] + params["head"]["bias"]

    value, next_value = (np.asarray(mlp(state.critic.params, step.observation))[..., 0, 0] for step in (before, after))
    discounted, advantage = np.zeros((14, 8)), np.zeros((15, 8))
    for t in range(14):
        discounted[t] = after.reward[t, :, 0] + 0.9 * discounted[t - 1] * ~after.done[t - 1] * (t > 0)
    for t in reversed(range(14)):
        delta = after.reward[t, :, 0] / discounted.std() + 0.9 * next_value[t] * ~after.terminated[t] - value[t]
        advantage[t] = delta + 0.9 * 0.95 * ~after.done[t] * advantage[t + 1]
    rows = (before.observation.reshape(112, -1), action, extras["log_prob"], value, advantage[:14])
    rows = (rows[0], *(column.ravel() for column in rows[1:]))

    def loss(params, seen, action, old_log_prob, old_value, advantage):
        log_probs, value = jax.nn.log_softmax(mlp(params["actor"], seen)), mlp(params["critic"], seen)[:, 0]
        ratio, target = jnp.exp(log_probs[jnp.arange(56), action] - old_log_prob), old_value + advantage
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        surrogate = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
        errors = jnp.maximum((value - target) ** 2, (value.clip(old_value - 0.2, old_value + 0.2) - target) ** 2)
        return -surrogate + 0.01 * (jnp.exp(log_probs) * log_probs).sum(-1).mean() + 0.5 * errors.mean() / 2

    params, differentiate = {"actor": state.actor.params, "critic": state.critic.params}, jax.jit(jax.grad(loss))
    for chosen in np.asarray(ops.shuffled_minibatches(rig.clock.key, 112, 2, 2)):
        gradient = jax.tree.map(np.asarray, differentiate(params, *(column[chosen] for column in rows)))
        for name, rate in (("actor", 0.5), ("critic", 0.1)):
            norm = np.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(gradient[name])))
            step = rate * min(1, 0.5 / norm)
            params[name] = jax.tree.map(lambda p, g, step=step: np.asarray(p) - step * g, params[name], gradient[name])
    assert_close({"actor": ours.actor.params, "critic": ours.critic.params}, params)


def test_a_time_limit_is_not_a_termination():
    rig = Rig("ff_ippo", toy("Constant"), f"{SMALL} algo.gamma=0.9 algo.lr=0.01 algo.scale_returns=false")
    rig.iterate(150)
    value = rig.algorithm.value(rig.algorithm.policies(rig.learner)["policy"], rig.collect()[1])
    np.testing.assert_allclose(value, 10, atol=0.1)


def test_one_and_four_devices_give_the_same_gradient():
    rig = Rig("rec_mappo", toy("Sacrifice"), SMALL)
    batch, carries = prepared(rig)
    whole, split = PartitionSpec(), PartitionSpec(parallel.AXIS)

    def on_one(state, batch, carries):
        return gradients(rig.algorithm, state, batch, carries)

    on_four = jax.shard_map(
        on_one,
        mesh=Mesh(jax.devices("cpu")[:4], (parallel.AXIS,)),
        in_specs=(whole, PartitionSpec(None, parallel.AXIS), split),
        out_specs=whole,
        check_vma=False,
    )
    results = [jax.jit(gradient)(rig.learner, batch, carries) for gradient in (on_one, on_four)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *results)


def test_a_dead_agents_actions_do_not_move_the_actor():
    rig = Rig("ff_ippo", toy("Sacrifice"), SMALL)
    batch, carries = prepared(rig)
    dead = ~batch.before.alive
    assert dead.any()
    other = batch._replace(sample=batch.sample ^ dead, advantage=batch.advantage + 50 * dead)
    gradient = jax.jit(lambda batch: gradients(rig.algorithm, rig.learner, batch, carries)[0]["actor"])
    jax.tree.map(np.testing.assert_array_equal, gradient(batch), gradient(other))


@pytest.mark.slow
def test_a_dead_agent_is_credited_with_the_teams_later_reward(tmp_path):
    result = train("ff_mappo", toy("Sacrifice"), f"{SMALL} steps=6000 eval.every=6000", tmp_path)
    assert result.summary["final"]["return"] > 0.9


def test_the_rate_decays_to_nothing():
    rig = Rig("ff_ippo", toy("Sacrifice"), f"{SMALL} algo.lr_decay=true steps=224")
    kernels = []
    for _ in range(3):
        rig.iterate()
        kernels.append(rig.learner.actor.params["head"]["kernel"])
    assert (kernels[0] != kernels[1]).any() and (kernels[1] == kernels[2]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        f"net.encoder={toy('Encoder')}",
        "env.actions=multi env.state=true algo.normalise_observations=true algo.scale_returns=true",
        "env.actions=continuous algo.share_parameters=false net.encoder=cnn net.channels=[2] algo.entropy=0",
    ],
    ids=["encoder", "multi", "continuous"],
)
def test_a_team_learns_each_kind_of_action(settings, tmp_path):
    common = "net.hidden=[32] num_envs=16 algo.gamma=0 algo.lr=0.01 steps=30000 eval.every=30000 eval.greedy=true"
    train("ff_mappo", toy("Match"), f"{common} {settings}", tmp_path)
    scores = shoal.evaluate(tmp_path)
    assert scores["return"] / scores["length"] > 0.8


@pytest.mark.parametrize(("deviation", "share"), [(0.01, 0.1), (0.5, 1)])
def test_advantages_are_standardised_only_down_to_the_floor(deviation, share):
    rig = Rig("ff_ippo", toy("Sacrifice"), f"{SMALL} algo.entropy=0 algo.advantage_floor=0.1")
    batch, carries = prepared(rig)
    moments = ppo.moments_of(batch.advantage, batch.before.alive)

    @jax.jit
    def gradient(deviation):
        scaled = batch._replace(advantage=deviation * batch.advantage / moments.variance**0.5)
        return ops.trees.flatten(gradients(rig.algorithm, rig.learner, scaled, carries)[0]["actor"])

    assert np.abs(gradient(1.0)).max() > 1e-3
    np.testing.assert_allclose(gradient(deviation), share * gradient(1.0), atol=1e-5)


def test_without_any_reward_the_policy_keeps_exploring():
    def entropy(settings):
        rig = Rig("ff_ippo", toy("Counter"), f"{SMALL} env.reward=0 {settings}")
        return rig.iterate(60).metrics["entropy"].total

    assert entropy("") > 0.99 * np.log(3)
    assert entropy("algo.advantage_floor=0") < entropy("")


def test_ppo_learns_from_the_transformed_minibatches():
    rig = Rig("ppo", toy("Cue"), f"{SMALL} algo.gamma=0 algo.lr=0.01 algo.transform={toy('next_choice')}")
    rig.iterate(8)
    rollout = rig.collect()[1]
    cue = rollout.before.observation.argmax(-1)
    assert (rollout.action == (cue + 1) % 3).mean() > 0.5


def test_each_device_gives_a_transform_its_own_key():
    def draw(batch):
        return ops.augmented(batch, lambda batch, key: jax.random.uniform(key, batch.shape), jax.random.PRNGKey(0))

    split = PartitionSpec(parallel.AXIS)
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), (parallel.AXIS,))
    first, second = jax.shard_map(draw, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)(jnp.zeros(2))
    assert first != second
