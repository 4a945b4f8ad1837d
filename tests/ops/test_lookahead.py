"""n-step replay, against the same sums written as loops."""

from itertools import product

import jax
import numpy as np
import pytest
from support import Rig, assert_resumes_exactly, in_ci, toy, train

import shoal
from shoal import ops
from shoal.contracts.spaces import ArraySpec
from shoal.ops import trees

ENVS, AGENTS, STEPS, GAMMA = 3, 2, 20, 0.9


def stream(rng, shape):
    """Each observation holds its own number. Episodes terminate, time out, and restart unannounced."""
    numbers = np.arange(STEPS * ENVS, dtype=np.float32).reshape(STEPS, ENVS)
    ending = rng.choice(4, (STEPS, ENVS), p=[0.7, 0.1, 0.1, 0.1])
    first = np.concatenate([np.ones((1, ENVS), bool), ending[:-1] > 0])
    reward, yes = rng.normal(size=(STEPS, ENVS, AGENTS)).astype(np.float32), np.ones((STEPS, ENVS, AGENTS), bool)

    def seen(numbers):
        observation = np.multiply.outer(numbers, np.ones((AGENTS, *shape), np.float32))
        return shoal.TimeStep(observation, reward, ending == 1, ending == 2, yes, yes[..., None])

    before = np.where(first, -1 - numbers, numbers - ENVS)
    return shoal.Transition(seen(before), first, {}, yes[..., None] * np.float32(0), {}, seen(numbers)), ending


@pytest.mark.parametrize(("n", "length", "shape"), [(1, 2, (1,)), (3, 1, (1,)), (2, 5, (1,)), (4, 2, (8, 8))])
def test_a_target_sums_n_rewards_or_as_many_as_the_episode_has_left(n, length, shape):
    steps, ending = stream(np.random.default_rng(n), shape)
    spec = shoal.EnvSpec(AGENTS, shoal.Box([-1.0], [1.0]), observation=ArraySpec(shape))
    buffer = ops.ReplayBuffer(spec, 200, ENVS, length, n_step=n)
    replay, add = buffer.init(), jax.jit(buffer.add)
    for start in range(0, STEPS, length):
        replay = add(replay, trees.take(steps, slice(start, start + length)))
    assert replay.size == replay.usable == (STEPS - n + 1) * ENVS
    batch = replay.take(np.arange(replay.size))
    found = batch.target(batch.after.observation.reshape(replay.size, AGENTS, -1)[..., 0], GAMMA)
    for row, (time, env) in enumerate(np.ndindex(STEPS - n + 1, ENVS)):
        last = next((later for later in range(time, time + n) if ending[later, env]), time + n - 1)
        total = 0 if ending[last, env] == 1 else last * ENVS + env
        for later in range(last, time - 1, -1):
            total = steps.after.reward[later, env] + GAMMA * total
        np.testing.assert_allclose(found[row], total, rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(batch.before.observation[row], steps.before.observation[time, env])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "longest"), in_ci([("masac", 1), ("masac", 20), ("erl_es", 3)], product(["masac", "erl_es"], [1, 3, 20]))
)
def test_images_are_those_of_the_right_steps_as_the_buffer_wraps(name, longest):
    settings = {
        "masac": "num_envs=3 algo.rollout_length=2 algo.warmup_steps=6",
        "erl_es": "algo.population=2 algo.elites=2",
    }[name]
    settings += (
        f" net.hidden=[4] env.continuous=true algo.updates=1 algo.n_step=3 algo.buffer_size=60 env.longest={longest}"
    )
    rig, take = Rig(name, toy("Film"), settings), jax.jit(lambda replay, key: replay.take(replay.sample(key, (500,))))
    rig.iterate(3)
    for _ in range(40):
        rig.iterate()
        batch = take(rig.learner.replay, rig.clock.key)
        (episode, time), (same, later) = (
            np.asarray(step.observation[:, 0, 0, :2]).T for step in (batch.before, batch.after)
        )
        assert episode.all() and (episode == same).all() and (time + batch.following.span == later).all()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["td3", "sac algo.tune_alpha=false algo.alpha=0"])
def test_a_time_limit_is_no_ending_and_a_resume_is_exact(algorithm, tmp_path):
    name, *own = algorithm.split()
    settings = f"{' '.join(own)} env.continuous=true net.hidden=[8] algo.n_step=3 algo.gamma=0.9"
    settings += " algo.tau=0.1 algo.critic_lr=0.01"
    settings += " algo.batch_size=16 algo.warmup_steps=50 algo.buffer_size=500 eval.episodes=1 eval.every=400"
    whole = train(name, toy("Constant"), f"{settings} steps=2000", tmp_path / "whole")
    assert whole.metrics[-1]["train/critic_1_value"] == pytest.approx(10, abs=0.3)
    assert_resumes_exactly(whole.path, tmp_path / "copy")
