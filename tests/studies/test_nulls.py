"""Planted effects are found, the sums equal plain refits, and what has no null has no p-value."""

import dataclasses
import pickle

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import KFold, cross_val_predict
from studies.simulated import recording, walks
from support import TESTS

import shoal
from shoal.studies.activity import encoding, linear, nulls
from shoal.studies.activity.variables import Activity, Values


@pytest.mark.parametrize("sign", [1, -1])
def test_a_number_that_is_mostly_zero_keeps_its_other_values_apart(sign):
    rng = np.random.default_rng(0)
    x = sign * rng.choice([0, 0.5, 1], (12, 50), p=[0.92, 0.04, 0.04])
    activity = Activity(x[..., None] + rng.normal(0, 0.01, (12, 50, 1)), np.ones(x.shape, bool))
    tuning = encoding.tuning_of(activity, Values("x", x, "number", None))
    assert sorted(abs(tuning.levels)) == pytest.approx([0, abs(x[x != 0]).mean()]) and tuning.p_value < 0.01


def test_a_response_to_the_event_that_ends_unequal_episodes_is_found():
    rng = np.random.default_rng(0)
    time, last = np.arange(30), rng.integers(10, 30, (30, 1))
    hidden = rng.normal(size=(30, 30, 2)) + (time == last)[..., None] * [5, 0]
    average = encoding.event_average_of(
        Activity(hidden, time <= last), Values("", 1.0 * (time == last), "category", None)
    )
    assert (average.p_value < 0.05).tolist() == [True, False]


def test_a_unit_that_follows_a_variable_within_a_window_is_found(tmp_path):
    rng = np.random.default_rng(0)
    x, hidden, since = walks(rng, 40, 60), walks(rng, 40, 60, 32), np.arange(60) - rng.integers(50, size=(40, 1))
    hidden[..., 7] = x + 0.5 * hidden[..., 7]
    path = recording(tmp_path / "a.h5", hidden, x=np.where((since >= 0) & (since < 10), x, np.nan))
    assert np.flatnonzero(shoal.tuning(path, "info.x").p_value < 0.01).tolist() == [7]


def test_blocks_hold_each_episode_once_and_only_steps_that_all_their_episodes_have():
    valid = np.random.default_rng(0).random((50, 20)) < 0.4
    blocks = nulls.exchangeable_steps(valid)
    members = np.concatenate([episodes.ravel() for episodes, _ in blocks])
    assert len(members) == len(set(members)) > 45
    for episodes, times in blocks:
        assert valid[episodes, times].all() and (times == np.flatnonzero(valid[episodes.ravel()].all(0))).all()


@pytest.mark.parametrize(
    ("x", "why"),
    [
        (np.where(np.eye(12), np.arange(12.0), np.nan), "no two episodes have it at the same step"),
        (np.pad([[1.0]], [(3, 8), (5, 6)]), "too few episodes differ"),
    ],
)
def test_a_variable_that_too_few_episodes_can_exchange_has_no_p_value(x, why, tmp_path):
    path = recording(tmp_path / "a.h5", walks(np.random.default_rng(0), 12, 12, 2), x=x)
    with pytest.warns(UserWarning, match=why):
        assert np.isnan(shoal.tuning(path, "info.x").p_value).all()


def test_one_unit_among_many_is_found_in_ten_episodes(tmp_path):
    rng = np.random.default_rng(0)
    x, hidden = walks(rng, 10, 40), walks(rng, 10, 40, 128)
    hidden[..., 7], hidden[..., 8] = np.cos(x / 4) + 0.1 * rng.normal(size=x.shape), 0.7
    tuning = shoal.tuning(recording(tmp_path / "a.h5", hidden, x=x), "info.x")
    assert np.flatnonzero(tuning.p_value < 0.05).tolist() == [7] and tuning.p_value[8] == 1
    assert tuning.null.shape == (999, 128) and (tuning.p_value >= tuning.p_uncorrected).all()
    assert tuning.mean.shape == (len(tuning.levels), len(tuning.selectivity))
    fields = dataclasses.asdict(pickle.loads(pickle.dumps(tuning)))
    assert fields.keys() == {"levels", "mean", "selectivity", "p_value", "p_uncorrected", "effect", "null"}
    assert (fields["p_value"] == tuning.p_value).all()


