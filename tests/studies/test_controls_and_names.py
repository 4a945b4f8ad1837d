import shutil

import numpy as np
import pytest
import xarray
from built import Recall
from studied import wired
from support import Rig, assert_close, toy, train, words

import shoal
from shoal.storage.recording import Variable
from shoal.storage.run import readable_steps
from shoal.studies.activity.variables import read_values
from shoal.studies.axis_names import AxisNames


@pytest.mark.slow
def test_the_untrained_policy_of_each_seed_outlives_later_checkpoints(tmp_path):
    settings = "num_envs=4 net.hidden=[4] eval.episodes=2 eval.every=128"
    run = train("ppo", toy("Cue"), f"{settings} steps=256 num_seeds=2 checkpoint.keep=1", tmp_path / "run").path
    shoal.resume(run, words("steps=512"))
    first, second = (shoal.load(run / f"seed-{seed}", 0, trust=True) for seed in (0, 1))
    assert_close(first.params["actor"], Rig("ppo", toy("Cue"), settings).learner.actor.params, 1e-6)
    assert not np.allclose(*(each.params["actor"]["head"]["kernel"] for each in (first, second)), atol=1e-4)
    assert readable_steps(run / "seed-1") == [0, 512]
    assert shoal.evaluate(run / "seed-1", checkpoint="0", trust=True)["step"] == 0
    shutil.rmtree(run / "seed-1/checkpoints/512")
    with pytest.raises(shoal.UsageError, match="has no checkpoint"):
        shoal.load(run / "seed-1", trust=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has no p-value")
@pytest.mark.parametrize("env", ["Recall", "PythonRecall"])
def test_a_recording_and_its_replay_carry_the_names_of_axes(env, trained, tmp_path):
    run = trained(*wired(env))
    played = shoal.record(run, tmp_path / "a.h5", episodes=20, trust=True)
    for path in (played, shoal.record(run, tmp_path / "b.h5", replay=played, trust=True)):
        data = xarray.open_dataset(path)
        assert data.observation.dims == ("episode", "time", "agent", "sense")
        np.testing.assert_allclose(data.observation.sel(sense="clock")[0, :, 0], np.arange(7) / 6, atol=1e-6)
        assert data.final_observation.dims[-1] == "sense" and (env != "Recall" or data["info.cue"].dims[-1] == "agent")
    np.testing.assert_array_equal(*(shoal.tuning(played, f"observation[{at}]:lag=1").mean for at in ("cue", 0)))
    assert read_values(played, "observation[0]").label == "observation[cue]"
    with pytest.raises(shoal.UsageError, match="Did you mean 'cue'"):
        shoal.tuning(played, "observation[cues]")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["sense"], "should be like"),
        ({"observation": "sense"}, "should be like"),
        ({"observation": ["time"]}, "other than episode"),
        ({"observation": {"sense": "ab"}}, "should be like"),
        ({"observation": {"sense": ["a", "a"]}}, "all different"),
        ({"observation": {"sense": ["a", "b", "c"]}}, "has 3 entries"),
        ({"observation": ["eye", "pixel"]}, r"shape \(2,\)"),
        ({"observation": ["reward"]}, "no other or variable"),
        ({"observations": ["sense"]}, "Did you mean 'observation'"),
    ],
)
def test_names_that_do_not_fit_are_refused(names, message):
    env, axes = Recall(), ("time", "agent")
    env.axis_names = names
    episode = {"observation": Variable(np.zeros((7, 1, 2)), axes), "reward": Variable(np.zeros((7, 1)), axes)}
    with pytest.raises(shoal.UsageError, match=message):
        AxisNames(shoal.make_env(lambda: env)).applied(episode)


def test_units_reach_a_variable_and_its_final_value_and_wrong_ones_are_refused():
    env, episode = Recall(), {name: Variable(np.zeros(1)) for name in ("info.cue", "final_info.cue", "reward")}
    env.axis_names, env.variable_units = {}, {"info.cue": "mm"}
    named = AxisNames(shoal.make_env(lambda: env)).applied(episode)
    assert [variable.units for variable in named.values()] == ["mm", "mm", ""]
    for env.variable_units, message in (({"info.cue": 1}, "should be like"), ({"rewards": "J"}, "mean 'reward'")):
        with pytest.raises(shoal.UsageError, match=message):
            AxisNames(shoal.make_env(lambda: env)).applied(episode)
