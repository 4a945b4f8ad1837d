"""A run that is going nowhere says so once, and a healthy one says nothing."""

import numpy as np
import pytest
from support import toy, train, words

import shoal
from shoal.runs.tracking.health import Health
from shoal.runs.tracking.progress import Progress
from shoal.setup import requests
from shoal.training import reports


def warnings(evaluated, trained=None, entropies=None, error=0.0, algorithm="ppo"):
    settings = {"algorithm": algorithm, "environment": "a/b"} | words("steps=1e6 eval.metric=return")
    health, found = Health(requests.request(settings).config), []
    for index, score in enumerate(evaluated):
        line = {"step": (index + 1) * 10**5, "eval/return": score, "train/return": (trained or evaluated)[index]}
        line |= {"train/entropy": entropies[index]} if entropies else {}
        found += [(index, kind, message) for kind, message in health.see(line).items()]
    last, best = ({"step": 1, "score": score, "error": error} for score in (evaluated[-1], max(evaluated)))
    return found + [("end", *warning) for warning in health.at_the_end(last, best).items()]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"evaluated": [0] * 6}, [(2, "reward")]),
        ({"evaluated": [-200] * 6}, [(2, "reward")]),
        ({"evaluated": [0] * 4, "trained": [0.1] * 4, "entropies": [1.3, 0.9, 0.5, 0.4]}, [(2, "entropy")]),
        ({"evaluated": [-5.00000007] * 6, "trained": [-4.99999857] * 6}, [(2, "reward")]),
        ({"evaluated": [0] * 2, "entropies": [0.67, -1.0]}, [(1, "entropy")]),
        ({"evaluated": [0] * 2, "entropies": [-1.0, -1.0]}, []),
        ({"evaluated": [100, 2700, 1200]}, [("end", "collapse")]),
        ({"evaluated": [-1200, -150, -900], "error": 20}, [("end", "collapse")]),
        ({"evaluated": [0, 0, 0, 2], "trained": [0.01, 0.01, 0.1, 1]}, []),
        ({"evaluated": [500] * 5, "entropies": [0.6, 0.2, 0.1, 0.1, 0.1]}, []),
        ({"evaluated": [-20] * 5, "trained": [-90, -20, -20, -20, -20]}, []),
        ({"evaluated": [0.2, 0.05, -0.1], "error": 0.1}, []),
        ({"evaluated": [-1200, -150, -220]}, []),
    ],
)
def test_each_sign_is_told_from_its_healthy_neighbour(run, expected):
    assert [found[:2] for found in warnings(**run)] == expected


@pytest.mark.parametrize(("algorithm", "key"), [("ppo", "entropy"), ("r2d2", "epsilon_min"), ("es", "sigma")])
def test_the_setting_to_try_is_one_that_the_algorithm_has(algorithm, key):
    assert f"a higher algo.{key} " in warnings([0] * 3, algorithm=algorithm)[0][2]


SAC = {"train/largest_reward": 2, "train/alpha": 0.5, "train/entropy": -6}


@pytest.mark.parametrize(
    ("algorithm", "settings", "lines", "diverges"),
    [
        ("dqn", "", [{"train/largest_reward": 2, "train/q_value": -420}], True),
        ("dqn", "", [{"train/largest_reward": 2, "train/q_value": 400}], False),
        ("dqn", "algo.gamma=1", [{"train/largest_reward": 2, "train/q_value": 1e6}], False),
        ("dqn", "schedule.algo.gamma=[[0,0.5],[9,0.99]]", [{"train/largest_reward": 2, "train/q_value": 400}], False),
        ("pqn", "", [{"train/largest_reward": 0, "train/q_value": 3}], False),
        ("sac", "", [SAC | {"train/critic_2_value": 1000}], False),
        ("sac", "", [SAC | {"train/critic_2_value": 1020}], True),
        ("erl_es", "", [{"train/largest_reward": 1, "train/rl:1/critic_1_value": 300}], True),
        ("ppo", "", [{"train/largest_reward": 30, "train/team/a/reward_rate": 1, "train/team/a/value": 300}], True),
        (
            "ppo",
            "",
            [{"train/reward_rate": 9, "train/value": 800}, {"train/reward_rate": 1, "train/value": 800}],
            False,
        ),
        ("ppo", "", [{"train/value": 1e6}], False),
    ],
)
def test_a_value_far_beyond_what_the_rewards_sum_to_is_noticed(algorithm, settings, lines, diverges):
    """A step that is worth r makes a value of 100 r, and the warning comes at twice that and 10 more."""
    given = {"algorithm": algorithm, "environment": "a/b"} | words(f"eval.metric=return {settings}")
    health = Health(requests.request(given).config)
    found = [kind for line in lines for kind in health.see({"step": 1, "eval/return": 1} | line)]
    assert found == ["critic"] * diverges


def test_the_largest_reward_is_that_of_the_whole_run():
    progress, nothing = Progress(), np.zeros(2, int)
    for sizes in ([7.0, 1.0], [2.0, 3.0]):
        progress.add(reports.Report(*[nothing] * 6, {"largest_reward": reports.Largest(np.array(sizes))}), 1.0)
        assert progress.metrics()[0] == {"train/largest_reward": 7}
        progress.start_line({})


@pytest.mark.slow
def test_a_run_warns_once_for_all_its_seeds_and_not_again_when_resumed(tmp_path, capsys):
    train("ppo", toy("Counter"), "env.reward=0 net.hidden=[2] algo.epochs=1 steps=7e4 num_seeds=2", tmp_path)
    shoal.resume(tmp_path, {"steps": 80_000})
    assert capsys.readouterr().err.count("Warning: on seed 0, episodes still meet no reward") == 1
