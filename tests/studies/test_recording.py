import json
import os
import signal
import tracemalloc

import jax
import numpy as np
import pytest
import xarray
from sims import Fish
from support import TESTS, sim, toy, train

import shoal
from shoal.cli import main
from shoal.contracts.spaces import ArraySpec
from shoal.contracts.types import Transition
from shoal.networks import Architecture
from shoal.networks.body import Head
from shoal.networks.network import Network
from shoal.storage import ragged
from shoal.storage.recording import RecordingWriter, Variable
from shoal.training.playing import evaluation

pytestmark = pytest.mark.slow

WATCHED = TESTS / "watched.py"


@pytest.fixture
def team(trained):
    settings = (
        f"net.encoder={toy('Encoder')} net.hidden=[4] net.core=lstm net.core_size=7 num_envs=4 steps=1 eval.episodes=5"
    )
    return trained("rec_ippo", toy("Match"), settings)


@pytest.fixture
def fish(trained):
    settings = "net.hidden=[4] net.core_size=7 num_envs=2 steps=1 eval.episodes=3"
    return trained("r2d2", sim("Fish"), settings)


@pytest.fixture
def eyes(trained):
    settings = f"net.encoder={WATCHED}:Retina net.hidden=[4] net.core_size=3 algo.share_parameters=false num_envs=4"
    settings += " algo.rollout_length=4 steps=1 eval.episodes=2"
    return trained("rec_ippo", f"{WATCHED}:Eyes", settings)


def test_every_call_of_a_layer_is_recorded(eyes, tmp_path):
    layers = "encoder.retina,encoder.light,encoder.total,hidden_0"
    data = xarray.open_dataset(shoal.record(eyes, tmp_path / "a.h5", layers=layers))
    retina, seen = shoal.load(eyes).params["actor"]["encoder"]["retina"], data.observation.values
    for eye in (0, 1):
        expected = np.einsum("etai,aio->etao", seen[..., eye, :], retina["kernel"]) + np.asarray(retina["bias"])
        np.testing.assert_allclose(data[f"layer.encoder.retina.{eye}"], expected, atol=1e-5)
        np.testing.assert_allclose(data[f"layer.encoder.light.{eye}"], seen[..., eye, :].sum(-1), atol=1e-5)
    np.testing.assert_allclose(data["layer.encoder.total"], seen.sum(-2), atol=1e-5)
    assert data["layer.hidden_0"].shape[2:] == (2, 4) and data.attrs["format_version"] == 2


def test_an_encoder_of_several_views_is_captured_for_each():
    net, views = Architecture(encoder=f"{WATCHED}:Retina", hidden=()), np.arange(24.0).reshape(2, 1, 2, 2, 3)
    network = Network(net, [Head("head", 1, 1.0)], ArraySpec((2, 3), "float32"), agents=1, views=2)
    layers = network.apply(network.init(jax.random.PRNGKey(0)), views, capture=True).layers
    np.testing.assert_array_equal(np.stack(layers["encoder.light"], -1), views.sum(-1).reshape(2, 1, 4))


def test_agents_with_their_own_parameters_can_be_silenced_and_compiled(eyes, tmp_path):
    data, policy = xarray.open_dataset(shoal.record(eyes, tmp_path / "a.h5", silence="1")), shoal.load(eyes)
    assert (abs(data.hidden).max(["episode", "time", "agent"]) == 0).values.tolist() == [False, True, False]
    assert shoal.evaluate(eyes, silence="1")["returns"] == data.episode_return.values.tolist()
    step = jax.jit(lambda observation: policy.apply(policy.params, observation, policy.initial_carry()))
    hidden = step(data.observation.values[0, 0])[2]["hidden"]
    np.testing.assert_allclose(hidden[:, ::2], data.hidden[0, 0, :, ::2], atol=1e-5)


def test_long_episodes_that_do_not_fit_together_give_the_same_recording(eyes, tmp_path, monkeypatch):
    options = {"settings": {"env.length": 140}, "episodes": 5}
    together = xarray.open_dataset(shoal.record(eyes, tmp_path / "a.h5", **options))
    monkeypatch.setattr(evaluation, "_MOST_KEPT_BYTES", 50_000, raising=False)
    apart = xarray.open_dataset(shoal.record(eyes, tmp_path / "b.h5", **options))
    xarray.testing.assert_equal(*(data.drop_vars("steps_per_second") for data in (together, apart)))

    # The critic and the replayed policy remember across the pieces in which an episode is read.
    policy, seen = shoal.load(eyes), together.observation.values[0, :140, None]
    episode = Transition(
        shoal.TimeStep(seen, alive=np.ones((140, 1, 2), bool)), np.arange(140)[:, None] == 0, {}, None, {}, None
    )
    values = jax.jit(policy._algorithm.value)(policy.params, episode)
    np.testing.assert_allclose(together.value[0, :140], values[:, 0], atol=1e-5)
    replayed = xarray.open_dataset(shoal.record(eyes, tmp_path / "c.h5", replay=tmp_path / "a.h5"))
    np.testing.assert_allclose(replayed.hidden, together.hidden, atol=1e-5)


