import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray
from PIL import Image
from support import assert_resumes_exactly, exhaustive, lines, train
from tank import action, play, repeats, world

import shoal
from shoal import cli
from shoal.settings import schedules, schema, syntax
from shoal.setup import requests
from shoal.zebrafish import tasks

DOT = "start: 1, duration: 1, angle: 0, distance: 3"


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("hunts", {}, "Choose from: hunt, forage"),
        ("hunt", {"task": "forage"}, "Remove env.task"),
        ("hunt", {"arena.size": -5}, "env.arena.size: it should be greater than 0"),
        ("hunt", {"arena.size": 8}, "no place to start"),
        ("hunt", {"arena.margin": 0}, "could start in a wall"),
        ("hunt", {"arena": 3}, "'env.arena' is a group of settings"),
        ("hunt", {"prey.cuont": 3}, "Did you mean 'env.prey.count'"),
        ("hunt", {"stimuli": []}, "Only zebrafish/tethered"),
        ("hunt", {"predator.visible": False}, "turns env.predator.epochs off"),
        ("hunt", {"rewards.salt": -1}, "turns env.arena.salt off"),
        ("hunt", {"eyes.rings": [6, 6]}, "same radius twice"),
        ("hunt", {"prey.count": True}, "should be a number"),
        ("hunt", {"rewards.wall": float("nan")}, "finite"),
        ("hunt", {"bouts.burst.correlation": 2}, "env.bouts.burst.correlation"),
        ("hunt", {"bouts.burst.turn": 20}, "has no side"),
        ("hunt", {"arena.attenuation": 1e6}, "equal to 1000"),
        ("hunt", {"step_seconds": 0.05}, "longer than a step"),
        ("hunt", {"eyes.field": 1}, "only one receptor"),
        ("hunt", {"eyes.vergence": -90}, "within -180 to 180"),
        ("patchy", {"prey.patches": [[120, 0]]}, r"patch at \[120,0\].* outside the arena"),
        ("patchy", {"arena.size": 100}, "outside the arena"),
        ("patchy", {"prey.patches": [[1]]}, "too few entries"),
        ("forage", {"time_limit": 100}, "an episode ends at 20 s"),
        ("forage", {"predator.distance": 6}, "already touches"),
        ("forage", {"arena.size": 30}, "no room for an attack"),
        ("tethered", {"time_limit": 100}, "the episode ends at 20 s.* to 290 steps"),
        ("tethered", f"[{{{DOT.replace('start: 1', 'start: 61')}}}]", "at 61 s is shown until 62 s"),
        ("tethered", f"[{{{DOT}, repeat: 1e9}}]", "from 1 to 1,000"),
        ("tethered", f"[{{{DOT}0, kind: loom, repeat: 2, every: 0.4}}]", "Two looms overlap at 1.4 s"),
        ("tethered", f"[{{{DOT}, speed: 3}}]", r"Did you mean 'env.stimuli\[0\].sweep'"),
        ("tethered", "[{start: 1}]", r"env.stimuli\[0\].duration is missing"),
        ("tethered", f"[{{{DOT}, every: 5}}]", "is shown once"),
        ("tethered", f"[{{{DOT}, kind: loom}}]", "already touches"),
        ("tethered", f"[{{{DOT}3, kind: loom}}]", "is never seen"),
        ("tethered", "[{start: 1, duration: 1, angle: [9, 1], distance: 3}]", r"\[lowest,highest\]"),
        ("tethered", "[{start: 1, duration: 1, angle: 0, distance: 70}]", "out of sight"),
        ("tethered", {"fish.count": 2}, "alone"),
        ("tethered", {"rewards.wall": 0}, "env.rewards.wall has no effect"),
    ],
)
def test_settings_that_make_no_world_are_refused_with_the_cause(task, settings, message):
    if isinstance(settings, str):
        settings = syntax.read_words([f"stimuli={settings}"])
    with pytest.raises(shoal.UsageError, match=message):
        shoal.make_env(f"zebrafish/{task}", settings)


def test_every_task_has_the_same_spaces_and_only_those_with_a_predator_log_escapes():
    envs = {task: shoal.make_env(f"zebrafish/{task}") for task in tasks.TASKS}
    assert all(env.spec.observation == envs["hunt"].spec.observation for env in envs.values())
    assert [task for task, env in envs.items() if "escapes" in env.spec.metrics] == ["forage", "patchy"]
    assert [env.spec.num_agents for env in envs.values()] == [1, 1, 1, 1, 1, 4]
    assert set(envs["hunt"].shapes[1].info) == {name[5:] for name in envs["hunt"].inner.axis_names if "info." in name}


@pytest.mark.parametrize("algorithm", ["rec_ppo", "r2d2", "es"])
@pytest.mark.parametrize("task", tasks.TASKS)
def test_a_shipped_curriculum_makes_worlds_and_ends_in_the_task_itself(algorithm, task):
    config = requests.request({"algorithm": algorithm, "environment": f"zebrafish/{task}"}).config
    stages = [schema.with_env(config, values).env for values in schedules.stages(config.schedule).values()]
    worlds = [tasks.make(task, **each.model_extra) for each in stages]
    assert not worlds or worlds[0].facts != worlds[-1].facts == tasks.make(task).facts
    assert config.net.encoder == "shoal.zebrafish:Retina" and not config.algo.normalise_observations


def test_each_showing_of_a_stimulus_lasts_as_many_steps():
    dot = {"start": 20, "duration": 0.3, "repeat": 4, "every": 0.7, "angle": 0, "distance": 3}
    showings = tasks.make("tethered", stimuli=[dot]).facts.showings()
    assert [(first, end) for _, first, end in showings] == [(100, 102), (104, 106), (107, 109), (111, 113)]


