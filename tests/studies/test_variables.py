"""Derived variables, angles, categories and lags."""

import h5py
import numpy as np
import pytest
from studies.simulated import recording

import shoal
from shoal.studies.activity.variables import read_values

RNG = np.random.default_rng(0)
X, HEADING = RNG.normal(size=(30, 8)), RNG.uniform(0, 4 * np.pi, (30, 8))
OWN = RNG.normal(size=(30, 8, 2))
LENGTHS = 6 + np.arange(30) % 3
REAL = np.arange(8) < LENGTHS[:, None]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Agent 0's units hold the last step's x, and the heading's cosine and sine. Agent 1's are noise."""
    hidden = RNG.normal(0, 0.01, (30, 8, 2, 3))
    hidden[:, :, 0] += np.stack([np.roll(X, 1, 1), np.cos(HEADING), np.sin(HEADING)], -1)
    side = np.where(X[:, 0] > 0, "left", "right")
    return recording(tmp_path_factory.mktemp("a") / "a.h5", hidden, LENGTHS, x=X, heading=HEADING, own=OWN, side=side)


def test_a_lag_reads_within_its_own_episode(path):
    past, future = (read_values(path, f"info.x:lag={lag}").table for lag in (1, -2))
    np.testing.assert_array_equal(past[0, :6], [np.nan, *X[0, :5]])
    np.testing.assert_array_equal(future[0], [*X[0, 2:6], *[np.nan] * 4])
    assert shoal.tuning(path, shoal.Variable("info.x", lag=1)).selectivity[0] > 0.9
    assert shoal.tuning(path, "info.x").selectivity[0] < 0.15


def test_an_angle_wraps(path):
    tuning = shoal.tuning(path, "info.heading:angle", bins=12)
    np.testing.assert_allclose(tuning.levels, np.radians(np.arange(-165, 180, 30)), atol=0.15)
    np.testing.assert_allclose(tuning.mean[:, 1], np.cos(tuning.levels), atol=0.03)
    decoding = shoal.decode(path, "info.heading:angle", permutations=39)
    assert decoding.score.min() > 0.99 and abs(decoding.shuffled).max() < 0.35


def test_an_angle_in_degrees_is_converted_if_its_units_say_so_and_else_refused(tmp_path):
    path = recording(tmp_path / "a.h5", OWN, heading=np.degrees(HEADING) % 360)
    with pytest.raises(shoal.UsageError, match="looks like degrees"):
        shoal.tuning(path, "info.heading:angle")
    for units, expected in (("degrees", HEADING % (2 * np.pi)), ("rad", np.degrees(HEADING) % 360)):
        with h5py.File(path, "r+") as file:
            file["info.heading"].attrs["units"] = units
        np.testing.assert_allclose(read_values(path, "info.heading:angle").table, expected)


def test_a_kind_overrules_the_guess(path):
    def quadrant(data):
        return data["info.heading"] % (2 * np.pi) // (np.pi / 2)

    assert shoal.decode(path, shoal.Variable(quadrant, "number"), permutations=1).metric == "R²"
    halves = shoal.Variable(lambda data: quadrant(data) / 2, "category")
    assert shoal.tuning(path, halves).levels.tolist() == [0, 0.5, 1, 1.5]
    assert np.median(shoal.decode(path, halves, permutations=1).score) > 2 * 0.25


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda data: data["info.x"] > 0, X > 0),
        (lambda data: data["info.x"].values, X),
        (lambda data: data["info.own"].transpose("agent", "time", "episode"), OWN[..., 1]),
        (lambda data: data["info.own"].values, OWN[..., 1]),
        (lambda data: data["info.own"].isel(agent=0) - data["info.own"], OWN[..., 0] - OWN[..., 1]),
        (lambda data: data["info.x"].isel(time=0), X[:, :1]),
        (lambda data: data["time"], np.arange(8)),
        (lambda data: data["info.side"], np.where(X[:, :1] > 0, 1, 2)),
    ],
)
def test_a_function_of_the_recording_is_a_variable(path, function, expected):
    np.testing.assert_array_equal(read_values(path, function, agent=1).table, np.where(REAL, expected, np.nan))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda data: data.sortby("length")["info.x"], X),
        (lambda data: data["info.x"].isel(time=slice(None, None, -1)), X),
        (lambda data: data["info.own"].sortby("agent", ascending=False), OWN[..., 1]),
        (lambda data: data["info.side"].sortby(data["length"]), np.where(X[:, :1] > 0, 1, 2)),
        (lambda data: data["info.x"].diff("time"), np.diff(X, prepend=np.nan)),
        (
            lambda data: data["info.x"].sel(episode=data["length"] > 6) > 0,
            np.where(LENGTHS[:, None] > 6, X > 0, np.nan),
        ),
        (lambda data: data["info.x"].to_series().sort_values(), X),
        (lambda data: data["info.x"].to_pandas().sort_values(0), X),
        (lambda data: data["info.x"].drop_vars(["episode", "time"]), X),
    ],
)
def test_a_derived_variable_is_matched_by_its_coordinates(path, function, expected):
    np.testing.assert_array_equal(read_values(path, function, agent=1).table, np.where(REAL, expected, np.nan))


def test_a_function_is_named_by_its_file(path, tmp_path):
    (tmp_path / "mine.py").write_text("def angle(data):\n    return -data['info.x']\n")
    plain, lagged = (read_values(path, f"{tmp_path}/mine.py:angle{options}") for options in ("", ":angle:lag=1"))
    assert (plain.label, plain.kind, plain.table[0, 0]) == ("angle", "number", -X[0, 0])
    assert (lagged.label, lagged.kind, lagged.table[0, 1]) == ("angle (lag 1)", "angle", -X[0, 0])


def test_a_variable_is_averaged_around_a_derived_event(path):
    average = shoal.event_average(path, lambda data: data["info.x"] > 1, window=1, of="info.x")
    onsets = [(e, t) for e, t in np.argwhere(REAL & (X > 1)) if t == 0 or X[e, t - 1] <= 1]
    for index, lag in enumerate((-1, 0, 1)):
        around = [X[e, t + lag] for e, t in onsets if 0 <= t + lag < LENGTHS[e]]
        assert (average.counts[index], average.mean[index, 0]) == (len(around), pytest.approx(np.mean(around)))
    assert average.p_value < 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: shoal.tuning(path, lambda data: data["hidden"]), "several values along unit"),
        (lambda path: shoal.tuning(path, lambda data: data["info.x"][[0] * 30]), "matched .* along episode"),
        (lambda path: shoal.tuning(path, lambda data: data["info.x"].assign_coords(time=X[0])), "along time"),
        (lambda path: shoal.tuning(path, lambda data: X.T), r"shape \(8, 30\)"),
        (lambda path: shoal.tuning(path, lambda data: data["nothing"]), "failed with KeyError"),
        (lambda path: shoal.tuning(path, "info.side:angle"), "is text"),
        (lambda path: shoal.tuning(path, "info.x:lag=8"), "no value at any recorded step"),
        (lambda path: shoal.tuning(path, X), "a name or a function"),
        (lambda path: shoal.tuning(path, "info.x", bins=0), "bins must be"),
        (lambda path: shoal.decode(path, "info.x", permutations=0), "permutations must be"),
        (lambda path: shoal.event_average(path, "info.x", -1), "window must be"),
        (lambda path: shoal.event_average(path, "info.x", of="info.heading:angle"), "no plain mean"),
        (lambda path: shoal.regress(path, "info.x"), "Give a list"),
        (lambda path: shoal.similarity(path), "two or more"),
        (lambda path: shoal.Variable("info.x", "angel"), "Did you mean 'angle'"),
        (lambda path: shoal.Variable("info.x", lag=0.5), "whole number"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(path, call, message):
    with pytest.raises(shoal.UsageError, match=message):
        call(path)
