"""The shipped settings solve a small task for each family. `make marks` trains the other rows of marks.yaml."""

import pytest
import yaml
from support import TESTS, train, words

import shoal

ROWS = yaml.safe_load((TESTS.parent / "benchmarks/marks.yaml").read_text())


@pytest.mark.optimised
@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.get("tested")])
def test_the_shipped_settings_reach_the_mark(name, tmp_path, capsys):
    algorithm, env, settings = ROWS[name]["train"].split(maxsplit=2)
    result = train(algorithm, env, f"{settings} eval.every=1e7 eval.episodes=128", tmp_path)
    assert result.summary["final"]["return"] >= ROWS[name]["mark"] and "Warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_every_row_asks_for_a_run_that_can_be_made(monkeypatch):
    monkeypatch.chdir(TESTS.parent)
    for row in ROWS.values():
        algorithm, env, settings = row["train"].split(maxsplit=2)
        assert shoal.make_algorithm(algorithm, env, words(settings)).config.steps
