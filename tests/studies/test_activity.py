"""Analyses of a recording whose structure is planted."""

import csv
import json
import re

import numpy as np
import pytest
from support import in_browser

import shoal
from shoal.cli import main
from shoal.storage.recording import RecordingWriter, Variable

HOSTILE = "<img src=x onerror=document.title=1>$\\frac{$"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Unit 0 holds the cue from step 3, unit 1 follows `speed`, unit 2 fires after a reward, and unit 3 is noise."""
    path, rng = tmp_path_factory.mktemp("planted") / "a.h5", np.random.default_rng(0)
    settings = json.dumps({"algorithm": "ppo", "environment": "x", "label": HOSTILE})
    writer = RecordingWriter(
        path, {"run": HOSTILE, "settings": settings, "checkpoint_step": 1, "silenced": "", "open_loop": 0}
    )
    for episode in range(80):
        time, cue = np.arange(6 + episode % 3), episode % 2
        speed, reward = rng.normal(size=len(time)), time == rng.integers(1, 4)
        hidden = np.stack([(time >= 3) * (8 * cue - 4), speed, np.roll(reward, 1), 0 * time], -1) + rng.normal(
            0, 0.02, (len(time), 4)
        )
        writer.append(
            {
                "hidden": Variable(hidden[:, None], ("time", "agent", "unit")),
                "reward": Variable(reward[:, None] * 1.0, ("time", "agent")),
                "info.both": Variable(np.stack([time, speed], -1), ("time",)),
                f"episode.{HOSTILE}": Variable(np.array(["left", "right"][cue], object)),
                "episode.formula": Variable(np.array(["=SUM(1)", "-2+3"][cue], object)),
                "length": Variable(np.array(len(time)), complete=True),
            }
        )
    writer.close()
    return path


def test_decoding_finds_the_cue_only_once_it_is_there(planted):
    decoding = shoal.decode(planted, f"episode.{HOSTILE}")
    assert decoding.times.tolist() == list(range(8)) and decoding.metric == "balanced accuracy"
    assert (decoding.score[3:] == 1).all() and (decoding.score[:3] < 0.68).all()
    assert decoding.shuffled.mean() == pytest.approx(0.5, abs=0.07)
    speed = shoal.decode(planted, "info.both[1]")
    assert speed.score.min() > 0.99 and speed.shuffled.max() < 0.1 and speed.weights[4].argmax() == 1


def test_components_tuning_and_events(planted):
    components = shoal.principal_components(planted)
    assert abs(components.loadings).argmax(1).tolist() == [0, 1, 2]
    assert np.isnan(components.trajectories[0, 6:]).all() and np.isfinite(components.trajectories[0, :6]).all()
    tuning = shoal.tuning(planted, "info.both[1]")
    assert tuning.selectivity[1] > 0.9 > 0.1 > tuning.selectivity[[0, 2, 3]].max()
    np.testing.assert_allclose(tuning.mean[:, 1], tuning.levels, atol=0.02)
    average = shoal.event_average(planted, window=1)
    np.testing.assert_allclose(average.mean[:, 2], [0, 0, 1], atol=0.02)
    assert average.counts.tolist() == [80] * 3


@pytest.mark.slow
def test_the_page_renders_in_a_browser_and_names_stay_text(planted, tmp_path):
    shoal.inspect(planted, tmp_path / "a.html", decode=f"episode.{HOSTILE}", export=tmp_path / "figures")
    title, text, widths = in_browser(tmp_path / "a.html", tmp_path)
    assert title == f"{HOSTILE} on x" and f"Decoding episode.{HOSTILE}" in text
    assert len(widths) == 6 and min(widths) > 500
    assert len(list(tmp_path.glob("figures/*.pdf"))) == len(list(tmp_path.glob("figures/*.csv"))) == 6


@pytest.mark.parametrize(
    ("variable", "message"), [("info.bot", "Did you mean 'info.both'"), ("info.both[2]", "out of range")]
)
def test_an_unknown_variable_exits_2(planted, variable, message, tmp_path, capsys):
    assert main(["inspect", str(planted), "--decode", variable, "--out", str(tmp_path / "a.html")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "a.html").exists()


def test_the_page_leads_with_what_is_encoded_and_exports_levels_as_text(planted, tmp_path):
    arguments = ["inspect", str(planted), "--decode", "episode.formula", "--export"]
    assert main([*arguments, str(tmp_path), "--out", str(tmp_path / "a.html")]) == 0
    rows = list(csv.DictReader((tmp_path / "findings.csv").read_text().splitlines()))
    found = {(row["variable"], row["unit"]) for row in rows if float(row["p_value"]) < 0.05}
    # Unit 2 fires one step after the only reward, and so never with it: a real dependence.
    assert found == {("episode.formula", "0"), (f"episode.{HOSTILE}", "0"), ("info.both[1]", "1"), ("reward", "2")}
    assert re.search("<h2>(.*)</h2>", (tmp_path / "a.html").read_text())[1] == "Findings"
    rows = list(csv.DictReader((tmp_path / "tuning.csv").read_text().splitlines()))
    assert [row["level"] for row in rows] == ["'-2+3", "'=SUM(1)"] and float(rows[1]["unit_0"]) < -2


@pytest.mark.slow
def test_the_variables_to_screen_can_be_chosen(planted, tmp_path):
    arguments = ["inspect", str(planted), "--decode", "episode.formula", "--export"]
    chosen = ["--variable", "reward:lag=1", "--variable", "info.both[0]"]
    assert main([*arguments, str(tmp_path / "b"), "--out", str(tmp_path / "b.html"), *chosen]) == 0
    rows = list(csv.DictReader((tmp_path / "b/findings.csv").read_text().splitlines()))
    assert [row["variable"] for row in rows[::4]] == ["reward (lag 1)", "episode.formula"]
    assert "the same in all episodes of like length" in (tmp_path / "b.html").read_text()
