"""Teams that choose in order: MAT, Sable and HASAC."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from support import Rig, assert_close, exhaustive, toy, train

import shoal
from shoal.ops import retention, trees

SMALL = (
    "algo.lr_decay=false net.hidden=[6] algo.heads=2 num_envs=4 algo.rollout_length=14 algo.epochs=1 algo.minibatches=1"
)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("time", "agents"), [(1, 1), (7, 3), (12, 13), (3, 70), (2, 131)])
def test_retention_in_chunks_equals_the_recurrence(time, agents, causal):
    rng = np.random.default_rng(0)
    query, key, value = rng.normal(size=(3, 2, time, agents, 3, 5)).astype("f")
    start, first = rng.normal(size=(2, 3, 5, 5)).astype("f"), rng.random((2, time)) < 0.25
    expected, memory = np.zeros_like(value), start.astype(float)
    for step in range(time):
        memory = np.where(first[:, step, None, None, None], 0, 0.8 * memory)
        for agent in range(agents):
            memory = memory + key[:, step, agent, :, :, None] * value[:, step, agent, :, None, :]
            readers = [agent] if causal else range(agents)
            expected[:, step, readers] = np.einsum("bnhi,bhij->bnhj", query[:, step, readers], memory)
    found = jax.jit(retention.retain, static_argnums=(5, 6))(query, key, value, start, first, 0.8, causal)
    assert_close(found, (expected, memory), 2e-4)


def stirred(weights):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: leaf + 0.3 * rng.normal(size=leaf.shape).astype("f"), weights)


def stir(rig):
    """So that no weight is still zero or one."""
    parts = {name: getattr(rig.learner, name) for name in ("actor", "critic")}
    parts = {name: part._replace(params=stirred(part.params)) for name, part in parts.items()}
    rig.state = rig.state._replace(algorithm=rig.learner._replace(**parts))
    return rig.algorithm.policies(rig.learner)["policy"]


class Plain:
    """The papers' networks for one team, one token at a time, with one block and two heads."""

    def __init__(self, weights, kappa):
        self.weights, self.kappa, self.memory, self.read = jax.device_get(weights), kappa, {}, {}

    def linear(self, params, x):
        return x @ params["kernel"] + params["bias"]

    def norm(self, x, params=None, epsilon=1e-6):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x * params["scale"] + params["bias"] if params else x

    def exchange(self, params, name, asking, offering):
        own, causal = params[name], not name.startswith("encoder")
        query = self.linear(own["query"], asking).reshape(-1, 2, 3)
        key, value = (self.linear(own[part], offering).reshape(-1, 2, 3) for part in ("key", "value"))
        read, self.read[name] = np.zeros_like(query), np.zeros((len(query), 2, len(query)))
        before = (self.kappa or 0) * self.memory.get(name, np.zeros((2, 3, 3)))
        self.memory[name] = before + np.einsum("nhi,nhj->hij", key, value) / 3**0.5
        for agent, head in np.ndindex(len(query), 2):
            seen = agent + 1 if causal else len(query)
            scores = key[:seen, head] @ query[agent, head] / 3**0.5
            scores = scores if self.kappa else np.exp(scores) / np.exp(scores).sum()
            read[agent, head] = scores @ value[:seen, head] + query[agent, head] @ before[head]
            self.read[name][agent, head, :seen] = scores
        if self.kappa:
            gate = self.linear(own["gate"], asking)
            read = gate / (1 + np.exp(-gate)) * self.norm(read, epsilon=1e-5).reshape(gate.shape)
        return self.norm(asking + self.linear(own["output"], read.reshape(asking.shape)), params[f"{name}_norm"])

    def mlp(self, params, x):
        inner = np.maximum(0, self.linear(params["mlp_0_in"], x))
        return self.norm(x + self.linear(params["mlp_0_out"], inner), params["mlp_0_norm"])

    def head(self, params, x):
        inner = self.norm(self.linear(params["hidden_0"], x), params["hidden_0"]["norm"])
        return self.linear(params["head"], np.maximum(0, inner))

    def step(self, observation, action):
        actor = self.weights["actor"]
        encoder, decoder = actor["encoder"], actor["decoder"]
        inputs = np.concatenate([observation["cue"], observation["rest"][0].reshape(3, -1) / 255, np.eye(3)], -1)
        x = self.norm(np.maximum(0, self.linear(actor["embedding"]["hidden_0"], inputs)), encoder["norm"])
        x = self.mlp(encoder, self.exchange(encoder, "encoder_0", x, x))
        y = self.norm(np.maximum(0, self.linear(decoder["action"], np.eye(6)[[0, *action[:-1] + 1]])), decoder["norm"])
        y = self.exchange(decoder, "cross_0", x, self.exchange(decoder, "decoder_0", y, y))
        return self.head(actor["heads"], self.mlp(decoder, y)), self.head(self.weights["critic"], x)[:, 0]


@pytest.mark.numeric
@pytest.mark.parametrize(("name", "kappa"), [("mat", None), ("sable", 0.9)])
def test_acting_values_recorded_weights_and_the_loss_match_a_plain_loop(name, kappa):
    rig = Rig(name, toy("Match"), f"{SMALL} algo.normalise_advantages=false algo.value_clip=null")
    algorithm, weights, state = rig.algorithm, stir(rig), rig.learner
    rollout = jax.device_get(rig.collect()[1])
    _, batch, carries = jax.jit(algorithm._advantages)(state, rollout, rollout.after.reward)
    moved = jax.tree.map(lambda leaf: 1.1 * leaf, weights)
    layers = jax.jit(jax.vmap(jax.vmap(lambda step: algorithm.recorded_layers(weights, step))))(rollout)
    value, advantage, target = (np.reshape(each, (14, 4, 3)) for each in (batch.value, batch.advantage, batch.target))

    losses = []
    for env, time in np.ndindex(4, 14):
        step = trees.take(rollout, (time, env))
        if step.first:
            then, now = Plain(weights, kappa), Plain(moved, kappa)
        (logits, old_value), (new_logits, new_value) = (
            each.step(step.before.observation, step.action) for each in (then, now)
        )
        assert_close((step.extras["logits"], value[time, env]), (logits, old_value), 3e-4)
        for layer, read in then.read.items():
            assert_close(np.asarray(layers[f"{layer}.weights"])[time, env], read, 3e-4)
        old, new = (np.exp(each[:, :4]) / np.exp(each[:, :4]).sum(1, keepdims=True) for each in (logits, new_logits))
        ratio, gain = (new / old)[range(3), step.action], advantage[time, env]
        surrogate = np.minimum(ratio * gain, ratio.clip(0.8, 1.2) * gain)
        bonus = -algorithm.settings.entropy * (new * np.log(new)).sum(1)
        losses.append(-surrogate - bonus + 0.25 * (new_value - target[time, env]) ** 2)
    loss, _ = jax.jit(algorithm._loss)(moved, {}, batch, carries, np.full(batch.value.shape, 1 / 168, "f"))
    assert loss == pytest.approx(np.mean(losses), rel=1e-3)


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mat", "env.actions=multi algo.blocks=2"),
        ("sable", "env.actions=continuous algo.blocks=2 algo.chunk_length=7 algo.normalise_observations=true"),
        ("sable", "env.agents=70"),
    ],
)
def test_one_pass_for_all_agents_repeats_a_pass_for_each(name, settings):
    rig = Rig(name, toy("Match"), f"{SMALL} {settings}")
    weights, rollout = stir(rig), rig.collect()[1]
    _, batch, carries = jax.jit(rig.algorithm._advantages)(rig.learner, rollout, rollout.after.reward)

    @jax.jit
    def repeated(weights):
        distribution, value, _ = rig.algorithm.repeat_steps(weights, batch, carries)
        return distribution.log_prob(batch.sample), value

    assert rollout.first[1:].any() and not rollout.first[7].all()
    assert_close(repeated(weights), (batch.log_prob, batch.value), 2e-4)