def test_recording_an_episode_takes_memory_in_proportion(tmp_path):
    settings = "net.encoder=mlp net.hidden=[4] num_envs=2 algo.rollout_length=4 steps=1 eval.episodes=1"
    run = train("ppo", f"{WATCHED}:Static", settings, tmp_path / "run").path
    peaks = []
    for length in (10, 10, 1000):
        tracemalloc.start()
        shoal.record(run, tmp_path / f"{len(peaks)}.h5", {"env.length": length})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 8 * 1000 * 40 * 40


def test_dimensions_rows_and_pairing(team, tmp_path):
    few = xarray.open_dataset(shoal.record(team, tmp_path / "few.h5", layers="encoder.inner,post_0"))
    assert few.hidden.dims == few.cell.dims == ("episode", "time", "agent", "unit")
    assert few.action.dims == few.reward.dims == few.alive.dims == few.value.dims == ("episode", "time", "agent")
    assert few["layer.encoder.inner"].shape[2:] == (3, 6) and few["final_observation.cue"].shape == (5, 3, 13)
    assert few.attrs["format_version"] == 2 and few.attrs["checkpoint_step"] == 128
    real = (few.time < few.length).T.values
    assert not real.all()
    for name in ("action", "hidden", "alive", "info.cue", "observation.rest.0"):
        assert np.isnan(few[name].values[~real]).all() and not np.isnan(few[name].values[real]).any()
    np.testing.assert_array_equal(few["observation.cue"].values[real].argmax(-1), few["info.cue"].values[real])
    np.testing.assert_array_equal(few.reward.values[real], (few.action.values == few["info.cue"].values)[real])

    many = xarray.open_dataset(shoal.record(team, tmp_path / "many.h5", episodes=40))
    assert len(set(many.episode_seed.values)) == 40
    np.testing.assert_array_equal(many.hidden[:5, : few.sizes["time"]], few.hidden)


def test_silenced_units_are_zero_before_anything_reads_them(team, tmp_path):
    some = xarray.open_dataset(shoal.record(team, tmp_path / "some.h5", silence="0,4-5"))
    for name in ("hidden", "cell"):
        assert (abs(some[name]).max(["episode", "time", "agent"]) == 0).values.tolist() == [1, 0, 0, 0, 1, 1, 0]
    assert some.attrs["silenced"] == "0,4,5"
    assert some.episode_return.values.tolist() == shoal.evaluate(team, silence=[0, 4, 5])["returns"]
    logits = xarray.open_dataset(shoal.record(team, tmp_path / "all.h5", silence="all")).logits.values.reshape(-1, 5)
    assert np.nanstd(logits, 0).max() < 1e-6


def test_unruly_info_and_an_observer_are_recorded_faithfully(fish, tmp_path):
    class Observer:
        def step(self, env):
            return {"clock": env.time}

        def episode(self, env):
            return {"texture": env.texture}

    data = xarray.open_dataset(shoal.record(fish, tmp_path / "a.h5", {"workers": 1}, observer=Observer())).isel(
        episode=2
    )
    nan = np.nan
    np.testing.assert_array_equal(data["info.predator"].squeeze(), [0, 0, 1.5, 1.5, 1.5])
    np.testing.assert_array_equal(
        data["info.prey"].squeeze(), [[nan, nan], [0.5, nan], [0.5, 1.5], [nan, nan], [0.5, nan]]
    )
    np.testing.assert_array_equal(data["info.a%2Fb"], [nan, nan, nan, 3, nan])
    assert data["info.event"].values.tolist() == ["", "", "", "strike <b>", ""]
    assert data["info.clock"].values.tolist() == [0, 1, 2, 3, 4] and data["final_info.clock"] == 5
    np.testing.assert_array_equal(data["episode.texture"], Fish(seed=int(data.episode_seed)).texture)
    assert min(data[name] for name in ("seconds_reset", "seconds_acting", "seconds_stepping", "steps_per_second")) > 0
    assert data.episode_return == shoal.evaluate(fish)["returns"][2]