def test_episodes_that_were_recorded_by_condition_are_exchanged_across_it(tmp_path):
    cue = np.repeat([0, 1], 20)
    hidden = np.random.default_rng(0).normal(size=(40, 3, 2)) + cue[:, None, None] * [3, 0]
    path = recording(tmp_path / "a.h5", hidden, cue=cue)
    assert (shoal.tuning(path, "info.cue").p_value < 0.05).tolist() == [True, False]
    assert (shoal.decode(path, "info.cue").p_value == 1 / 200).all()


def residual(rows, *columns):
    design = np.column_stack([np.ones(len(rows)), *columns])
    return rows - design @ np.linalg.lstsq(design, rows)[0]


def test_each_draw_of_the_null_equals_refits_by_least_squares():
    rng = np.random.default_rng(0)
    hidden, others, valid = walks(rng, 12, 9, 3), walks(rng, 12, 9, 2), np.ones((12, 9), bool)
    tested = others[..., :1] + walks(rng, 12, 9, 2)
    terms = [linear.Term("", 2, table.__getitem__) for table in (tested, others)]
    effects = linear.exchanged_shares(hidden, terms, valid, 5)[:, 0]
    (steps,) = nulls.exchangeable_steps(valid)
    rows, others, times = hidden[steps].reshape(-1, 3), others[steps].reshape(-1, 2), np.tile(np.eye(9), (12, 1))
    tested = tested[steps].reshape(-1, 2)
    new = residual(tested, others, times).reshape(12, 9, 2)

    def gain(columns):
        return residual(rows, others, times).var(0) - residual(rows, others, times, columns.reshape(-1, 2)).var(0)

    exchanged = [gain(new[np.argsort(order)]) for order in nulls.orders(np.random.default_rng(1), 5, 12)]
    signs = np.vstack([np.ones(12), np.random.default_rng(2).choice([-1, 1], (6, 12))[1:]])
    flipped = [gain(new * each[:, None, None]) for each in signs]
    np.testing.assert_allclose(effects, np.maximum(exchanged, flipped) / rows.var(0), atol=1e-7)
    gained = residual(rows, others).var(0) - residual(rows, others, tested).var(0)
    np.testing.assert_allclose(linear.shares(hidden, terms, valid)[0][0], gained / rows.var(0), atol=1e-7)


def test_regression_tells_a_cause_from_its_companion_where_tuning_cannot(tmp_path):
    rng = np.random.default_rng(0)
    cause, heading = rng.uniform(-2, 2, (2, 30, 20))
    hidden = np.stack([cause**2, np.cos(3 * heading - 1), 0 * cause], -1) + rng.normal(0, 0.1, (30, 20, 3))
    companion = cause + rng.normal(0, 0.3, cause.shape)
    path = recording(tmp_path / "a.h5", hidden, cause=cause, companion=companion, heading=3 * heading)
    assert shoal.tuning(path, "info.companion").p_value[0] < 0.01
    result = shoal.regress(path, ["info.cause", "info.companion", "info.heading:angle"])
    assert np.argwhere(result.p_value < 0.05).tolist() == [[0, 0], [2, 1]]
    np.testing.assert_allclose(result.explained[:2], 1 - 0.01 / hidden.var((0, 1))[:2], atol=0.004)
    with pytest.warns(UserWarning, match="the other variables determine it"):
        twice = shoal.regress(path, ["info.cause", "info.cause", "info.heading:angle"])
    assert np.isnan(twice.p_value[:2]).all() and twice.p_value[2, 1] < 0.01 and not twice.unique[:2].any()


def test_decoding_two_classes_equals_scikit_learns_classifier(tmp_path):
    rng = np.random.default_rng(0)
    cue = rng.random(40) < 0.3
    hidden = rng.normal(size=(40, 1, 5)) + cue[:, None, None]
    model, folds = RidgeClassifierCV(np.logspace(-3, 3, 7)), KFold(5, shuffle=True, random_state=0)
    expected = balanced_accuracy_score(cue, cross_val_predict(model, hidden[:, 0], cue, cv=folds))
    assert shoal.decode(recording(tmp_path / "a.h5", hidden, cue=cue), "info.cue").score == pytest.approx([expected])


