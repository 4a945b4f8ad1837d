"""DQN with its mixers, and PQN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from support import Rig, assert_close, assert_close_weights, toy, train

import shoal
from shoal import networks, ops
from shoal.contracts.spaces import ArraySpec
from shoal.ops import trees

SMALL = "net.hidden=[8] num_envs=4"
REPLAY = f"{SMALL} algo.batch_size=8 algo.buffer_size=400"
CORE = "net.core=gru net.core_size=7"


def dense(params, inputs):
    """A hypernetwork."""
    if "hidden_0" in params:
        inputs = jnp.maximum(0, inputs @ params["hidden_0"]["kernel"] + params["hidden_0"]["bias"])
    return inputs @ params["head"]["kernel"] + params["head"]["bias"]


def mix(mixer, weights, values, state):
    if mixer != "qmix":
        return values.sum(keepdims=True) if mixer == "sum" else values
    w1, b1, w2, b2 = (dense(weights["mixer"][name], state) for name in ("w1", "b1", "w2", "b2"))
    return jax.nn.elu(values @ abs(w1).reshape(3, -1) + b1) @ abs(w2) + b2


def q_along(algorithm, weights, carry, steps):
    """By acting, one step at a time: Q before each step of one sequence, and after it."""
    policy, key = algorithm.policy, jax.random.PRNGKey(0)

    def one(carry, step):
        first, before, action, after = step
        carry = trees.select(first, policy.initial_carry(), carry)
        carry, _, extras = policy.act(weights, carry, before, key, shoal.Control())
        carry = policy.remember(carry, action)
        return carry, (extras["q_values"], policy.act(weights, carry, after, key, shoal.Control())[2]["q_values"])

    return jax.lax.scan(one, carry, steps)[1]


@pytest.mark.parametrize(
    ("mixer", "settings"),
    [
        ("none", "algo.n_step=1"),
        ("none", "algo.n_step=3 algo.cut_margin=0.1"),
        ("sum", "algo.n_step=3 algo.double_q=false algo.cut_margin=null"),
        (
            "qmix",
            f"algo.n_step=2 algo.trace=4 algo.period=2 algo.burn_in=1 {CORE} algo.previous_action_reward=true "
            "algo.cut_margin=0.1",
        ),
    ],
)
def test_dqns_errors_match_a_plain_loop(mixer, settings):
    task = "env.state=true env.time_limit=3 algo.gamma=0.8 algo.warmup_steps=400"
    rig = Rig("dqn", toy("Match"), f"{REPLAY} {task} algo.mixer={mixer} {settings}")
    rig.iterate(12)
    algorithm, own = rig.algorithm, rig.algorithm.settings
    online = algorithm.policies(rig.learner)["policy"]
    target = jax.tree.map(lambda leaf: np.roll(leaf, 1) + 0.1, online)
    batch = jax.tree.map(np.asarray, algorithm.buffer.take(rig.learner.replay, jnp.arange(32)))
    assert batch.after.truncated.any() and batch.after.terminated.any()
    errors, along = jax.jit(algorithm._td_errors)(online, target, batch)[0], jax.jit(q_along, static_argnums=0)
    assert errors.shape == (own.trace, 32, 3 if mixer == "none" else 1)

    def values(index):
        """Of one sequence's steps: the reward, Q and Q' of the action taken, and Q' of the best one after it."""
        steps = _, before, action, after = trees.take(batch[1:], (slice(None), index))
        (q, next_q), (q_target, next_target) = (
            jax.device_get(along(algorithm, each, trees.take(batch.carry, index), steps)) for each in (online, target)
        )
        states = [each.global_state if mixer == "qmix" else [None] * len(q) for each in (before, after)]
        for time in range(len(q)):
            best = (next_q if own.double_q else next_target)[time, :, :4].argmax(1)  # The fifth is illegal.
            yield (
                after.reward[time] if mixer == "none" else after.reward[time].mean(keepdims=True),
                mix(mixer, online, q[time, range(3), action[time]], states[0][time]),
                mix(mixer, target, q_target[time, range(3), action[time]], states[0][time]),
                mix(mixer, target, next_target[time, range(3), best], states[1][time]) * ~after.terminated[time],
            )

    reward, taken, judged, guess = np.moveaxis(np.array([list(values(index)) for index in range(32)]), 2, 0)
    noise = np.sqrt(np.mean((reward + 0.8 * guess - judged)[:, own.burn_in :] ** 2))
    cut = guess[:, :-1] - judged[:, 1:] > (np.inf if own.cut_margin is None else own.cut_margin * noise)
    assert own.cut_margin != 0.1 or 0.05 < cut.mean() < 0.95
    for index, time in np.ndindex(32, own.trace):
        first = own.burn_in + time
        last = next((t for t in range(first, first + own.n_step) if batch.after.done[t, index]), first + own.n_step - 1)
        value = reward[index, last] + 0.8 * guess[index, last]
        for now in range(last - 1, first - 1, -1):
            value = reward[index, now] + 0.8 * np.where(cut[index, now], guess[index, now], value)
        np.testing.assert_allclose(errors[time, index], value - taken[index, first], atol=1e-4)