def test_a_value_may_gain_an_axis_or_become_text_in_a_later_episode(tmp_path):
    writer = RecordingWriter(tmp_path / "a.h5", {})
    for rows in ([{"x": 0}, {"x": None}], [{"x": [1, 2]}, {"x": 3}, {"x": "gone"}], [{"x": "here"}]):
        writer.append({name: Variable(values, ("time",)) for name, values in ragged.stack(rows, "info").items()})
    writer.close()
    data, nan = xarray.open_dataset(tmp_path / "a.h5"), np.nan
    np.testing.assert_array_equal(
        data["info.x"][:2], [[[0, nan], [nan, nan], [nan, nan]], [[1, 2], [3, nan], [nan, nan]]]
    )
    assert data["info.x.text"].values.tolist() == [["", "", ""], ["", "", "gone"], ["here", "", ""]]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, None])
def test_finished_episodes_survive_a_stop(fish, stop, tmp_path):
    class Saboteur:
        episodes = 0

        def episode(self, env):
            self.episodes += 1
            if self.episodes == 3 and stop:
                os.kill(os.getpid(), stop)
            return {"share": 1 / (self.episodes - 3 or bool(stop))}

    with pytest.raises(KeyboardInterrupt if stop else shoal.TrainingError):
        shoal.record(fish, tmp_path / "a.h5", episodes=9, observer=Saboteur())
    assert xarray.open_dataset(tmp_path / "a.h5").length.values.tolist() == [5, 5]


def test_any_stimuli_can_be_replayed(fish, tmp_path):
    rng = np.random.default_rng(0)
    stimuli = {"observation": [rng.random((2, 6, 3, 2, 2)), rng.random((2, 6, 1))], "reward": np.zeros((2, 6))}
    data, policy = xarray.open_dataset(shoal.record(fish, tmp_path / "a.h5", replay=stimuli)), shoal.load(fish)
    carry = policy.initial_carry()
    for time in range(6):
        _, carry, extras = policy.act(
            {"observation": [part[1, time] for part in stimuli["observation"]], "reward": 0}, carry
        )
        np.testing.assert_allclose(data.hidden[1, time], extras["hidden"], atol=1e-5)
    with pytest.raises(shoal.UsageError, match="Stimuli need axes"):
        shoal.record(fish, tmp_path / "b.h5", replay=np.zeros((2, 6, 3)))
    with pytest.raises(shoal.UsageError, match="hold NaN"):
        shoal.record(fish, tmp_path / "b.h5", replay=jax.tree.map(lambda leaf: leaf * np.nan, stimuli))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--silence", "7"], "out of range"),
        (["--silence", "5-2"], "Cannot read the units"),
        (["--layers", "hiden_0"], "Did you mean 'hidden_0'"),
        (["--env", toy("Counter")], "does not fit this policy"),
        (["--checkpoint", "3"], "no checkpoint"),
        (["--episodes", "0"], "eval.episodes"),
        (["--replay", __file__], "Cannot open the recording"),
        (["algo.lr=1"], "cannot change"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(team, arguments, message, tmp_path, capsys):
    assert main(["record", str(team), *arguments, "--out", str(tmp_path / "a.h5")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "a.h5").exists()


@pytest.mark.filterwarnings("ignore:.*has no p-value")
def test_a_recording_its_replay_and_its_page_hold_no_path(copy_of, tmp_path):
    run, edit = copy_of(name="private/mine"), tmp_path / "private/edit.py"
    edit.write_text("def keep(carry, time, info):\n    return carry\n")
    played = shoal.record(run, tmp_path / "a.h5", intervene=f"{edit}:keep")
    replayed = shoal.record(run, tmp_path / "b.h5", replay=played)
    for path in (played, replayed, shoal.inspect(played, tmp_path / "a.html")):
        assert not any(os.fsencode(folder) in path.read_bytes() for folder in (tmp_path, TESTS))
    attributes = xarray.open_dataset(played).attrs
    assert attributes["run"] == "mine" and '"edit.py:keep"' in attributes["intervention"]
    assert json.loads(attributes["settings"])["environment"] == "toys.py:Cue"


def test_a_recording_is_never_overwritten(team, tmp_path):
    (tmp_path / "a.h5").write_text("precious")
    assert main(["record", str(team), "--out", str(tmp_path / "a.h5")]) == 2
    assert (tmp_path / "a.h5").read_text() == "precious"
