import json

import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from built import CUE_STEP, HOLDERS, UNITS, flip
from studied import BUILT, NOISY_R2D2, SEPARATE_LSTMS, STORED_LSTM, TURNS, wired
from support import PLUMBING, TESTS, cli, exhaustive, game, train

import shoal
from shoal.cli import main

pytestmark = pytest.mark.slow

ALONG = np.isin(np.arange(UNITS), HOLDERS) * 5.0


@pytest.fixture(params=["Recall", "PythonRecall"])
def run(request, trained):
    return trained(*wired(request.param))


@pytest.fixture
def team(trained):
    return trained(*wired("Recall", "env.agents=3"))


def score(run, **options):
    return shoal.evaluate(run, trust=True, **options)["return"]


def recorded(run, folder, **options):
    path = folder / f"{len(list(folder.glob('*.h5')))}.h5"
    return xarray.open_dataset(shoal.record(run, path, trust=True, **{"episodes": 6} | options))


def test_silencing_the_holders_does_no_harm_before_the_cue_and_gives_chance_after_it(run):
    assert score(run) == score(run, silence=HOLDERS, during=(0, CUE_STEP - 1)) == 1
    after = shoal.evaluate(run, silence=HOLDERS, during=CUE_STEP + 1, trust=True)
    assert abs(after["return"]) < 0.35 and set(after["returns"]) == {-1, 1}
    assert score(run, silence=shoal.Direction(ALONG), during="4-") == after["return"]


