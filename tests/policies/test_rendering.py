import pytest
from PIL import Image
from support import TRIVIAL, train

from shoal.cli import main

TINY = "steps=1 num_envs=2 algo.rollout_length=4 algo.minibatches=1 net.hidden=[8] eval.episodes=1 env.time_limit=4"


@pytest.mark.slow
@pytest.mark.parametrize("env", ["lbf/2s-8x8-2p-2f-coop", "gymnax/Breakout-MinAtar", "jaxmarl/MPE_simple_spread_v3"])
def test_a_jax_suite_draws_a_moving_picture_without_a_warning(env, tmp_path, caplog):
    train("ff_ippo", env, TINY, tmp_path / "run")
    caplog.clear()
    assert main(["render", str(tmp_path / "run"), "--out", str(tmp_path / "a.gif")]) == 0
    assert Image.open(tmp_path / "a.gif").n_frames > 1
    assert not [record.message for record in caplog.records if record.name.startswith("matplotlib")]


@pytest.mark.slow
def test_envpool_is_drawn_with_no_setting_for_it(tmp_path):
    train(TRIVIAL, "envpool/CartPole-v1", "steps=1 env.time_limit=4", tmp_path / "run")
    assert main(["render", str(tmp_path / "run"), "--out", str(tmp_path / "a.gif")]) == 0
    assert Image.open(tmp_path / "a.gif").n_frames > 1