def test_a_tethered_fish_sees_every_dot_that_is_shown_at_once():
    dots = [{"start": 0, "duration": 1, "angle": angle, "distance": 3} for angle in range(-110, 111, 20)]
    shipped, exact = (tasks.make("tethered", stimuli=dots, exact=flag) for flag in (False, True))
    uv = [repeats(lambda key, env=env: env.senses.mean_photons(env.reset(key)[0])[0], 1) for env in (shipped, exact)]
    np.testing.assert_array_equal(*uv)


def test_a_tethered_fish_is_shown_its_script_whatever_it_does():
    dot = {"start": 0.4, "duration": 0.6, "angle": -30, "distance": 4, "sweep": 50, "repeat": 2, "every": 1}
    loom = {"kind": "loom", "start": 2.2, "duration": 1.6, "angle": [60, 120], "distance": 18}
    env = tasks.make("tethered", stimuli=[dot, loom], eyes={"noise": False})
    steps = repeats(lambda key: play(env, env.reset(key)[0], [action("o_bend_left")] * 20, key)[1], 50)
    info, gone = {name: values[0].squeeze() for name, values in steps.info.items()}, [np.nan] * 2
    angles = [np.nan, -30, -20, -10, *gone, -30, -20, -10, *gone]
    np.testing.assert_allclose(np.degrees(info["prey_angle"][:11]), angles, 1e-4)
    np.testing.assert_allclose(
        info["predator_distance"][9:19], [np.nan, *(18 - 1.8 * np.arange(7)), 6.65, np.nan], 1e-5
    )
    drawn = np.degrees(steps.info["predator_angle"][:, 10, 0])
    assert 60 <= drawn.min() < 65 and 115 < drawn.max() <= 120
    assert not (info["position"].any() or info["heading"].any() or steps.reward.any() or steps.terminated.any())
    uv, red = steps.observation["uv"][0, :, 0], steps.observation["red"][0, :, 0]
    np.testing.assert_array_equal(uv.max((1, 2)) > 10, ~np.isnan(info["prey_angle"]))
    np.testing.assert_array_equal((red[:, 0, 1] == 0).sum(-1) > 5, ~np.isnan(info["predator_angle"]))


@pytest.mark.slow
def test_blank_channels_are_zero_and_the_others_are_unchanged():
    whole, no_uv, no_red = (
        jax.jit(world(settings).reset)(jax.random.PRNGKey(3))[1].observation
        for settings in ("", "eyes.uv=false", "eyes.red=false")
    )
    assert whole["uv"].any() and whole["red"].any() and not (no_uv["uv"].any() or no_red["red"].any())
    np.testing.assert_array_equal(no_uv["red"], whole["red"])
    np.testing.assert_array_equal(no_red["uv"], whole["uv"])


def test_a_copy_of_the_folder_is_a_users_environment(tmp_path, monkeypatch):
    shutil.copytree(Path(shoal.zebrafish.__file__).parent, tmp_path / "my_fish")
    monkeypatch.syspath_prepend(tmp_path)
    env = shoal.make_env("my_fish.tasks:make", {"task": "shoal", "fish.count": 3})
    assert env.spec.num_agents == 3 and type(env.inner).__module__ == "my_fish.world"


SMALL = "env.time_limit=12 env.prey.count=6 net.hidden=[8] net.encoder=shoal.zebrafish:Retina eval.episodes=2"
MIRRORED = "num_envs=4 net.core_size=8 algo.transform=shoal.zebrafish:mirrored"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "task", "settings"),
    [
        exhaustive("es", "shoal", "algo.population=8 algo.elites=2"),
        ("rec_ippo", "shoal", f"{MIRRORED} algo.rollout_length=8 schedule.env.arena.size=[[0,20],[128,40]]"),
        ("r2d2", "empty", f"{MIRRORED} algo.warmup_steps=96 algo.buffer_size=1000 algo.batch_size=4"),
    ],
)
def test_a_fish_trains_resumes_records_and_is_drawn_without_trust(
    algorithm, task, settings, tmp_path, monkeypatch, capfd
):
    monkeypatch.delenv("SHOAL_TRUST")
    settings = f"tuned=false {SMALL} {settings} eval.every=96"
    run = train(algorithm, f"zebrafish/{task}", f"{settings} steps=192", tmp_path / "run").path
    assert_resumes_exactly(run, tmp_path / "copy")
    assert "eval/captures" in lines(run)[-1]

    played = shoal.record(run, tmp_path / "a.h5", layers="encoder.ganglion")
    for path in (played, shoal.record(run, tmp_path / "b.h5", replay=played)):
        data = xarray.open_dataset(path)
        assert data["info.position"].dims == ("episode", "time", "agent", "xy")
        assert (data["info.position"].units, data["final_info.heading"].units) == ("mm", "rad")
        assert data["observation.uv"].sel(eye="left").uv_degrees[0] == -30
        np.testing.assert_array_equal(data["info.bout"][:, 1:], data["action"][:, :-1])
    assert xarray.open_dataset(played)["layer.encoder.ganglion"].shape[-2:] == (2, 32)
    if task == "empty":
        shoal.evaluate(run, {"env.time_limit": 12}, env="zebrafish/empty")
        assert "does not get the run's env.prey.count." in capfd.readouterr().err
    assert not cli.main(["render", str(run), "--out", str(tmp_path / "a.gif")])
    assert Image.open(tmp_path / "a.gif").n_frames == 13