@pytest.mark.numeric
def test_sable_does_not_take_a_time_limit_for_a_termination():
    rig = Rig(
        "sable", toy("Constant"), f"{SMALL} algo.gamma=0.9 algo.scale_returns=false algo.value_clip=null algo.lr=0.02"
    )
    rig.iterate(500)
    values = rig.algorithm.value(rig.algorithm.policies(rig.learner)["policy"], rig.collect()[1])
    assert float(values.mean()) == pytest.approx(10, abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "delay", "solved"),
    [
        exhaustive("mat", 0, True),
        exhaustive("ff_mappo", 0, False),
        ("sable", 4, True),
        exhaustive("rec_mappo", 4, False),
    ],
)
def test_one_agent_names_the_cue_that_another_saw(name, delay, solved, tmp_path):
    settings = f"env.delay={delay} net.hidden=[16] algo.lr_decay=false algo.rollout_length=10 num_envs=32"
    settings += " steps=6e4 eval.every=6e4 eval.episodes=256 eval.greedy=true"
    run = train(name, toy("Relay"), settings, tmp_path / "run")
    assert run.summary["final"]["return"] == (1 if solved else pytest.approx(0.25, abs=0.1))
    if solved:
        assert shoal.evaluate(run.path, silence="all", agents=0)["return"] == pytest.approx(0.25, abs=0.1)
        recording = xarray.open_dataset(
            shoal.record(run.path, tmp_path / "a.h5", episodes=3, layers="encoder_0.weights")
        )
        assert recording["layer.encoder_0.weights"].shape[:3] == (3, delay + 1, 2)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("mat", {"net.core": "gru"}, "has no core.*algo.retention"),
        ("mat", {"algo.heads": 5}, "multiple of algo.heads=5"),
        ("mat", {"net.hidden": []}, "tokens' width"),
        ("mat", {"algo.memory_steps": 5}, "algo.retention is off"),
        ("sable", {"algo.share_parameters": False}, "tokens of one network"),
        ("sable", {"critic.hidden": [4]}, "own encoder"),
        ("hasac", {"env.actions": "continuous", "algo.share_parameters": True}, "use masac"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, settings, message):
    with pytest.raises(shoal.UsageError, match=message):
        shoal.make_algorithm(algorithm, toy("Match"), settings)


@pytest.mark.numeric
def test_hasac_improves_each_actor_against_the_fresh_actions_of_those_before_it():
    settings = "net.hidden=[8] num_envs=4 algo.batch_size=8 algo.buffer_size=100 algo.warmup_steps=99 algo.lr=1.0"
    rig = Rig(
        "hasac",
        toy("Match"),
        f"{settings} env.actions=continuous env.state=true net.activation=tanh algo.optimiser=sgd",
    )
    rig.iterate(6)
    learner, agent, batch = rig.algorithm.learner(), rig.learner.agent, rig.learner.replay.take(jnp.arange(24))
    critics = agent.critics._replace(params=stirred(agent.critics.params))  # So that teammates' actions matter.
    agent = agent._replace(critics=critics, actor=agent.actor._replace(params=stirred(agent.actor.params)))
    alive = np.random.default_rng(0).random((24, 3)) < 0.8
    batch = batch._replace(before=batch.before._replace(alive=alive))
    noises = np.random.default_rng(0).normal(size=(60, 24, 3, 2)).astype("f")
    assert len(np.unique(jax.vmap(learner.draws)(noises)[0], axis=0)) == 6
    noise = next(each for each in noises if learner.draws(each)[0].tolist() == [2, 0, 1])
    order, teammates_noise = learner.draws(noise)

    def loss(params, index, joint):
        action, log_prob = learner.sample(params, {}, batch.before, noise)
        q = learner.critic.values(
            {"critics": agent.critics.params}, batch.before, joint.at[:, index].set(action[:, index])
        )
        return ((learner.alpha(agent) * log_prob - q.min(0)) * alive)[:, index].sum() / alive.sum()

    def stepped(in_order):
        params = agent.actor.params
        for index in order.tolist():
            joint, _ = learner.sample(params if in_order else agent.actor.params, {}, batch.before, teammates_noise)
            params = jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, index, joint))
        return params

    updated, _ = jax.jit(learner.update_actor)({}, agent, batch, noise)
    in_order, at_once = (jax.jit(stepped, static_argnums=0)(flag) for flag in (True, False))
    assert_close(updated.actor.params, in_order)
    assert abs(trees.flatten(at_once) - trees.flatten(in_order)).max() > 1e-3
