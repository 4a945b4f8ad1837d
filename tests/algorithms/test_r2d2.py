import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Rig, sim, toy, train

from shoal.algorithms.r2d2 import double_q
from shoal.contracts.types import Control
from shoal.ops import returns, trees

SMALL = (
    "net.hidden=[16] net.core_size=7 net.post=[] num_envs=4 algo.burn_in=3 algo.trace=10 algo.period=5 "
    "algo.batch_size=8 "
    "algo.buffer_size=400 algo.warmup_steps=0 algo.n_step=2"
)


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
    rig = Rig("r2d2", toy("Match"), f"{SMALL} algo.warmup_steps=400 env.time_limit=4 algo.gamma=0.8")
    algorithm, acted = rig.algorithm, []
    for _ in range(4):
        acted.append(rig.collect()[1].extras["q_values"])
        rig.iterate()
    online = algorithm.policies(rig.learner)["policy"]
    target = jax.tree.map(lambda leaf: leaf * 1.5 + 0.1, online)
    batch = algorithm.sequences(rig.learner.replay, jnp.arange(4, 8), rig.clock.key)
    assert batch.after.truncated[3:].any() and batch.after.terminated[3:].any() and batch.carry["cell"].any()
    np.testing.assert_allclose(jax.jit(algorithm.unroll)(online, batch)[0], np.concatenate(acted)[8:18], atol=1e-5)

    @jax.jit
    def step(weights, carry, timestep, action):
        carry, _, extras = algorithm.policy.act(weights, carry, timestep, rig.clock.key, Control())
        return algorithm.policy.remember(carry, action), extras["q_values"]

    errors, batch, agents = (
        jax.jit(algorithm.errors)(online, target, batch)[0],
        jax.tree.map(np.asarray, batch),
        np.arange(3),
    )
    for index in range(4):
        carries, taken, next_value = [trees.take(batch.carry, index)] * 2, [], []
        for time in range(13):
            first, before, action, after = trees.take(batch[1:], (time, index))
            carries = [algorithm.policy.initial_carry()] * 2 if first else carries
            carries, q = zip(
                *(step(w, c, before, action) for w, c in zip((online, target), carries, strict=True)), strict=True
            )
            next_q = [np.asarray(step(w, c, after, action)[1]) for w, c in zip((online, target), carries, strict=True)]
            taken.append(np.asarray(q[0])[agents, action])
            next_value.append(returns.expand(next_q[1][agents, next_q[0][:, :4].argmax(1)]) * ~after.terminated)
        reward, done = batch.after.reward[:, index], batch.after.done[:, index]
        for time in range(3, 13):
            later = next_value[time] if done[time] or time == 12 else reward[time + 1] + 0.8 * next_value[time + 1]
            np.testing.assert_allclose(
                errors[time - 3, index], returns.compress(reward[time] + 0.8 * later) - taken[time], atol=1e-4
            )


def test_each_environment_has_its_own_epsilon():
    rig = Rig("r2d2", toy("Constant"), f"{SMALL} algo.epsilon=0.8 algo.epsilon_min=0.1")
    np.testing.assert_allclose(
        rig.algorithm.ask(rig.learner, rig.clock)[1].control.epsilon, [0.8, 0.4, 0.2, 0.1], rtol=1e-5
    )


def test_it_learns_a_dm_env_memory_task_with_nested_observations(tmp_path):
    settings = "net.hidden=[16] net.core_size=16 net.post=[] algo.lr=0.003 steps=25000 eval.every=25000"
    assert train("r2d2", sim("Fish"), settings, tmp_path).summary["final"]["return"] == 1
