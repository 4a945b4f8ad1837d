import csv
import itertools
import json
import os
import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
from scipy import stats
from support import in_browser

import shoal
from shoal.analysis import statistics
from shoal.cli import main
from shoal.storage.run import RunFolder

HOSTILE = "<img/src=x/onerror=document.title=1>[bold]$\\frac{$"


def fake_run(path, score, seed, environment="suite/a", steps=None, extra="win_rate", given=None, **settings):
    folder = RunFolder(path)
    settings = {
        "algorithm": "ppo",
        "environment": environment,
        "seed": seed,
        "devices": seed + 1,
        "algo.lr": 0.1,
    } | settings
    folder.create(settings, shoal.EnvSpec(1, shoal.Discrete(2)), {} if given is None else {"given": given})
    for step in steps or (100 + seed, 200 + seed):
        rounded = step // 100
        folder.append({"step": step, "seconds": rounded, "eval/return": score * rounded / 2, f"eval/{extra}": 0.5})
    folder.write_summary({"absolute": {"step": 200, "return": score + 1, extra: 0.25, "episodes": 3}})


def seeds_by_method(report):
    return {(row["task"], row["method"]): int(row["seeds"]) for row in report.tables["Final scores"]}


def exported(folder):
    """The marl-eval file for the runs in `folder`, and the report's notes."""
    notes = shoal.report(folder, folder / "a.html", marl_eval=folder / "a.json").notes
    return json.loads((folder / "a.json").read_text()), " ".join(notes)


def test_statistics_match_values_computed_another_way():
    assert statistics.interquartile_mean(np.array([100, 1, 2]), np.array([3, 4, 9, -50, 7])) == (2 + 3 + 4 + 7) / 4
    ours, theirs = [np.array([1, 4, 4]), np.array([0, 9])], [np.array([4, 2]), np.array([3, 5, 1])]
    expected = np.mean(
        [stats.mannwhitneyu(x, y).statistic / (len(x) * len(y)) for x, y in zip(ours, theirs, strict=True)]
    )
    assert statistics.probability_of_improvement(*ours, *theirs) == pytest.approx(expected)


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
    assert "was not run on b, and is left out" in printed

    tables = shoal.report(tmp_path / "runs", tmp_path / "b.html").tables
    scores = {(row["task"], row["method"]): (row["seeds"], row["IQM"]) for row in tables["Final scores"]}
    assert scores["suite/a", "ppo algo.lr=0.1"] == ("3", "1") and scores["suite/b", "ppo algo.lr=0.2"] == ("3", "30")
    assert [row["normalised IQM"] for row in tables["Across tasks"]] == ["0.75", "0.25"]
    assert tables["Probability of improvement"][0]["probability"] == f"{8.5 / 9:.4g}"
    assert json.loads((tmp_path / "a.json").read_text())["suite"]["b"]["ppo algo.lr=0.2"]["seed_1"] == {
        "step_1": {"step_count": 101, "return": [15], "win_rate": [0.5]},
        "step_2": {"step_count": 201, "return": [30], "win_rate": [0.5]},
        "absolute_metrics": {"return": [31], "win_rate": [0.25]},
    }
    assert {"curves-1.pdf", "curves-2.csv", "scores.csv"} <= {path.name for path in (tmp_path / "figures").iterdir()}

    title, text, widths = in_browser(tmp_path / "a.html", tmp_path)
    assert title == "Comparison of eval/return" and HOSTILE in text
    assert len(widths) == 3 and min(widths) > 500
    with pytest.raises(shoal.UsageError, match="Did you mean 'eval/win_rate'"):
        shoal.report(tmp_path / "runs", tmp_path / "c.html", metric="eval/winrate")


def test_marl_eval_gets_the_same_steps_runs_and_metrics_everywhere(tmp_path):
    for seed in (0, 1):
        fake_run(tmp_path / f"a{seed}", 2, seed, steps=(100, 200, 300, 400, 500, 600, 650), label="net=[4,4]")
        fake_run(tmp_path / f"b{seed}", 4 + seed, seed + 7, steps=(200, 400, 600, 800), label="NET=[4;4]", extra="x")
    document, notes = exported(tmp_path)
    methods = document["suite"]["a"]
    assert list(methods) == ["net=[4;4]", "NET=[4;4] (2)"]
    for runs, scores in zip(methods.values(), ((2, 2), (4, 5)), strict=True):
        assert runs == {
            f"run_{index}": {f"step_{n}": {"step_count": 200 * n, "return": [score * n]} for n in (1, 2, 3)}
            | {"absolute_metrics": {"return": [score + 1]}}
            for index, score in enumerate(scores)
        }
    assert all(part in notes for part in ("every 200 steps, up to 600", "lacks win_rate", "lacks x", "seeds differ"))


