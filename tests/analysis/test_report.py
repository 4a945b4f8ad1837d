import itertools
import json

import numpy as np
import pytest
from scipy import stats
from support import in_browser

import shoal
from shoal.analysis import statistics
from shoal.cli import main
from shoal.storage.run import RunFolder

HOSTILE = "<img/src=x/onerror=document.title=1>[bold]$\\frac{$"


def fake_run(path, score, seed, environment="suite/a", **settings):
    folder = RunFolder(path)
    settings = {
        "algorithm": "ppo",
        "environment": environment,
        "seed": seed,
        "devices": seed + 1,
        "algo.lr": 0.1,
    } | settings
    folder.create(settings, shoal.EnvSpec(1, shoal.Discrete(2)), {})
    for step in (1, 2):
        folder.append(
            {"step": 100 * step + seed, "seconds": step, "eval/return": score * step / 2, "eval/win_rate": 0.5}
        )
    folder.write_summary({"absolute": {"step": 200, "return": score + 1, "episodes": 3}})


def test_statistics_match_values_computed_another_way():
    assert statistics.interquartile_mean(np.array([100, 1, 2]), np.array([3, 4, 9, -50, 7])) == (2 + 3 + 4 + 7) / 4
    ours, theirs = [np.array([1, 4, 4]), np.array([0, 9])], [np.array([4, 2]), np.array([3, 5, 1])]
    expected = np.mean(
        [stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in zip(ours, theirs, strict=True)]
    )
    assert statistics.probability_of_improvement(*ours, *theirs) == pytest.approx(expected)

    tasks = [np.array([0.0, 0.3, 1.0]), np.array([0.2, 0.5, 0.6])]
    every = [
        np.sort(a + b)[1:-1].mean()
        for a in itertools.product(tasks[0], repeat=3)
        for b in itertools.product(tasks[1], repeat=3)
    ]
    np.testing.assert_allclose(
        statistics.bootstrap(statistics.interquartile_mean, tasks)[1:], np.percentile(every, [2.5, 97.5]), atol=0.03
    )
    assert statistics.bootstrap(statistics.interquartile_mean, [np.zeros(3), np.ones(3)]) == (0.5, 0.5, 0.5), (
        "it is stratified"
    )


def test_a_common_grid_never_extrapolates():
    grid, table = statistics.on_common_grid(
        [(np.array([0, 4]), np.array([0, 8])), (np.array([2, 9]), np.array([1, 1]))], 3
    )
    assert (grid.tolist(), table.tolist()) == ([2, 3, 4], [[4, 1], [6, 1], [8, 1]])


def test_a_mix_of_runs(tmp_path, capsys):
    for seed, (environment, scale) in itertools.product(range(3), (("suite/a", 1), ("suite/b", 10))):
        fake_run(tmp_path / f"runs/slow{seed}{scale}", scale * seed, seed, environment)
        fake_run(tmp_path / f"runs/fast{seed}{scale}", scale * (seed + 2), seed, environment, **{"algo.lr": 0.2})
    fake_run(tmp_path / "runs/lone", 1, 0, label=HOSTILE)
    fake_run(tmp_path / "runs/twin", 0, 0)
    files = ["--out", tmp_path / "a.html", "--export", tmp_path / "figures", "--marl-eval", tmp_path / "a.json"]
    assert main(["report", str(tmp_path / "runs"), *map(str, files)]) == 0
    printed = capsys.readouterr().out
    assert HOSTILE in printed and "too few seeds" in printed and "repeats the seed" in printed

    tables = shoal.report(tmp_path / "runs", tmp_path / "b.html").tables
    scores = {(row["task"], row["method"]): (row["seeds"], row["IQM"]) for row in tables["Final scores"]}
    assert scores["suite/a", "ppo algo.lr=0.1"] == ("3", "1") and scores["suite/b", "ppo algo.lr=0.2"] == ("3", "30")
    assert [row["normalised IQM"] for row in tables["Across tasks"]] == ["0.75", "0.25"]
    assert tables["Probability of improvement"][0]["probability"] == f"{8.5 / 9:.4g}"
    assert json.loads((tmp_path / "a.json").read_text())["suite"]["b"]["ppo algo.lr=0.2"]["seed_1"] == {
        "step_1": {"step_count": 101, "return": [15], "win_rate": [0.5]},
        "step_2": {"step_count": 201, "return": [30], "win_rate": [0.5]},
        "absolute_metrics": {"return": [31]},
    }
    assert {"curves-1.pdf", "curves-2.csv", "scores.csv"} <= {path.name for path in (tmp_path / "figures").iterdir()}

    title, text, widths = in_browser(tmp_path / "a.html", tmp_path)
    assert title == "Comparison of eval/return" and HOSTILE in text
    assert len(widths) == 3 and min(widths) > 500
    with pytest.raises(shoal.UsageError, match="Did you mean 'eval/win_rate'"):
        shoal.report(tmp_path / "runs", tmp_path / "c.html", metric="eval/winrate")