def test_qmix_trains_its_mixer_and_copies_it_with_the_target():
    settings = "algo.warmup_steps=0 algo.updates_per_step=0.25 algo.target_period=2 algo.share_parameters=false"
    rig = Rig("dqn", toy("Match"), f"{REPLAY} algo.mixer=qmix algo.n_step=1 {settings}")
    start = jax.device_get(rig.learner.target)
    rig.iterate()
    assert_close(rig.learner.target, start, 0)
    rig.iterate()
    assert_close(rig.learner.target, rig.algorithm.params(rig.learner.online), 0)
    for name in ("w1", "b1", "w2", "b2"):
        assert (rig.learner.target["mixer"][name]["head"]["bias"] != start["mixer"][name]["head"]["bias"]).any()


def test_a_users_mixer_knows_who_is_alive_after_a_step_too():
    rig = Rig("vdn", toy("Sacrifice"), f"{REPLAY} net.core=none algo.n_step=1 algo.warmup_steps=300")
    rig.iterate()
    batch = rig.algorithm.buffer.take(rig.learner.replay, jnp.arange(4))
    assert (batch.after.alive[0] == batch.before.alive[1]).all() and not batch.after.alive[0].all()


@pytest.mark.parametrize("state", [None, ArraySpec((7,))])
def test_the_mixer_never_falls_as_an_agents_value_rises(state):
    spec = shoal.EnvSpec(3, shoal.Discrete(2), observation=ArraySpec((5,)), global_state=state)
    mixer, rng = networks.QMixer(networks.Architecture(hidden=(11,)), spec, 13), np.random.default_rng(0)
    timestep = shoal.TimeStep(rng.normal(size=(200, 3, 5)), global_state=rng.normal(size=(200, 7)))
    weights = mixer.init(jax.random.PRNGKey(0))
    slopes = jax.grad(lambda values: mixer.mix(weights, values, timestep).sum())(rng.normal(size=(200, 3)))
    assert (slopes > 0).all() and slopes.std(0).min() > 0.01


