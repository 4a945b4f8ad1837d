import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from built import GAINS, SETTINGS
from scipy.optimize import brentq
from support import TESTS, toy, train

import shoal
from shoal.cli import main

pytestmark = pytest.mark.slow

BUILT = TESTS / "built.py"


@pytest.fixture(scope="module")
def bistable(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("bistable"), SETTINGS.replace("core_size=16", "core_size=3")
    settings = settings.replace("core_tau=1", "core_tau=2 net.core_noise=0.3")
    run = train(f"{BUILT}:Bistable", f"{BUILT}:Recall", settings, folder / "run").path
    return run, shoal.record(run, folder / "a.h5", trust=True)


def roots(gain, drive=0.0):
    def excess(h):
        return np.tanh(gain * h + drive) - h

    grid = np.linspace(-1.001, 1, 500)
    return [brentq(excess, a, b) for a, b in itertools.pairwise(grid) if excess(a) * excess(b) < 0]


def test_all_known_points_are_found_with_their_eigenvalues(bistable):
    points = shoal.fixed_points(*bistable, [0, 0], trust=True)
    known = np.array(list(itertools.product(*map(roots, GAINS))))
    assert len(known) == len(points.hidden) == 9 and points.fixed.all() and points.stable.sum() == 4
    for point in known:
        (found,) = np.flatnonzero(np.abs(points.hidden - point).max(1) < 1e-4)
        eigenvalues = 0.5 + 0.5 * GAINS * (1 - point**2)
        np.testing.assert_allclose(points.eigenvalues[found], np.sort(eigenvalues)[::-1], atol=1e-4)
        assert points.stable[found] == (np.abs(point[:2]) > 0.1).all()


def test_just_past_a_bifurcation_a_slow_point_is_left(bistable):
    """The first unit loses two of its points at a drive of 0.533. Its speed is then least where the slope is 1."""
    drive, ghost = 0.55, (-np.arccosh(2**0.5) - 0.55) / 2
    points = shoal.fixed_points(*bistable, [drive, 0], trust=True)
    assert points.fixed.tolist() == points.stable.tolist() == [True, False]
    np.testing.assert_allclose(points.hidden[0], [roots(gain, drive)[0] for gain in GAINS], atol=1e-4)
    assert points.hidden[1, 0] == pytest.approx(ghost, abs=0.01)
    assert points.speed[1] == pytest.approx((np.tanh(2 * ghost + drive) - ghost) / 2, rel=0.01)


def test_the_page_draws_them(bistable, tmp_path):
    run, recording = map(str, bistable)
    assert not main(["inspect", recording, "--fixed-points", run, "--trust", "--out", str(tmp_path / "a.html")])
    assert "9 fixed and 0 slow" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "agent"),
    [
        ("rec_ippo", toy("Match"), "net.core=lstm algo.share_parameters=false num_envs=4", 2),
        ("r2d2", "gymnasium/CartPole-v1", "num_envs=2", 0),
        ("rec_ppo", "pgx/tic_tac_toe", "num_envs=16", 1),
        ("rec_ppo", f"{BUILT}:RecallInBytes", "num_envs=4", 0),
    ],
)
def test_the_policy_itself_stands_still_at_each(algorithm, env, settings, agent, tmp_path):
    run = train(
        algorithm, env, f"{settings} net.hidden=[4] net.core_size=5 steps=1 eval.episodes=4", tmp_path / "run"
    ).path
    recording = shoal.record(run, tmp_path / "a.h5", checkpoint=0, trust=True)
    data, policy = xarray.open_dataset(recording), shoal.load(run, 0, trust=True)
    seen = shoal.ops.trees.zeros(policy.spec.observation)
    seen = jax.tree.map(lambda leaf: leaf + 200 if leaf.dtype == jnp.uint8 else leaf, seen)
    points = shoal.fixed_points(run, recording, seen, agent=agent, starts=8, trust=True)
    assert points.fixed[0] and set(points.carry) == {"hidden", "cell"} & set(data)
    carry = policy.initial_carry()
    for own in carry.values() if policy.spec.teams else [carry]:
        own |= {
            name: jnp.broadcast_to(state[0], own[name].shape) for name, state in points.carry.items() if name in own
        }
    extras = policy.apply(policy.params, shoal.ops.trees.repeat(seen, policy.spec.num_agents), carry, acting=True)[2]
    np.testing.assert_allclose(extras["hidden"][agent], points.hidden[0], atol=1e-5)


def test_a_recording_of_another_network_or_of_an_intervention_is_not_passed_over(tmp_path):
    settings = "net.core_size=3 num_envs=4 steps=1 eval.episodes=4"
    one, other = (train("rec_ppo", "gymnax/CartPole-v1", f"{settings} seed={at}", tmp_path / at).path for at in "01")
    recording = shoal.record(one, tmp_path / "a.h5", silence="0")
    with pytest.raises(shoal.UsageError, match="of another network"):
        shoal.fixed_points(other, recording)
    with pytest.warns(UserWarning, match="the intact network's"):
        shoal.fixed_points(one, recording, starts=2)


def test_shared_noise_is_pointed_out_and_a_seed_draws_other_noise(bistable, tmp_path):
    def replay(name, **options):
        return shoal.record(bistable[0], tmp_path / name, replay=np.zeros((40, 6, 2)), trust=True, **options)

    first = replay("a.h5")
    with pytest.warns(UserWarning, match="the same noise"):
        assert shoal.similarity([first, replay("b.h5", checkpoint=0)]).cka[0, 1] > 0.99
    assert shoal.similarity([first, replay("c.h5", checkpoint=0, seed=1)]).cka[0, 1] < 0.3


def test_what_has_no_answer_is_refused(bistable, tmp_path):
    with pytest.raises(shoal.UsageError, match=r"observation of shape \[2\]"):
        shoal.fixed_points(*bistable, [0, 0, 0], trust=True)
    with pytest.raises(shoal.UsageError, match="Step 9 is out of range"):
        shoal.fixed_points(*bistable, during=(2, 9), trust=True)
    run = TESTS / "fixtures/v1/sac"
    with pytest.raises(shoal.UsageError, match="no recurrent core"):
        shoal.fixed_points(run, shoal.record(run, tmp_path / "a.h5", episodes=1))
    with pytest.raises(shoal.UsageError, match="does not keep"):
        shoal.fixed_points(run, bistable[1])
