"""Each seed ends by itself, for whatever reason `has_ended` gives."""

import pytest
from support import PLUMBING, lines, train

import shoal
from shoal.runs import budget, loop


@pytest.mark.slow
def test_a_seed_that_ends_early_leaves_the_others_to_train_as_they_would_have(tmp_path, monkeypatch, capsys):
    algorithm, env, _ = PLUMBING
    settings = "steps=64 eval.every=16 num_seeds=2"
    whole = train(algorithm, env, settings, tmp_path / "whole")

    def has_ended(config, standing, by_budget=budget.has_ended):
        scored = "return" in standing and standing["step"] == 32
        return by_budget(config, standing) or (scored and (config.seed == 0 or config.num_seeds > 1))

    monkeypatch.setattr(budget, "has_ended", has_ended)
    monkeypatch.setattr(loop, "has_ended", has_ended)
    early = train(algorithm, env, settings, tmp_path / "early")
    assert [seed["step"] for seed in early.summary["final"]["seeds"]] == [32, 64]
    assert lines(early.seeds[0].path) == lines(whole.seeds[0].path)[:2]
    assert lines(early.seeds[1].path) == lines(whole.seeds[1].path)

    shoal.resume(early.path)
    assert "already complete" in capsys.readouterr().err