@pytest.mark.parametrize(("period", "length"), [(1, 1), (1, 3), (2, 5)])
def test_uniform_replay_draws_every_whole_sequence_and_no_other(period, length):
    rig = Rig("dqn", toy("Counter"), f"{SMALL} env.length=150 algo.trace={period} algo.period={period}")
    buffer = ops.SequenceBuffer(rig.algorithm.spec, {}, 7 * 4 * period + 3, 4, period, length)
    replay, span = buffer.init(), -(-length // period)
    draw = jax.jit(lambda replay: buffer.take(replay, buffer.sample_uniformly(replay, rig.clock.key, 4000)))
    for additions in range(1, 12):
        replay = jax.jit(buffer.add)(replay, rig.collect()[1])
        rig.iterate()
        if additions >= span:
            seen = np.asarray(draw(replay).before.observation[:, :, 0])
            assert (np.diff(seen[..., 0], axis=0) == 1).all() and (seen[..., 1] == seen[0, :, 1]).all()
            starts, counts = np.unique(seen[0], axis=0, return_counts=True)
            whole = [period * block for block in range(max(0, additions - 7), additions - span + 1)]
            assert starts[:, 0].tolist() == np.repeat(whole, 4).tolist()
            assert counts == pytest.approx(np.full(len(counts), counts.mean()), rel=0.35)


def test_epsilon_falls_linearly_over_a_fifth_of_the_budget():
    dqn = shoal.make_algorithm("dqn", toy("Cue"), {"steps": 1000, "algo.epsilon": 0.9, "algo.epsilon_min": 0.1})
    assert [dqn.epsilon(shoal.Clock(None, 0, step)) for step in (0, 50, 200, 900)] == pytest.approx(
        [0.9, 0.7, 0.1, 0.1]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mixer", "settings"),
    [("none", "algo.previous_action_reward=true"), ("qmix", ""), ("sum", f"{CORE} algo.chunk_length=3")],
)
def test_a_pqn_update_matches_a_plain_loop(mixer, settings):
    steps = "algo.rollout_length=6 algo.epochs=2 algo.minibatches=1 algo.gamma=0.8 algo.q_lambda=0.6"
    steps += " algo.epsilon=0.3 algo.epsilon_min=0.3 algo.cut_margin=1e-6"  # Every action that is not greedy cuts.
    sgd = "algo.optimiser=sgd algo.lr=0.3 algo.lr_decay=false algo.max_grad_norm=null"
    plain = "critic.layer_norm=false" * (mixer == "qmix")
    rig = Rig(
        "pqn",
        toy("Match"),
        f"{SMALL} env.state=true env.time_limit=4 algo.mixer={mixer} {steps} {sgd} {plain} {settings}",
    )
    rig.iterate()
    algorithm, (behaviour, rollout) = rig.algorithm, rig.collect()
    start, length = algorithm.params(rig.learner.online), 3 if mixer == "sum" else 6
    assert rollout.after.truncated.any() and rollout.after.terminated.any()

    def sequence_loss(weights, carry, steps):
        _, before, action, after = steps
        judge = jax.lax.stop_gradient(weights) if mixer == "sum" else start  # Only with a core do the returns move.
        q, (judged, next_q) = q_along(algorithm, weights, carry, steps)[0], q_along(algorithm, judge, carry, steps)
        greedy = judged[..., :4].argmax(-1) == action
        decay = 0.6 * (greedy if mixer == "none" else greedy.all(-1, keepdims=True))
        reward, total, later = after.reward if mixer == "none" else after.reward.mean(-1, keepdims=True), 0, None
        for time in reversed(range(length)):
            value = mix(mixer, judge, next_q[time, :, :4].max(1), after.global_state[time])
            ahead = value if later is None else value + ~after.truncated[time] * decay[time + 1] * (later - value)
            later = reward[time] + 0.8 * jnp.where(after.terminated[time], 0, ahead)
            taken = mix(mixer, weights, q[time, jnp.arange(3), action[time]], before.global_state[time])
            total += jnp.mean((later - taken) ** 2) / 2
        return total

    def loss(weights):
        pieces = [trees.take(rollout, slice(time, time + length)) for time in range(0, 6, length)]
        each = jax.vmap(sequence_loss, (None, 0, 1))
        return (
            sum(each(weights, trees.take(p.carry, 0), (p.first, p.before, p.action, p.after)).sum() for p in pieces)
            / 24
        )

    expected, gradient = start, jax.jit(jax.grad(loss))
    for _ in range(2):
        expected = jax.tree.map(lambda weight, slope: weight - 0.3 * slope, expected, gradient(expected))
    told, _ = jax.jit(algorithm.tell)(rig.learner, behaviour, rollout, rig.clock)
    assert_close(algorithm.params(told.online), expected)


@pytest.mark.slow
def test_pqn_learns_the_same_on_two_devices(tmp_path):
    settings = (
        f"{SMALL} algo.rollout_length=8 algo.minibatches=1 algo.optimiser=sgd algo.lr=0.1 steps=96 eval.episodes=2"
    )
    settings += " algo.activity_penalty=0.5 algo.normalise_observations=true algo.mixer=qmix"
    one, two = (train("pqn", toy("Sacrifice"), f"{settings} devices={n}", tmp_path / str(n)).path for n in (1, 2))
    assert_close_weights(one, two)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dqn", f"{REPLAY} algo.warmup_steps=0 algo.target_period=10 algo.updates_per_step=2 algo.n_step=2"),
        ("pqn", f"{SMALL} algo.lr_decay=false algo.rollout_length=8"),
        ("pqn_vdn", f"{SMALL} algo.lr_decay=false algo.rollout_length=8 algo.minibatches=2 algo.epochs=4"),
    ],
)
def test_a_time_limit_is_not_a_termination(algorithm, settings):
    metrics = Rig(algorithm, toy("Constant"), f"{settings} algo.gamma=0.9 algo.lr=0.005").iterate(400).metrics
    assert metrics["q_value"].total / metrics["q_value"].count == pytest.approx(10, abs=0.3)


