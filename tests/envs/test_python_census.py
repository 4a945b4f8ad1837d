"""A few ids of each Python suite beside the suite itself. `make census` runs them all."""

import sys

import pytest
from census import python_suites

import shoal

GYMNASIUM = "Taxi-v4 Blackjack-v1 Hopper-v5 MiniGrid-DoorKey-5x5-v0 BabyAI-GoToSeqS5R2-v0 ALE/Breakout-v5"
PETTINGZOO = "mpe2.simple_adversary_v3 pettingzoo.butterfly.cooperative_pong_v6 pettingzoo.classic.rps_v2"


@pytest.mark.parametrize(
    "id", [f"gymnasium/{task}" for task in GYMNASIUM.split()] + [f"pettingzoo/{task}" for task in PETTINGZOO.split()]
)
def test_the_adapter_matches_its_suite(id):
    assert id in python_suites.ids()
    python_suites.compare(id)


@pytest.mark.parametrize(
    ("id", "missing", "extra"),
    [
        ("gymnasium/MiniGrid-Absent-v0", "minigrid", "minigrid"),
        ("gymnasium/ALE/Absent-v5", "ale_py", "atari"),
        ("gymnasium/Ant-v5", "gymnasium.envs.mujoco.ant_v5", "mujoco"),
        ("gymnasium/BipedalWalker-v3", "gymnasium.envs.box2d.bipedal_walker", "box2d"),
    ],
)
def test_a_missing_package_is_refused_with_its_extra(id, missing, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(shoal.UsageError, match=rf"pip install '\.\[{extra}\]'"):
        shoal.make_env(id)


def test_a_game_of_turns_matches_its_suite():
    python_suites.compare("pettingzoo/pettingzoo.classic.tictactoe_v3")
