import jax
import numpy as np
import pytest
import xarray
from support import Rig, toy, train

import shoal


def test_ppo_is_charged_the_mean_square_of_what_the_living_agents_did():
    settings = "num_envs=4 algo.epochs=1 algo.minibatches=1 algo.activity_penalty=0.3"
    rig = Rig("rec_ippo", toy("Sacrifice"), settings)
    behaviour, steps = rig.collect()
    alive = np.asarray(steps.before.alive)
    metrics = jax.jit(rig.algorithm.tell)(rig.learner, behaviour, steps, rig.clock)[1]
    assert not alive.all()
    assert metrics["activity_loss"] == pytest.approx(0.3 * np.square(steps.extras["hidden"])[alive].mean(), rel=1e-4)


@pytest.mark.slow
def test_r2d2_is_not_charged_for_dead_agents():
    settings = "num_envs=4 algo.burn_in=1 algo.trace=4 algo.period=4 algo.n_step=1 algo.warmup_steps=400"
    rig = Rig("r2d2", toy("Sacrifice"), f"{settings} net.hidden=[8] net.core_size=4 algo.activity_penalty=0.3")
    rig.iterate(4)
    algorithm, batch = rig.algorithm, rig.algorithm.buffer.take(rig.learner.replay, np.arange(8))
    weights = algorithm.policies(rig.learner)["policy"]
    error, _, hidden = jax.jit(algorithm._td_errors)(weights, weights, batch)
    loss = jax.jit(algorithm._loss)(weights, weights, rig.learner.statistics, batch, np.ones(8))[0]
    alive = np.asarray(batch.before.alive[1:])
    assert not alive.all()
    assert loss - 0.5 * np.square(error).mean() == pytest.approx(0.3 * np.square(hidden)[alive].mean(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("rec_ppo", "Cue", "net.core=rnn num_envs=8 steps=8192"),
        ("r2d2", "Cue", "algo.warmup_steps=400 algo.updates_per_step=0.1 steps=2048"),
        ("pqn", "Cue", "num_envs=8 algo.lr=0.01 steps=8192"),
        ("mat", "Cue", "num_envs=8 algo.lr=0.02 algo.lr_decay=false algo.epochs=4 steps=8192"),
        ("hasac", "Balance", "num_envs=8 algo.updates=8 algo.warmup_steps=64 steps=512"),
        ("sac", "Balance", "algo.warmup_steps=64 steps=512"),
        ("td3", "Balance", "algo.warmup_steps=64 steps=512"),
    ],
)
def test_the_penalty_quietens_the_network(algorithm, env, settings, tmp_path):
    def power(penalty):
        every = f"{settings} net.hidden=[8] eval.episodes=4 algo.activity_penalty={penalty}"
        run = train(algorithm, toy(env), every, tmp_path / str(penalty)).path
        return float(
            (xarray.open_dataset(shoal.record(run, tmp_path / f"{penalty}.h5", trust=True)).hidden ** 2).mean()
        )

    assert power(10) < 0.5 * power(0)