def test_a_core_gets_a_trace_and_exploration_never_rises_unasked():
    def settings(**given):
        return shoal.make_algorithm("dqn", toy("Cue"), {key.replace("__", "."): given[key] for key in given}).settings

    assert (settings().trace, settings(net__core="gru").trace, settings(algo__period=4).trace) == (1, 8, 4)
    assert (settings(algo__epsilon=0.01).epsilon_min, settings(algo__epsilon=0.5).epsilon_min) == (0.01, 0.05)
    assert settings(algo__epsilon=0.01, algo__epsilon_min=0.2).epsilon_min == 0.2


class Tightrope:
    """Rest for 0.5, or take four steps for 1. On the rope, two actions of three fall, and cost 30."""

    spec = shoal.EnvSpec(1, shoal.Discrete(3))

    def reset(self, key):
        return 0, shoal.TimeStep(jax.nn.one_hot(0, 6)[None])

    def step(self, place, action, key):
        walks, arrives = action[0] == 2, place == 3
        reward = jnp.where(walks, arrives, jnp.where(place == 0, 0.5, -30.0))
        return place + 1, shoal.TimeStep(jax.nn.one_hot(place + 1, 6)[None], reward, arrives | ~walks)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(("algorithm", "steps"), [("dqn", 3e4), ("pqn", 2e5)])
def test_exploring_does_not_hide_the_best_path(algorithm, steps, tmp_path):
    assert train(algorithm, Tightrope, f"steps={steps}", tmp_path).summary["final"]["return"] == 1


@pytest.mark.slow
@pytest.mark.optimised
def test_in_the_two_step_game_qmix_earns_8_where_vdn_earns_7(tmp_path):
    settings = "net.core=none algo.epsilon_min=1 algo.trace=1 algo.period=1 algo.updates_per_step=0.25"
    settings += " algo.lr=0.002 steps=2e4 eval.every=2e4 eval.episodes=2"
    vdn, qmix = (train(name, toy("TwoStep"), settings, tmp_path / name) for name in ("vdn", "qmix"))
    assert (vdn.summary["final"]["return"], qmix.summary["final"]["return"]) == (7, 8)

    layers = ["mixer.value", "mixer.slope", "mixer.w1"]
    recording = xarray.open_dataset(shoal.record(qmix.path, tmp_path / "a.h5", layers=layers))
    np.testing.assert_allclose(recording["layer.mixer.value"][0, :, 0], [0.99 * 8, 8], atol=0.3)
    assert recording["layer.mixer.w1"].shape == (2, 2, 2, 32) and (recording["layer.mixer.slope"] > 0).all()
    with pytest.raises(shoal.UsageError, match=r"'mixer.value' needs the global state"):
        shoal.record(qmix.path, tmp_path / "b.h5", layers="mixer.value", replay=np.zeros((1, 2, 2, 3), "f"))


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("qmix", {"env.actions": "continuous"}, "cannot learn the continuous .* can: .*masac.*hasac"),
        ("pqn", {"env.actions": "multi"}, "cannot learn the multi-discrete .* can: .*ppo.*mat"),
        ("vdn", {"algo.mixer_size": 8}, "algo.mixer is not qmix"),
        ("qmix", {"critic.core": "gru"}, "a mixer has no memory"),
        ("r2d2", {"algo.epsilon_steps": 9}, "keeps its own epsilon"),
        ("pqn", {"algo.minibatches": 7}, "do not divide"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, settings, message):
    with pytest.raises(shoal.UsageError, match=message):
        shoal.make_algorithm(algorithm, toy("Match"), settings)


class Misnamed(networks.Mixer):
    def init(self, key):
        return {"w": jnp.ones(3)}


class Misshapen(networks.Mixer):
    def mix(self, weights, values, timestep):
        return values.sum(-1, keepdims=True)


@pytest.mark.parametrize(("mixer", "message"), [(Misnamed, "`init` must give"), (Misshapen, "`mix` must give")])
def test_a_users_mixer_is_held_to_its_contract(mixer, message):
    class Mine(shoal.algorithms.DQN):
        def make_mixer(self):
            return mixer()

    learner = shoal.make_algorithm(Mine, toy("Match"))
    with pytest.raises(shoal.UsageError, match=message):
        jax.eval_shape(lambda key: learner.mixed(learner.init_weights(key), jnp.ones(3), None), jax.random.PRNGKey(0))
