import itertools
import shutil

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from built import GAINS, SETTINGS
from scipy.optimize import brentq
from studied import BUILT, BYTES, NOISY_R2D2, SEPARATE_LSTMS, STORED_LSTM, TURNS
from support import TESTS

import shoal
from shoal.cli import main

pytestmark = pytest.mark.slow


def bistable_run(trained, seed):
    settings = SETTINGS.replace("core_size=16", "core_size=3").replace("core_tau=1", "core_tau=2 net.core_noise=0.3")
    return trained(f"{BUILT}:Bistable", f"{BUILT}:Recall", f"{settings} seed={seed}")


@pytest.fixture(scope="module")
def bistable(trained, tmp_path_factory):
    run = bistable_run(trained, 0)
    return run, shoal.record(run, tmp_path_factory.mktemp("bistable") / "a.h5")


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
    ("trained_as", "agent"),
    [(SEPARATE_LSTMS, 2), (NOISY_R2D2, 0), (TURNS, 1), (BYTES, 0)],
    ids=["lstms", "r2d2", "turns", "bytes"],
)
def test_the_policy_itself_stands_still_at_each(trained_as, agent, trained, tmp_path):
    run = trained(*trained_as)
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


def test_points_are_neither_sought_nor_drawn_for_another_network_or_an_intervention(bistable, trained, tmp_path):
    (run, recording), other = bistable, bistable_run(trained, 1)
    points = shoal.fixed_points(run, recording, starts=2)
    with pytest.raises(shoal.UsageError, match="of another network"):
        shoal.fixed_points(other, recording)
    with pytest.raises(shoal.UsageError, match="of another network"):
        shoal.inspect(shoal.record(other, tmp_path / "other.h5"), tmp_path / "a.html", fixed_points=points)
    silenced = shoal.record(run, tmp_path / "silenced.h5", silence="0")
    with pytest.raises(shoal.UsageError, match="holds an intervention"):
        shoal.fixed_points(run, silenced)
    with pytest.raises(shoal.UsageError, match="holds an intervention"):
        shoal.inspect(silenced, tmp_path / "a.html", fixed_points=points)
    assert not (tmp_path / "a.html").exists()


def test_another_agents_points_are_not_drawn(trained, tmp_path):
    run = trained(*SEPARATE_LSTMS)
    recording = shoal.record(run, tmp_path / "a.h5")
    points = shoal.fixed_points(run, recording, agent=2, starts=1)
    with pytest.raises(shoal.UsageError, match="than agent 0"):
        shoal.inspect(recording, tmp_path / "a.html", fixed_points=points)


@pytest.mark.filterwarnings("ignore:.*has no p-value")
def test_a_recording_without_a_hash_of_its_weights_is_known_by_its_activity(tmp_path):
    stored = STORED_LSTM.with_suffix(".h5")
    points = shoal.fixed_points(STORED_LSTM, stored, starts=2)
    assert "Fixed points" in shoal.inspect(stored, tmp_path / "a.html", fixed_points=points).read_text()
    with h5py.File(other := shutil.copy(stored, tmp_path), "r+") as file:
        file["hidden"][...] = file["hidden"][...][..., ::-1]
    with pytest.raises(shoal.UsageError, match="of another network"):
        shoal.fixed_points(STORED_LSTM, other)
    with pytest.raises(shoal.UsageError, match="of another network"):
        shoal.inspect(other, tmp_path / "b.html", fixed_points=points)


def test_each_network_draws_its_own_noise_in_a_replay_and_shared_noise_is_refused(bistable, tmp_path):
    def replay(name, source=None, **options):
        source = np.zeros((40, 6, 2)) if source is None else source
        return shoal.record(bistable[0], tmp_path / name, replay=source, **options)

    first = replay("a.h5")  # With no input, its activity is all noise.
    for other in (replay("b.h5", checkpoint=0), replay("c.h5", first, checkpoint=0), replay("d.h5", seed=1)):
        assert shoal.similarity([first, other]).cka[0, 1] < 0.3
    for source in (first, bistable[1]):
        again = replay(f"again-{source.parent.name}.h5", source)
        np.testing.assert_allclose(xarray.open_dataset(again).hidden, xarray.open_dataset(source).hidden, atol=1e-5)
        with pytest.raises(shoal.UsageError, match="the same noise"):
            shoal.similarity([source, again])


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
