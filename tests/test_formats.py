"""Files written by a release must open, whole, in every later one.

`fixtures/v1` holds a run of each family on gymnax, and a recording. Never regenerate them: add `v2` beside them.
"""

import shutil

import numpy as np
import pytest
import xarray
from support import TESTS, lines, stored

import shoal

RUNS = sorted(path.parent for path in TESTS.glob("fixtures/v*/*/run.json"))
RECORDINGS = sorted(TESTS.glob("fixtures/v*/*.h5"))


def test_every_family_has_a_fixture():
    assert {run.name for run in RUNS} >= {"rec_ppo", "sac", "td3", "r2d2", "es", "openes", "erl_es"} and RECORDINGS


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_a_stored_run_scores_as_it_did_and_resumes(run, tmp_path):
    copy, log = shutil.copytree(run, tmp_path / "run"), lines(run)
    assert shoal.evaluate(copy)["return"] == pytest.approx(log[-1]["eval/return"], rel=1e-3)
    assert shoal.load(copy, "best").step in [line["step"] for line in log]
    shoal.resume(copy, {"steps": log[-1]["step"] + 1})
    assert lines(copy)[:-1] == log
    assert stored(copy, "state")["iteration"] == stored(run, "state")["iteration"] + 1


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_recording_opens_and_replays(path, tmp_path):
    replayed = shoal.record(path.with_suffix(""), tmp_path / "a.h5", replay=path)
    np.testing.assert_allclose(xarray.open_dataset(replayed).hidden, xarray.open_dataset(path).hidden, atol=1e-4)
    assert shoal.principal_components(path, 2).trajectories.shape == (3, 5, 2)
