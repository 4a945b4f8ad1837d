"""Files written by a release must open, whole, in every later one.

`fixtures/vN` holds runs in format N, and files that their release wrote from them.
A `data.path` there is relative to that folder. Never regenerate them: add the next version beside them.
`NAME.resumed.npz` holds each seed's last line and weights, after the release that wrote NAME resumed it for one update.
"""

import json
import shutil

import jax
import numpy as np
import pytest
import xarray
from support import PLUMBING, TESTS, lines, stored, train
from trivial import Trivial

import shoal
from shoal.settings.catalogue import presets
from shoal.setup.requests import algorithm_class
from shoal.storage.run import RunFolder

RUNS = sorted(path.parent for path in TESTS.glob("fixtures/v*/*/run.json"))
QUICK = ("es",)
ROUNDING = {"pqn": 2e-5, "sable": 2e-5}
"""Normalising a few values magnifies rounding: on other processors their own release misses by about 8e-6."""
RECORDINGS = sorted(TESTS.glob("fixtures/v*/*.h5"))


def test_every_algorithm_has_a_fixture():
    names = {RunFolder(run).settings()["algorithm"] for run in RUNS} & presets().keys()
    assert set(map(algorithm_class, names)) == set(map(algorithm_class, presets())) and RECORDINGS


def seeds(run):
    return sorted(run.glob("seed-*")) or [run]


def numbers(run):
    found = {}
    for index, seed in enumerate(seeds(run)):
        found |= {f"{index} {name}": value for name, value in lines(seed)[-1].items()}
        for path, leaf in jax.tree.leaves_with_path(shoal.load(seed).params):
            found[f"{index} weights {jax.tree_util.keystr(path, simple=True, separator='.')}"] = leaf
    return found


@pytest.mark.parametrize(
    "run",
    [pytest.param(run, marks=[] if run.name in QUICK else pytest.mark.slow) for run in RUNS],
    ids=lambda run: f"{run.parent.name}-{run.name}",
)
def test_a_stored_run_scores_as_it_did_and_resumes_to_its_pinned_numbers(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for seed in seeds(copy):
        log = lines(seed)
        assert shoal.evaluate(seed)["return"] == pytest.approx(log[-1]["eval/return"], rel=1e-3)
        assert shoal.load(seed, "best").step in [line["step"] for line in log]
    data = RunFolder(run).settings().get("data.path")
    shoal.resume(copy, {"steps": log[-1]["step"] + 1} | ({"data.path": str(run.parent / data)} if data else {}))
    for before, after in zip(seeds(run), seeds(copy), strict=True):
        assert lines(after)[:-1] == lines(before)
        assert stored(after, "state")["iteration"] == stored(before, "state")["iteration"] + 1
    found = numbers(copy)
    for name, pinned in np.load(run.with_suffix(".resumed.npz")).items():
        if not name.endswith("train/qd_score"):  # It was of the episodes that picked the elites, and is of fresh ones.
            np.testing.assert_allclose(found[name], pinned, rtol=1e-4, atol=ROUNDING.get(run.name, 1e-6), err_msg=name)


class Copied(Trivial):
    """Like a copy of ppo.py, it has the fields by which a migration knows PPO, and none that came later."""

    class Settings(Trivial.Settings):
        gae_lambda: float = 0.95
        scale_returns: bool = True


def test_a_stored_run_of_a_copied_algorithm_is_not_given_the_built_ins_later_settings(tmp_path):
    name = f"{TESTS / 'test_formats.py'}:Copied"
    train(name, *PLUMBING[1:], tmp_path)
    description = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(description | {"format_version": 2}))

    assert train(name, *PLUMBING[1:], tmp_path, resume=True).summary["final"]["step"] == 32
    assert shoal.resume(tmp_path, {"steps": 48}).summary["final"]["step"] == 48


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_recording_opens_and_replays(path, tmp_path):
    replayed = shoal.record(path.with_suffix(""), tmp_path / "a.h5", replay=path)
    hidden = xarray.open_dataset(path).hidden
    np.testing.assert_allclose(xarray.open_dataset(replayed).hidden, hidden, atol=1e-4)
    assert shoal.principal_components(path, 2).trajectories.shape == (*hidden.shape[:2], 2)


def test_a_stored_policys_file_scores_as_its_run_did():
    path = TESTS / "fixtures/v3/rec_ppo.shoal"
    assert shoal.evaluate(path)["return"] == pytest.approx(lines(path.with_suffix(""))[-1]["eval/return"], rel=1e-3)


@pytest.mark.slow
def test_a_stored_grid_trains_its_unbegun_trial_with_the_defaults_that_it_began_with(tmp_path):
    """It is `dqn` on a MultiDiscrete observation. `grid-v1.resumed.npz` is how its release ended the second trial."""
    copy = shutil.copytree(TESTS / "fixtures/grid-v1", tmp_path / "grid")
    assert [trial["status"] for trial in shoal.resume(copy).trials] == ["done", "done"]
    found = numbers(copy / "trial-1")
    for name, pinned in np.load(TESTS / "fixtures/grid-v1.resumed.npz").items():
        np.testing.assert_allclose(found[name], pinned, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sweep-v1", "sweep-v2"])
def test_a_stored_sweep_reports_and_resumes_to_its_pinned_numbers(name, tmp_path):
    """It is a population that was stopped half way. `NAME.resumed.csv` is how its release ended it."""
    copy = shutil.copytree(TESTS / "fixtures" / name, tmp_path / "sweep")
    assert shoal.report(copy, tmp_path / "a.html").tables["Who copied whom"]
    shoal.resume(copy)
    assert (copy / "trials.csv").read_text() == (TESTS / f"fixtures/{name}.resumed.csv").read_text()