@pytest.mark.parametrize("run", ["Recall", exhaustive("PythonRecall")], indirect=True)
def test_a_lesion_tells_the_holders_from_other_units(run, capsys):
    assert main(["lesion", str(run), "--units", "3,8,13", "--controls", "39", "--json", "--trust"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["intact"] == 1 and abs(found["lesioned"]) < 0.35 and found["p_value"] == 1 / 40
    assert found["controls"] == [1] * 39 and {len(units) for units in found["control_units"]} == {3}
    assert len(set(map(tuple, found["control_units"]))) > 30
    # The differences are 0 or -2, so their mean has a standard error of nearly 1 / sqrt(64).
    # Each end also allows for one more episode, which differs by 2 in its direction.
    mean = found["lesioned"] - 1
    ends = [(64 * mean + 2 * side) / 65 + side * 2 / 8 for side in (-1, 1)]
    np.testing.assert_allclose(found["interval"], ends, atol=0.03)
    assert shoal.lesion(run, "0-2", controls=20, episodes=8, trust=True)["p_value"] == 1
    assert shoal.lesion(run, HOLDERS, controls=20, episodes=8, during="0-1", trust=True)["lesioned"] == 1


def test_a_lesion_draws_its_controls_from_the_chosen_teams_own_units(tmp_path):
    settings = "net.hidden=[8] teams.lone.net.hidden=[3] num_envs=4 steps=1 eval.episodes=4"
    run = train("ppo", game("Duel"), settings, tmp_path).path
    found = shoal.lesion(run, "0", agents=[1], controls=20, trust=True)
    assert set(np.concatenate(found["control_units"])) == {0, 1, 2}
    for units, agents, message in (("0", None, "have 3 and 8 units"), ("5", [1], "0-2"), ("0-2", [1], "no control")):
        with pytest.raises(shoal.UsageError, match=message):
            shoal.lesion(run, units, agents=agents, trust=True)


def test_each_edit_gives_the_activity_of_a_plain_loop(team, tmp_path):
    np.save(tmp_path / "along.npy", ALONG)
    options = {"clamp": {"0-1": 0.25, tmp_path / "along.npy": -0.5}, "stimulate": {(1, 2): 0.5}, "silence": "5"}
    data = recorded(team, tmp_path, **options, during="3-4", agents=[0, 2])
    core, unit = shoal.load(team, trust=True).params["actor"]["core"], ALONG / np.linalg.norm(ALONG)
    hidden = np.zeros((6, 3, UNITS))
    for time in range(7):
        hidden = np.tanh(
            data.observation.values[:, time] @ core["input_kernel"][:2] + hidden @ core["recurrent_kernel"]
        )
        for agent in (0, 2) if time in (3, 4) else ():
            own = hidden[:, agent]
            own[:, 1:3] += 0.5
            own[:, :2] = 0.25
            own += np.outer(-0.5 - own @ unit, unit)
            own[:, 5] = 0
        np.testing.assert_allclose(data.hidden[:, time], hidden, atol=1e-5)
        np.testing.assert_allclose(
            data.logits.diff("logits_dim_0")[:, time, :, 0], 2 * hidden[..., HOLDERS].sum(-1), atol=2e-3
        )
    done = json.loads(data.attrs["intervention"])
    assert [each["kind"] for each in done] == ["stimulate", "clamp", "clamp", "silence"]
    assert done[1] == {"kind": "clamp", "units": [0, 1], "level": 0.25, "agents": [0, 2], "during": [3, 4]}
    replayed = recorded(team, tmp_path, replay=tmp_path / "0.h5", **options, during="3-4", agents=[0, 2])
    np.testing.assert_allclose(replayed.hidden, data.hidden, atol=1e-6)


def test_a_function_sees_the_time_and_the_info_of_its_row(run, tmp_path):
    def tell(carry, time, info):
        told = jnp.array([time, info["time"], jnp.nan_to_num(info["cue"]).sum()])
        return {"hidden": carry["hidden"].at[:, :3].set(told)}

    python = "Python" in (run / "config.yaml").read_text()
    played = recorded(run, tmp_path, intervene=tell, settings={"workers": 2} if python else {})
    for data in (played, recorded(run, tmp_path, intervene=tell, replay=tmp_path / "0.h5")):
        np.testing.assert_array_equal(data.hidden[:, :, 0, 0], np.tile(np.arange(7), (6, 1)))
        np.testing.assert_array_equal(data.hidden[:, :, 0, 1], data["info.time"])
        np.testing.assert_array_equal(data.hidden[:, :, 0, 2], data["info.cue"].fillna(0).squeeze())
    flipped = shoal.evaluate(run, {"eval.info": ["time"]}, intervene=lambda c, _, i: flip(c, i["time"], i), trust=True)
    assert (flipped["return"], flipped["time"]) == (-1, 7)


@pytest.mark.parametrize("trained_as", [SEPARATE_LSTMS, None, NOISY_R2D2, TURNS], ids=["lstms", "sac", "r2d2", "turns"])
def test_an_intervention_that_does_nothing_changes_no_number(trained_as, trained, tmp_path):
    run = trained(*trained_as) if trained_as else TESTS / "fixtures/v1/sac"
    plain = recorded(run, tmp_path, layers="head")
    idle = recorded(
        run, tmp_path, layers="head", intervene=lambda carry, time, info: carry, stimulate={"all": 0}, silence=[]
    )
    names = [name for name in plain if "second" not in name]
    xarray.testing.assert_allclose(plain[names], idle[names], rtol=0, atol=1e-6)  # XLA may fuse a product and a sum.
    moved = recorded(run, tmp_path, layers="head", clamp={"all": 1})
    assert np.nanmax(np.abs(moved["layer.head"] - plain["layer.head"])[:, 0]) > 0


def test_clamping_an_lstm_at_zero_scores_as_silencing_it_does():
    def returns(**options):
        return shoal.evaluate(STORED_LSTM, during="1-2", **options)["returns"]

    assert returns(clamp={"all": 0}) == returns(silence="all") != returns(stimulate={"all": 0})


@pytest.mark.parametrize(
    ("heeds", "obeyed"),
    [("nothing", []), ("in_vain", []), ("intervene", ["silence", "clamp"])],
)
def test_an_intervention_on_a_users_policy_takes_effect_or_is_refused(heeds, obeyed, tmp_path):
    run = train(f"{TESTS / 'own_policies.py'}:Heeding", PLUMBING[1], f"{PLUMBING[2]} label={heeds}", tmp_path).path
    intact = shoal.evaluate(run, {"eval.greedy": True}, episodes=16)["return"]
    for option, units in (("silence", "all"), ("clamp", "all=0")):
        status, out, err = cli("eval", run, "eval.greedy=true", "--episodes", 16, f"--{option}", units, "--json")
        if option in obeyed:
            assert json.loads(out)["return"] < 0.75 * intact
        else:
            assert status == 2 and "would do nothing" in err


def test_in_a_game_agents_keep_their_numbers_and_a_stimulus_waits_for_the_turn(trained, tmp_path):
    data = recorded(trained(*TURNS), tmp_path, stimulate={0: 100}, agents=[1], episodes=8)
    unit, started = data.hidden[..., 0], data.acting.fillna(0).cumsum("time") > 0
    assert np.nanmax(np.abs(unit[:, :, 0])) <= 1 and np.nanmin(unit.where(started)[:, :, 1]) > 99
    waiting = ((data.acting == 0) & unit.notnull())[:, 1:].values
    assert waiting.any() and not unit.diff("time").values[waiting].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clamp": {16: 1}}, "Unit 16 is out of range"),
        ({"clamp": {1: "high"}}, "one finite number"),
        ({"stimulate": [1, 2]}, "as a dictionary"),
        ({"silence": [0.3, 1.2]}, "shoal.Direction"),
        ({"silence": shoal.Direction([1, 2])}, "one number for each unit"),
        ({"silence": shoal.Direction(np.zeros(UNITS))}, "not all zeros"),
        ({"silence": shoal.Direction(ALONG), "clamp": {3: 1}}, "must be orthogonal"),
        ({"clamp": {shoal.Direction(ALONG): 0, shoal.Direction(ALONG + 1): 0}}, "must be orthogonal"),
        ({"silence": ALONG > 0}, "np.flatnonzero"),
        ({"silence": "missing.npy"}, "Cannot read the direction"),
        ({"silence": "1", "agents": "3"}, "Agent 3 is out of range"),
        ({"silence": "1", "during": "2-7"}, "Step 7 is out of range"),
        ({"silence": "1", "during": (3, 2)}, "Cannot read the steps"),
        ({"intervene": flip, "during": 1}, "picks its own steps"),
        ({"intervene": lambda carry, time, info: {"hidden": carry["hidden"][0]}}, "keep the carry's shape"),
        ({"intervene": lambda carry, time, info: carry["hidden"]}, "keep the carry's shape"),
        ({"intervene": lambda carry, time, info: carry if time else None}, "jnp.where in place of `if`"),
        ({"intervene": lambda carry, time, info: info["cues"]}, "Did you mean 'cue'"),
        ({"intervene": lambda carry, time, info: {"hidden": carry["hidden"] / (time != 3)}}, "NaN or inf"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(team, options, message, tmp_path):
    with pytest.raises(shoal.UsageError, match=message):
        recorded(team, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_commands_take_interventions(team, tmp_path, capsys):
    def command(name, *words):
        status = main([name, str(team), "--trust", *map(str, words)])
        return status, "".join(capsys.readouterr())

    assert "return -1," in command("eval", "--intervene", f"{BUILT}:flip")[1]
    assert "return 1," in command("eval", "--clamp", "3=-1", "--stimulate", "0=1e0", "--during", "5-6")[1]
    assert command("eval", "--silence", "3,8", "--silence", "13") == command("eval", "--silence", "3,8,13")
    assert "Cannot read the steps '2,4'" in command("eval", "--silence", "3", "--during", "2", "--during", "4")[1]
    assert "UNITS=LEVEL" in command("eval", "--clamp", "3")[1]
    assert "no control" in command("lesion", "--units", "all")[1]
    assert "p cannot be under" in command("lesion", "--units", "3", "--controls", "3")[1]
    assert (
        "no episode went beyond step 6" in command("eval", "env.time_limit=20", "--silence", "3", "--during", "9-")[1]
    )
    assert not command("record", "--clamp", "3=-1", "--during", "5-", "--agents", "1", "--out", tmp_path / "a.h5")[0]
    page = shoal.inspect(tmp_path / "a.h5", tmp_path / "a.html", variables="action").read_text()
    assert "Clamped units 3 at -1 in agent(s) 1, from step 5 to the end." in page
