import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Rig, assert_close, sim, toy, train

from shoal import ops
from shoal.contracts.types import Control
from shoal.ops import double_q, trees

SMALL = (
    "net.hidden=[16] net.core_size=7 net.post=[] num_envs=4 algo.burn_in=3 algo.trace=10 algo.period=5 "
    "algo.batch_size=8 "
    "algo.buffer_size=400 algo.warmup_steps=0 algo.n_step=2"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "value"), [("", 10), (f"algo.transform={toy('negate_rewards')}", -10)], ids=["plain", "transformed"]
)
def test_a_time_limit_is_not_a_termination(settings, value):
    rig = Rig(
        "r2d2",
        toy("Constant"),
        f"{SMALL} algo.gamma=0.9 algo.lr=0.005 algo.target_period=10 algo.updates_per_step=0.375 {settings}",
    )
    metrics = rig.iterate(200).metrics
    assert metrics["q_value"].total / metrics["q_value"].count == pytest.approx(value, abs=0.3)
    assert metrics["updates"].value == 198 * 20 * 0.375


def test_an_illegal_action_cannot_enter_the_target():
    assert double_q(jnp.array([1.0, 1e6, 2.0]), jnp.array([30.0, 1e6, 20.0]), jnp.array([True, False, True])) == 20


def test_replay_reproduces_the_acting_and_the_targets_match_a_plain_loop():
    rig = Rig(
        "r2d2", toy("Match"), f"{SMALL} algo.warmup_steps=400 env.time_limit=4 algo.gamma=0.8 algo.cut_margin=1e-4"
    )
    algorithm, acted = rig.algorithm, []
    for _ in range(4):
        acted.append(rig.collect()[1].extras["q_values"])
        rig.iterate()
    online = algorithm.policies(rig.learner)["policy"]
    target = jax.tree.map(lambda leaf: leaf * 1.5 + 0.1, online)
    batch = algorithm.buffer.take(rig.learner.replay, jnp.arange(4, 8))
    assert batch.after.truncated[3:].any() and batch.after.terminated[3:].any() and batch.carry["cell"].any()
    replayed = ops.signed_parabolic(jax.jit(algorithm.unroll)(online, batch).q)
    np.testing.assert_allclose(replayed, np.concatenate(acted)[5:18], atol=3e-5)

    @jax.jit
    def step(weights, carry, timestep, action):
        carry, _, extras = algorithm.policy.act(weights, carry, timestep, rig.clock.key, Control())
        return algorithm.policy.remember(carry, action), ops.signed_hyperbolic(extras["q_values"])

    errors, batch, agents = (
        jax.jit(algorithm._td_errors)(online, target, batch)[0],
        jax.tree.map(np.asarray, batch),
        np.arange(3),
    )
    for index in range(4):
        carries, taken, next_value, judged = [trees.take(batch.carry, index)] * 2, [], [], []
        for time in range(13):
            first, before, action, after = trees.take(batch[1:], (time, index))
            carries = [algorithm.policy.initial_carry()] * 2 if first else carries
            carries, q = zip(
                *(step(w, c, before, action) for w, c in zip((online, target), carries, strict=True)), strict=True
            )
            next_q = [np.asarray(step(w, c, after, action)[1]) for w, c in zip((online, target), carries, strict=True)]
            judged.append(ops.signed_parabolic(np.asarray(q[1])[agents, action]))
            taken.append(np.asarray(q[0])[agents, action])
            next_value.append(ops.signed_parabolic(next_q[1][agents, next_q[0][:, :4].argmax(1)]) * ~after.terminated)
        reward, done = batch.after.reward[:, index], batch.after.done[:, index]
        for time in range(3, 13):
            later = next_value[time]
            if not (done[time] or time == 12):
                later = np.where(later - judged[time + 1] > 1e-3, later, reward[time + 1] + 0.8 * next_value[time + 1])
            np.testing.assert_allclose(
                errors[time - 3, index], ops.signed_hyperbolic(reward[time] + 0.8 * later) - taken[time], atol=1e-4
            )


def test_each_environment_has_its_own_epsilon():
    rig = Rig("r2d2", toy("Constant"), f"{SMALL} algo.epsilon=0.8 algo.epsilon_min=0.1")
    np.testing.assert_allclose(
        rig.algorithm.ask(rig.learner, rig.clock)[1].control.epsilon, [0.8, 0.4, 0.2, 0.1], rtol=1e-5
    )


@pytest.mark.slow
def test_it_learns_a_dm_env_memory_task_with_nested_observations(tmp_path):
    settings = "net.hidden=[16] net.core_size=16 net.post=[] algo.lr=0.003 steps=25000 eval.every=25000"
    assert train("r2d2", sim("Fish"), settings, tmp_path).summary["final"]["return"] == 1


def test_an_update_weights_its_errors_sets_priorities_and_copies_the_target_when_due():
    settings = "algo.optimiser=sgd algo.lr=0.1 algo.max_grad_norm=null algo.updates_per_step=0.05 algo.target_period=3"
    rig = Rig("r2d2", toy("Match"), f"{SMALL} {settings}")
    rig.iterate(3)
    algorithm, tell = rig.algorithm, jax.jit(rig.algorithm.tell)
    for count in (2, 3):
        (behaviour, steps), old = rig.collect(), rig.learner
        new, _ = tell(old, behaviour, steps, rig.clock)
        replay = algorithm.buffer.add(old.replay, steps)
        key, _ = jax.random.split(jax.random.fold_in(rig.clock.key, 0))
        places, _ = algorithm.buffer.sample(replay.priorities, key, 8, 0.9, 0.6)
        batch, importance = algorithm.buffer.take(replay, places), replay.priorities[places] ** (-0.9 * 0.6)

        def loss(params, batch=batch, importance=importance, target=old.target):
            error, *_ = algorithm._td_errors({"actor": params}, target, batch)
            each = [importance[i] / importance.max() * (error[:, i] ** 2).mean() / 2 for i in range(8)]
            return sum(each) / 8, abs(error)

        gradient, size = jax.jit(jax.grad(loss, has_aux=True))(old.online["actor"].params)
        assert_close(
            new.online["actor"].params, jax.tree.map(lambda p, g: p - 0.1 * g, old.online["actor"].params, gradient)
        )
        assert_close(new.replay.priorities[places], 0.9 * size.max((0, 2)) + 0.1 * size.mean((0, 2)))
        assert new.online["actor"].steps == count
        assert_close(new.target, algorithm.params(new.online) if count == 3 else old.target)
        rig.iterate()
