from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shoal
from shoal import ops
from shoal.contracts.spaces import ArraySpec
from shoal.ops import returns
from shoal.ops.replay import Replay

SPEC = shoal.EnvSpec(1, shoal.Discrete(2), observation=ArraySpec(()))


def step_showing(numbers):
    """One step of each environment, whose only agent sees that environment's number."""
    observation = np.float32(numbers)[None, :, None]
    yes, no = np.ones(observation.shape, bool), np.zeros(observation.shape[:2], bool)
    seen = shoal.TimeStep(observation, 0 * observation, no, no, yes, np.stack([yes, yes], -1))
    return shoal.Transition(seen, no, {}, np.int32(yes), {}, seen)


@pytest.mark.parametrize("share", [1.0, 0.6])
def test_a_store_holds_and_samples_what_a_plain_list_would(share):
    rng, replay, plain = np.random.default_rng(0), Replay.empty(jnp.int32(0), 10, None), []
    add, sample = jax.jit(Replay.add), jax.jit(lambda replay, key: replay.take(replay.sample(key, (300,))))
    for turn in range(15):
        rows, valid = 3 * turn + np.arange(1, 4), (rng.random(3) < share) | [turn == 0, False, False]
        replay, plain = add(replay, rows, valid), [*plain, *rows[valid]][-10:]
        assert sorted(replay.rows[: replay.size].tolist()) == plain
        assert set(sample(replay, jax.random.PRNGKey(turn)).tolist()) == set(plain)


def test_a_row_has_whatever_its_example_has():
    class Row(NamedTuple):
        goal: jax.Array
        info: dict

    replay = Replay.empty(Row(jnp.zeros(2), {"lives": jnp.uint8(0)}), 4, None)
    row = replay.add(Row(jnp.eye(2), {"lives": jnp.uint8([3, 5])})).take(jnp.int32(1))
    assert row.goal.tolist() == [0, 1] and row.info["lives"] == 5 and row.info["lives"].dtype == np.uint8


def test_every_sequence_with_a_priority_is_whole_and_every_whole_one_has_a_priority():
    buffer = ops.SequenceBuffer(SPEC, {}, capacity=15, num_envs=3, period=1, length=2)
    replay, add = buffer.init(), jax.jit(buffer.add)
    for turn in range(12):
        replay = add(replay, step_showing(100 * np.arange(3) + turn))
        found = buffer.take(replay, np.arange(15)).before.observation[..., 0].T[replay.priorities > 0].tolist()
        assert sorted(found) == [
            [100 * env + t, 100 * env + t + 1] for env in range(3) for t in range(max(0, turn - 4), turn)
        ]
        assert replay.usable == len(found)


def test_sampling_follows_the_priorities_after_many_updates():
    buffer = ops.SequenceBuffer(SPEC, {}, capacity=8, num_envs=2, period=1, length=1)
    rng, step, update = np.random.default_rng(0), step_showing([0, 0]), jax.jit(buffer.with_priorities)
    replay = buffer.add(buffer.add(buffer.init(), step), step)
    for _ in range(500):
        replay = update(replay, np.pad(10 ** rng.uniform(-6, 6, 4), (0, 4)))
    replay = buffer.add(update(replay, np.pad([0.1, 0.2, 0.3, 0.7], (0, 4))), step)
    mass = np.array([0.1, 0.2, 0.3, 0.7, 0.7, 0.7, 0, 0]) ** 0.9
    indices, weights = buffer.sample(replay.priorities, jax.random.PRNGKey(0), 40_000, 0.9, 0.6)
    np.testing.assert_allclose(np.bincount(indices, minlength=8) / 40_000, mass / mass.sum(), atol=0.008)
    np.testing.assert_allclose(weights, (mass[indices] / mass[0]) ** -0.6, rtol=1e-4)


def test_n_step_returns_stop_at_the_ends_of_episodes_and_rows():
    reward, next_value = jnp.arange(1.0, 8).reshape(7, 1, 1), 16 * jnp.arange(1.0, 8).reshape(7, 1, 1)
    terminated, truncated = (jnp.arange(7)[:, None] == at for at in (2, 4))
    expected = [1 + 1 + 8, 2 + 1.5, 3, 4 + 2.5 + 20, 5 + 40, 6 + 3.5 + 28, 7 + 56]
    assert returns.n_step_returns(reward, next_value, terminated, truncated, 0.5, 2).ravel().tolist() == expected


def test_the_rescaling_and_its_inverse():
    x = np.array([-1e4, -3.0, -1e-3, 0, 1e-4, 8.0, 500.0])
    h = np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + 0.001 * x
    np.testing.assert_allclose(returns.signed_hyperbolic(jnp.float32(x)), h, rtol=1e-5)
    np.testing.assert_allclose(returns.signed_parabolic(jnp.float32(h)), x, rtol=1e-5)
