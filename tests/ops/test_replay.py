import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.ops import priorities, returns
from shoal.ops.priorities import SequenceReplay
from shoal.ops.replay import Ring


@pytest.mark.parametrize("share", [1.0, 0.6])
def test_a_ring_holds_and_samples_what_a_plain_list_would(share):
    rng, ring, plain = np.random.default_rng(0), Ring.empty(jnp.int32(0), 10), []
    add, sample = jax.jit(Ring.add), jax.jit(lambda ring, key: ring.take(ring.sample(key, (300,))))
    for turn in range(15):
        rows, real = 3 * turn + np.arange(1, 4), (rng.random(3) < share) | [turn == 0, False, False]
        ring, plain = add(ring, rows, real), [*plain, *rows[real]][-10:]
        assert sorted(ring.rows[: ring.size].tolist()) == plain
        assert set(sample(ring, jax.random.PRNGKey(turn)).tolist()) == set(plain)


def test_every_sequence_with_a_priority_is_whole_and_every_whole_one_has_a_priority():
    replay, add = (
        SequenceReplay.empty(jnp.int32(0), additions=5, envs=3),
        jax.jit(lambda replay, blocks: replay.add(blocks, 2)),
    )
    for turn in range(12):
        replay = add(replay, 100 * np.arange(3) + turn)
        found = replay.take(np.flatnonzero(replay.priorities), 2, 3).tolist()
        assert sorted(found) == [
            [100 * env + t, 100 * env + t + 1] for env in range(3) for t in range(max(0, turn - 4), turn)
        ]


def test_sampling_follows_the_priorities_after_many_updates():
    rng, replay = np.random.default_rng(0), SequenceReplay.empty(jnp.int32(0), additions=4, envs=2)
    for _ in range(2):
        replay = replay.add(np.zeros(2, np.int32), 1)
    update = jax.jit(SequenceReplay.reprioritised)
    for _ in range(500):
        replay = update(replay, np.arange(4), 10 ** rng.uniform(-6, 6, 4))
    replay = update(replay, np.arange(4), np.array([0.1, 0.2, 0.3, 0.7])).add(np.zeros(2, np.int32), 1)
    mass = np.array([0.1, 0.2, 0.3, 0.7, 0.7, 0.7, 0, 0]) ** 0.9
    places, weights = priorities.sample(replay.priorities, jax.random.PRNGKey(0), 40_000, 0.9, 0.6)
    np.testing.assert_allclose(np.bincount(places, minlength=8) / 40_000, mass / mass.sum(), atol=0.008)
    np.testing.assert_allclose(weights, (mass[places] / mass[0]) ** -0.6, rtol=1e-4)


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
