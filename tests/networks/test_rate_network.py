import jax
import numpy as np
import pytest
import xarray
from support import Rig, assert_resumes_exactly, exhaustive, toy, train

import shoal
from shoal.contracts.spaces import ArraySpec
from shoal.networks import Architecture, Network

KEY = jax.random.PRNGKey(0)
NOISY = "net.core=rnn net.core_size=6 net.core_noise=0.5 net.hidden=[4] num_envs=4"


@pytest.mark.parametrize(("tau", "shared"), [(1.0, True), (4.0, False), (20.0, True)])
def test_noise_is_each_units_own_and_has_the_variance_of_its_equation(tau, shared):
    net = Architecture(hidden=(), core="rnn", core_size=3, core_tau=tau, core_noise=0.01, share_parameters=shared)
    network, key = Network(net, [], ArraySpec((1,)), agents=2), jax.random.PRNGKey(0)
    unconnected, batch = jax.tree.map(np.zeros_like, network.init(key)), (400, 200)
    carry, first = {"hidden": np.zeros((200, 2, 3), "f")}, np.zeros(batch, bool)
    noise = network.draw_noise(key, batch)
    hidden = network.apply(unconnected, np.zeros((*batch, 2, 1)), None, carry, first, noise=noise).hidden[100:]
    # h' = (1 - a) h + a sqrt(2 / a) s x settles at a variance of 2 s^2 / (2 - a).
    expected = 2 * 0.01**2 / (2 - 1 / tau) * np.eye(6)
    np.testing.assert_allclose(np.cov(hidden.reshape(-1, 6).T), expected, atol=0.07 * expected[0, 0])
    with pytest.raises(shoal.UsageError, match="needs `noise`"):
        network.apply(unconnected, np.zeros((*batch, 2, 1)), None, carry, first)


@pytest.mark.numeric
def test_ppo_learns_from_the_noise_that_the_actor_had():
    """With fresh noise or none, the ratio would differ from 1 before any update."""
    rig = Rig("rec_ippo", toy("Match"), f"{NOISY} algo.epochs=1 algo.minibatches=1 algo.chunk_length=8")
    actor = rig.learner.actor
    loud = actor._replace(params=actor.params | {"head": jax.tree.map(lambda x: 300 * x, actor.params["head"])})
    rig.state = rig.state._replace(algorithm=rig.learner._replace(actor=loud))
    behaviour, steps = rig.collect()
    tell = jax.jit(lambda steps: rig.algorithm.tell(rig.learner, behaviour, steps, rig.clock)[1]["approx_kl"])
    assert tell(steps) < 1e-6
    assert tell(steps._replace(extras=steps.extras | {"core_noise": 0 * steps.extras["core_noise"]})) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("rec_ippo", "critic.core=rnn"), ("r2d2", "algo.warmup_steps=100"), exhaustive("openes", "algo.population=4")],
)
def test_a_noisy_network_resumes_and_repeats_its_episodes(algorithm, settings, tmp_path):
    noisy = NOISY.removesuffix(" num_envs=4") if algorithm == "openes" else NOISY
    settings = f"{noisy} {settings} eval.episodes=3 eval.every=256"
    whole = train(algorithm, toy("Cue"), f"{settings} steps=512", tmp_path / "whole").path
    assert_resumes_exactly(whole, tmp_path / "copy")

    data = xarray.open_dataset(shoal.record(whole, tmp_path / "a.h5", trust=True))
    again = xarray.open_dataset(shoal.record(whole, tmp_path / "b.h5", replay=tmp_path / "a.h5", trust=True))
    np.testing.assert_allclose(again.hidden, data.hidden, atol=1e-5)
    assert "core_noise" not in data

    policy, seen = shoal.load(whole, trust=True), data.observation.values[0, 0].astype("f")
    quiet, *noisy = (policy.act(seen, policy.initial_carry(), key)[2] for key in (None, *jax.random.split(KEY)))
    assert not quiet["core_noise"].any() and (noisy[0]["hidden"] != noisy[1]["hidden"]).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("net.core_tau=3", "net.core is not rnn"),
        ("net.core=rnn net.core_tau=0.5", "core_tau"),
        ("critic.core=rnn critic.core_noise=0.1", "critics have no noise"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(settings, message, tmp_path):
    with pytest.raises(shoal.UsageError, match=message):
        train("rec_ppo", toy("Cue"), settings, tmp_path / "run")
