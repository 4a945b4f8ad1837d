"""What is made to be shared names no folder of the user's machine."""

from pathlib import Path

import pytest
from support import TESTS

import shoal
from shoal.support.sharing import without_paths


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/ada/lab/maze.py:Maze", "maze.py:Maze"),
        ("/home/Ada King/my lab/maze.py:Maze", "maze.py:Maze"),
        ("ppo on /home/ada/maze.py:Maze init.run=/scratch/ada/first/", "ppo on maze.py:Maze init.run=first"),
        ("env.maps=[/data/ada/a.txt,'/data/ada/b.txt']", "env.maps=[a.txt,'b.txt']"),
        ("It failed (/home/ada/maze.py, line 3).", "It failed (maze.py, line 3)."),
        ("/home/ada/search/trial-3/seed-1 is unfinished.", "search/trial-3/seed-1 is unfinished."),
        ("~ada/lab/first and file:///home/ada/a.xml", "first and file://a.xml"),
        (f"Saved in {Path.home()}", "Saved in ~"),
    ],
)
def test_a_path_is_cut_to_its_last_name(text, shown):
    assert without_paths(text) == shown


@pytest.mark.parametrize("text", ["gymnax/CartPole-v1", "eval/return", "runs/a/b", "1 / 2", "https://a.org/b/c", "/"])
def test_other_slashes_stay(text):
    assert without_paths(text) == text


def test_settings_are_searched_at_any_depth_and_a_folder_may_have_spaces(tmp_path):
    (folder := tmp_path / "Ada King, 2nd/my lab").mkdir(parents=True)
    settings = {"env.maps": {"easy": (folder / "a.txt", 3)}, "label": f"from {folder}/first on suite/b", "lr": None}
    assert without_paths(settings) == {"env.maps": {"easy": ["a.txt", 3]}, "label": "from first on suite/b", "lr": None}


@pytest.mark.slow
def test_a_report_and_its_exports_name_no_folder(copy_of, tmp_path):
    """The run's algorithm and its environment are both files."""
    for name in ("runs/a", "runs/repeated"):
        copy_of(name=name)
    shoal.report(tmp_path / "runs", tmp_path / "out/a.html", export=tmp_path / "out", marl_eval=tmp_path / "out/a.json")
    texts = [path.read_text("utf-8") for path in (tmp_path / "out").iterdir() if path.suffix != ".pdf"]
    assert any("toys.py:Cue" in text for text in texts)
    assert not [text for text in texts if str(TESTS) in text or str(tmp_path) in text]