@pytest.mark.parametrize("distinct", [8, 12])
@pytest.mark.filterwarnings("ignore:.*identical activity count once")
def test_copies_of_an_episode_add_no_evidence(distinct, tmp_path):
    rng = np.random.default_rng(0)
    hidden, x = rng.normal(size=(distinct, 2, 16)), rng.normal(size=(distinct, 2))

    def results(copies):
        tables = [np.repeat(each, copies, 0) for each in (hidden, x, x > 0, hidden[::-1])]
        path = recording(tmp_path / f"{copies}.h5", tables[0], x=tables[1], event=tables[2])
        other = recording(tmp_path / f"other-{copies}.h5", tables[3])
        decoding = shoal.decode(path, "info.x", permutations=19)
        assert decoding.distinct_episodes == distinct
        tests = shoal.tuning(path, "info.x"), shoal.event_average(path, "info.event", 0), decoding
        tests += shoal.regress(path, ["info.event"]), shoal.similarity([path, other])
        return [decoding.score, *(each.p_value for each in tests)]

    for once, repeated in zip(results(1), results(5), strict=True):
        np.testing.assert_allclose(repeated, once)
        assert np.isnan(repeated).all() == (distinct < 10)


def test_a_cue_without_noise_is_decoded_once_it_is_held_but_has_no_p_value(tmp_path):
    cue = np.arange(20) % 2
    path = recording(tmp_path / "a.h5", cue[:, None, None] * np.array([[0.0], [1.0]]), cue=cue)
    with pytest.warns(UserWarning, match="it has 2. Episodes of identical activity count once"):
        decoding = shoal.decode(path, "info.cue", permutations=3)
    assert decoding.score[0] <= 0.5 and decoding.score[1] == 1 and np.isnan(decoding.p_value).all()


@pytest.mark.parametrize("analysis", [shoal.tuning, shoal.decode, shoal.event_average, shoal.regress])
@pytest.mark.parametrize(
    ("episodes", "variable", "why"),
    [
        (9, "x", "needs 10 episodes, and it has 9"),
        (10, "nought", "constant"),
        (10, "time", "same in all|constant across"),
    ],
)
def test_without_a_null_the_p_value_is_nan_and_a_warning_says_why(analysis, episodes, variable, why, tmp_path):
    rng = np.random.default_rng(0)
    x, time = rng.integers(2, size=(episodes, 4)), np.tile(np.arange(4), (episodes, 1))
    path = recording(tmp_path / "a.h5", walks(rng, episodes, 4, 2), x=x, nought=0 * x, time=time)
    with pytest.warns(UserWarning, match=why):
        result = analysis(path, [f"info.{variable}"] if analysis is shoal.regress else f"info.{variable}")
    assert result.p_value.size and np.isnan(result.p_value).all()


def test_similarity_is_linear_cka_on_the_same_stimuli(tmp_path):
    rng = np.random.default_rng(0)
    stimuli, course = walks(rng, 12, 10, 3), 3 * walks(rng, 1, 10, 5)
    first = np.tanh(stimuli @ rng.normal(size=(3, 6)))
    tables = [first, 5 * first @ np.linalg.qr(rng.normal(size=(6, 6)))[0] + 2, course + walks(rng, 12, 10, 5)]
    paths = [recording(tmp_path / f"{at}.h5", table, observation=stimuli) for at, table in enumerate(tables)]
    result = shoal.similarity(paths)
    centring = np.eye(120) - 1 / 120
    kernels = [(centring @ (rows := table.reshape(120, -1)) @ rows.T @ centring).ravel() for table in tables]
    np.testing.assert_allclose(result.cka, np.corrcoef(kernels), atol=1e-9)
    assert result.cka[0, 1] == pytest.approx(1) and result.p_value[0, 1] < 0.01 and result.p_value[0, 2] > 0.05
    with pytest.raises(shoal.UsageError, match="different stimuli"):
        shoal.similarity([paths[0], recording(tmp_path / "other.h5", first, observation=stimuli + 1)])


@pytest.mark.filterwarnings("ignore:.*has no p-value")
@pytest.mark.parametrize("path", sorted(TESTS.glob("fixtures/v1/*.h5")), ids=lambda path: path.name)
def test_recordings_of_format_1_work_in_every_analysis(path):
    def doubled(data):
        return 2 * data["hidden"].isel(unit=0)

    assert shoal.regress(path, [doubled]).explained[0] == pytest.approx(1)
    assert shoal.tuning(path, doubled).selectivity[0] > 0.5
    assert shoal.similarity([path, path]).cka[0, 1] == pytest.approx(1)
    assert np.isnan(shoal.decode(path, doubled).p_value) and shoal.event_average(path, doubled).counts.any()
