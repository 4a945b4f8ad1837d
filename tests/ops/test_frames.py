"""Images are stored once, and come back as the steps that were played."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Rig, assert_resumes_exactly, in_ci, stored, toy, train

from shoal.ops import trees

pytestmark = pytest.mark.slow

NET = "net.hidden=[4] eval.episodes=2 algo.batch_size=4"
OFF_POLICY = f"{NET} env.continuous=true algo.updates=2"
FAMILIES = {
    "masac": f"{OFF_POLICY} num_envs=3 algo.rollout_length=2 algo.warmup_steps=6",
    "erl_es": f"{OFF_POLICY} algo.population=2 algo.elites=2 algo.warmup_generations=0",
    "r2d2": f"{NET} net.core_size=3 num_envs=3 algo.burn_in=1 algo.trace=3 algo.period=2 algo.warmup_steps=0 "
    "algo.updates_per_step=0.2",
    "qmix": f"{NET} net.core=none num_envs=3 algo.trace=2 algo.period=2 algo.n_step=2 algo.warmup_steps=0",
}


def assert_consecutive(before, after):
    """A `Film` shows its episode's number and the time."""
    (episode, time), (same, later) = (np.asarray(step.observation[..., 0, 0, :2]).T for step in (before, after))
    assert episode.all() and (episode == same).all() and (time + 1 == later).all()
    if after.global_state is not None:
        assert (later == after.global_state[..., 0, 1].T).all()


@pytest.mark.parametrize(
    ("name", "longest"),
    in_ci([("masac", 1), ("masac", 20), ("erl_es", 3), ("r2d2", 1), ("qmix", 3)], product(FAMILIES, [1, 3, 20])),
)
def test_whatever_can_be_sampled_is_a_real_step_however_short_the_episodes(name, longest):
    rig = Rig(name, toy("Film"), f"{FAMILIES[name]} algo.buffer_size=60 env.longest={longest}")
    frames = rig.learner.replay.frames
    frames = frames._replace(written=jnp.uint32(2**32 - 50))  # The numbers wrap on the way.
    rig.state = rig.state._replace(algorithm=rig.learner._replace(replay=rig.learner.replay._replace(frames=frames)))
    rig.iterate(2)
    take = jax.jit(lambda replay, key: replay.take(replay.sample(key, (500,))))
    if name == "r2d2":
        take = jax.jit(lambda replay, key: rig.algorithm.buffer.take(replay, jnp.arange(30)))
    if name == "qmix":
        buffer = rig.algorithm.buffer
        take = jax.jit(lambda replay, key: buffer.take(replay, buffer.sample_uniformly(replay, key, 500)))
    for _ in range(40):
        rig.iterate()
        batch = take(rig.learner.replay, rig.clock.key)
        if name == "r2d2":
            usable = np.asarray(rig.learner.replay.priorities) > 0
            batch = trees.take(batch._replace(carry={}), (slice(None), usable))
            assert usable.sum() >= 3
        assert_consecutive(batch.before, batch.after)
    assert name in ("r2d2", "qmix") or rig.learner.replay.usable >= {1: 30, 3: 40, 20: 55}[longest]


@pytest.mark.parametrize("name", in_ci(["masac", "r2d2"], ["masac", "erl_es", "r2d2"]))
def test_storing_images_once_halves_replay_and_changes_no_number(name, tmp_path):
    settings = f"{FAMILIES[name]} algo.buffer_size=600 eval.every=200"
    twice = train(name, toy("Film"), f"{settings} steps=400 conventions=1", tmp_path / "twice").path
    once = train(name, toy("Film"), f"{settings} steps=400", tmp_path / "once").path
    for key, weights in stored(twice, "policies").items():
        np.testing.assert_allclose(stored(once, "policies")[key], weights, atol=1e-5)
    sizes = [sum(a.size for a in stored(run, "state").values() if a.dtype == np.uint8) for run in (once, twice)]
    assert 0.5 < sizes[0] / sizes[1] < 0.58
    assert_resumes_exactly(once, tmp_path / "copy")
