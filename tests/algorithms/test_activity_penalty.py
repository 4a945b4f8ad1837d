import jax
import numpy as np
import pytest
from support import Rig, exhaustive, toy


@pytest.mark.numeric
def test_ppo_is_charged_the_mean_square_of_what_the_living_agents_did():
    settings = "num_envs=4 algo.epochs=1 algo.minibatches=1 algo.activity_penalty=0.3"
    rig = Rig("rec_ippo", toy("Sacrifice"), settings)
    behaviour, steps = rig.collect()
    alive = np.asarray(steps.before.alive)
    metrics = jax.jit(rig.algorithm.tell)(rig.learner, behaviour, steps, rig.clock)[1]
    assert not alive.all()
    assert metrics["activity_loss"] == pytest.approx(0.3 * np.square(steps.extras["hidden"])[alive].mean(), rel=1e-4)


@pytest.mark.numeric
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
    ("algorithm", "env", "settings", "steps"),
    [
        exhaustive("rec_ppo", "Cue", "net.core=rnn num_envs=8", 8192),
        exhaustive("r2d2", "Cue", "algo.warmup_steps=400 algo.updates_per_step=0.1", 2048),
        ("pqn", "Cue", "num_envs=8 algo.lr=0.01", 8192),
        ("mat", "Cue", "num_envs=8 algo.lr=0.02 algo.lr_decay=false algo.epochs=4", 8192),
        ("hasac", "Balance", "num_envs=8 algo.updates=8 algo.warmup_steps=64", 512),
        ("sac", "Balance", "algo.warmup_steps=64", 512),
        ("td3", "Balance", "algo.warmup_steps=64", 512),
    ],
)
def test_the_penalty_quietens_the_network(algorithm, env, settings, steps):
    rig = Rig(algorithm, toy(env), f"{settings} steps={steps} net.hidden=[8] algo.activity_penalty=1")
    start = rig.state

    def power(penalty):
        rig.state = start._replace(coefficients=start.coefficients | {"activity_penalty": np.float32(penalty)})
        while rig.clock.step < steps:
            rig.iterate()
        return np.square(rig.collect()[1].extras["hidden"]).mean()

    assert power(10) < 0.5 * power(0)