def test_marl_eval_compares_last_evaluations_if_a_run_has_no_absolute_metrics(tmp_path):
    for seed in (0, 1):
        fake_run(tmp_path / f"{seed}", 5, seed)
    (tmp_path / "1/summary.json").unlink()
    document, notes = exported(tmp_path)
    assert [run["absolute_metrics"]["return"] for run in document["suite"]["a"]["ppo"].values()] == [[5], [5]]
    assert "has no absolute metrics" in notes


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([{"label": "b"}, {"label": "b"}], "'ppo' has 1 on a and 'b' has 2"),
        ([{"label": "b", "environment": "suite/b"}], "was not run on"),
        ([{"label": "b", "steps": (1000, 2000)}], "ends at step 200"),
    ],
)
def test_what_marl_eval_cannot_read_is_refused(others, message, tmp_path):
    for seed, options in enumerate([{}, *others]):
        fake_run(tmp_path / f"runs/{seed}", 1, seed, **options)
    with pytest.raises(shoal.UsageError, match=message):
        shoal.report(tmp_path / "runs", tmp_path / "new/a.html", export=tmp_path / "x", marl_eval=tmp_path / "a.json")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_runs_are_found_once_at_any_depth(tmp_path):
    study = tmp_path / "study"
    for seed, place in enumerate(["top", "a/b/[c]/deep", "top/nested", "../linked", "../outside"]):
        fake_run((study / place).resolve(), 1, seed)
    fake_run(study / "a/several", 0, 10, num_seeds=3)
    for seed in (10, 11):
        fake_run(study / f"a/several/seed-{seed}", 1, seed)
    for name, target in {
        "loop": study,
        "again": study / "top",
        "link": "../../linked",
        "up": tmp_path,
        "x": "x",
    }.items():
        (study / "a" / name).symlink_to(target)
    (study / "foreign").mkdir()
    (study / "foreign/run.json").write_text("{}")
    report = shoal.report(study, tmp_path / "a.html")
    assert seeds_by_method(report) == {("suite/a", "ppo"): 6}
    left_out = {note.split()[0].removeprefix(f"{study}/") for note in report.notes}
    assert left_out == {"a/up", "a/x", "a/several/seed-12", "foreign"}


def test_exported_names_stay_text_and_numbers_stay_numbers(tmp_path):
    labels = ["=SUM(1)", "+1", "-1", "@a", "\t=1", "\r=1", " =1"]
    for index, label in enumerate([*labels, "a=1"]):
        fake_run(tmp_path / f"{index}", -3, 0, label=label)
    shoal.report(tmp_path, tmp_path / "a.html", export=tmp_path)
    with (tmp_path / "scores.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["method"] for row in rows] == [*(f"'{label}" for label in labels), "a=1"]
    assert {row["IQM"] for row in rows} == {"-3.0"}


def test_a_bootstrap_over_many_seeds_takes_little_memory():
    scores = np.random.default_rng(0).random((60, 150))
    tracemalloc.start()
    statistics.bootstrap(statistics.interquartile_mean, [scores])
    statistics.improvement_with_interval(scores[:30], scores[30:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6


def test_labels_show_what_was_chosen_and_not_what_follows_from_it(tmp_path):
    def run(name, given, **others):
        settings = {"net.hidden": [4], "critic.hidden": [4], "episodes": 10, "eval.every": 1, "net.core": "none"}
        fake_run(tmp_path / name, 1, 0, given=list(given), **settings | given | others)

    run("a", {})
    run("b", {"net.hidden": [8]}, **{"critic.hidden": [8]})
    run("c", {"episodes": 20}, **{"eval.every": 2})
    run("d", {"net.core": "gru"}, **{"net.core_size": 64})
    run("e", {}, **{"algo.lr": None})
    assert [method for _, method in seeds_by_method(shoal.report(tmp_path, tmp_path / "a.html"))][::4] == [
        "ppo algo.lr=0.1 episodes=10 net.core=none net.hidden=[4]",
        "ppo algo.lr=null episodes=10 net.core=none net.hidden=[4]",
    ]


@pytest.fixture
def study(tmp_path):
    for seed, (task, sign) in itertools.product(range(3), (("suite/a_1", 1), ("suite/b", -100))):
        for index, (label, offset) in enumerate({"old": 0, "new": 1, "[50%_λ] & \\input{x}#^~|--鱼": 5}.items()):
            fake_run(tmp_path / f"runs/{index}/{task}/{seed}", sign * (seed + 1) + offset, seed, task, label=label)
    return tmp_path / "runs"


def test_methods_are_compared_with_a_baseline_in_a_table_for_a_paper(study, tmp_path):
    report = shoal.report(study, tmp_path / "a.html", baseline="old", export=tmp_path / "paper")
    assert [(row["against"], row["probability"]) for row in report.tables["Probability of improvement"]] == [
        ("old", f"{(7 / 9 + 6 / 9) / 2:.4g}"),
        ("old", f"{(1 + 6 / 9) / 2:.4g}"),
    ]
    with (tmp_path / "paper/table.csv").open(newline="", encoding="utf-8") as file:
        old, new, _ = csv.DictReader(file)
    assert (old["suite/b"], old["P(improvement)"], new["suite/a_1"]) == ("-200.0", "", "3.0")
    latex = (tmp_path / "paper/table.tex").read_text()
    low, high = (float(old[f"suite/a_1 {end}"]) for end in ("low", "high"))
    assert rf"old (baseline) & 2.00 [$-${-low:.2f}, {high:.2f}] & $-$200 [$-$" in latex
    assert latex.count(r"\textbf") == 2 and r"\textbf{7.00" in latex
    assert "probability of improving on old" in (tmp_path / "paper/improvement.svg").read_text("utf-8")
    assert b"/Type3" not in (tmp_path / "paper/improvement.pdf").read_bytes()
    assert shoal.report(study, tmp_path / "b.html", baseline=study / "0").tables == report.tables
    for wrong in ("odl", study):
        with pytest.raises(shoal.UsageError, match="Unknown baseline"):
            shoal.report(study, tmp_path / "c.html", baseline=wrong)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") or os.environ.get("CI")), reason="needs pdflatex")
def test_every_latex_table_compiles(study, tmp_path):
    shoal.report(study, tmp_path / "a.html", baseline="old", export=tmp_path)
    inputs = "\n\n".join(rf"\input{{{path.name}}}" for path in tmp_path.glob("*.tex"))
    assert inputs.count("input") == 4
    (tmp_path / "main.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "main"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout
