"""Chance is called a finding about 5% of the time, planted effects are found, and the sums equal plain refits."""

import pickle

import numpy as np
import pytest
from analysis.simulated import recording, walks
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import KFold, cross_val_predict
from support import TESTS

import shoal
from shoal.analysis.activity import decoding, encoding, linear, nulls
from shoal.analysis.activity.variables import Activity, Values


def independent(seed, episodes=20, steps=30, units=4, ragged=False):
    """Slow units and a slow variable, which share only a drift."""
    rng, drift = np.random.default_rng(seed), 0.2 * np.arange(steps)
    present = np.arange(steps) < rng.integers(3 if ragged else steps, steps + 1, (episodes, 1))
    values = Values("x", walks(rng, episodes, steps) + drift, "number", None)
    return Activity(walks(rng, episodes, steps, units) + drift[:, None], present), values


@pytest.mark.parametrize(("episodes", "ragged"), [(10, False), (10, True), (45, True)])
def test_slow_units_are_called_tuned_to_an_independent_slow_variable_as_often_as_chance(episodes, ragged):
    results = [encoding.tuning_of(*independent(seed, episodes, ragged=ragged), permutations=199) for seed in range(200)]
    assert 0.02 <= np.mean([each.p_uncorrected <= 0.05 for each in results]) <= 0.08
    assert 0.01 <= np.mean([each.p_value.min() <= 0.05 for each in results]) <= 0.09
    assert np.median([each.selectivity.max() for each in results]) > 0.1  # What would pass for tuning.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["number", "category", "angle"])
def test_an_independent_slow_variable_is_decoded_as_often_as_chance(kind):
    results = []
    for seed in range(200):
        activity, values = independent(seed, 30, steps=3)
        activity.present[:, 0] = activity.present[:7, 2] = False
        table = np.floor(values.table) % 3 if kind == "category" else values.table
        results.append(decoding.decoding_of(activity, values._replace(kind=kind, table=table), 99))
    assert 0.02 <= np.mean(np.concatenate([each.p_uncorrected for each in results]) <= 0.05) <= 0.08
    assert np.mean([each.p_value.min() <= 0.05 for each in results]) <= 0.09


def test_a_variable_earns_nothing_by_going_with_the_one_that_is_encoded():
    passed = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        cause, real = walks(rng, 12, 30), np.ones((12, 30), bool)
        tables = {"cause": cause, "companion": cause + 0.3 * walks(rng, 12, 30)}
        terms = [encoding._smooth(Values(name, table, "number", None), real) for name, table in tables.items()]
        effects = linear.exchanged_shares(3 * cause[..., None] + walks(rng, 12, 30, 4), terms, real, 99)
        passed.append(nulls.p_values(effects)[1][1] <= 0.05)
    assert 0.02 <= np.mean(passed) <= 0.08


def drifting(rng, slow, *shape):
    noise = walks(rng, 20, 30, *shape) if slow else rng.normal(size=(20, 30, *shape))
    return noise + 0.3 * np.arange(30).reshape(-1, *[1] * len(shape))


@pytest.mark.slow
@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("gaps", ["none", "window", "scattered"])
def test_a_drift_that_all_share_is_no_finding_beside_another_variable_or_through_gaps(gaps, slow):
    passed, time = [], np.arange(30)
    for seed in range(200):
        rng = np.random.default_rng(seed)
        since = time - rng.integers(22, size=(20, 1))
        real = {"none": since < 30, "window": (since >= 0) & (since < 8), "scattered": rng.random((20, 30)) < 0.3}[gaps]
        x, cause = (Values("", drifting(rng, slow), "number", None) for _ in range(2))
        hidden, terms = drifting(rng, slow, 4), [encoding._smooth(each, real) for each in (x, cause)]
        alone = encoding.tuning_of(Activity(hidden, real), x, permutations=99).p_uncorrected
        beside = nulls.p_values(linear.exchanged_shares(hidden + cause.table[..., None], terms, real, 99))[1]
        passed.append(np.array([alone, *beside]) <= 0.05)
    alone, beside, cause = np.mean(passed, (0, 2))
    most = 0.2 if slow and gaps != "none" else 0.08  # A walk's spread grows, so other times are not exchangeable.
    assert 0.02 <= alone <= most and 0.02 <= beside <= most and cause > 0.5


@pytest.mark.parametrize("sign", [1, -1])
def test_a_number_that_is_mostly_zero_keeps_its_other_values_apart(sign):
    rng = np.random.default_rng(0)
    x = sign * rng.choice([0, 0.5, 1], (12, 50), p=[0.92, 0.04, 0.04])
    activity = Activity(x[..., None] + rng.normal(0, 0.01, (12, 50, 1)), np.ones(x.shape, bool))
    tuning = encoding.tuning_of(activity, Values("x", x, "number", None))
    assert sorted(abs(tuning.levels)) == pytest.approx([0, abs(x[x != 0]).mean()]) and tuning.p_value < 0.01


def test_events_that_end_unequal_episodes_are_said_to_be_untested():
    rng = np.random.default_rng(0)
    time, last = np.arange(30), rng.integers(10, 30, (20, 1))
    activity = Activity(rng.normal(size=(20, 30, 2)), time <= last)
    with pytest.warns(UserWarning, match="of 20 events are tested"):
        encoding.event_average_of(activity, Values("end", 1.0 * (time == last), "category", None))


def test_one_unit_among_many_is_found_in_ten_episodes(tmp_path):
    rng = np.random.default_rng(0)
    x, hidden = walks(rng, 10, 40), walks(rng, 10, 40, 128)
    hidden[..., 7], hidden[..., 8] = np.cos(x / 4) + 0.1 * rng.normal(size=x.shape), 0.7
    tuning = shoal.tuning(recording(tmp_path / "a.h5", hidden, x=x), "info.x")
    assert np.flatnonzero(tuning.p_value < 0.05).tolist() == [7] and tuning.p_value[8] == 1
    assert tuning.null.shape == (999, 128) and (tuning.p_value >= tuning.p_uncorrected).all()
    levels, mean, selectivity = copy = pickle.loads(pickle.dumps(tuning))
    assert mean.shape == (len(levels), len(selectivity)) and (copy.p_value == tuning.p_value).all()


def test_episodes_that_were_recorded_by_condition_are_exchanged_across_it(tmp_path):
    cue = np.repeat([0, 1], 20)
    hidden = np.random.default_rng(0).normal(size=(40, 3, 2)) + cue[:, None, None] * [3, 0]
    path = recording(tmp_path / "a.h5", hidden, cue=cue)
    assert (shoal.tuning(path, "info.cue").p_value < 0.05).tolist() == [True, False]
    assert (shoal.decode(path, "info.cue").p_value == 1 / 200).all()


def residual(rows, *columns):
    design = np.column_stack([np.ones(len(rows)), *columns])
    return rows - design @ np.linalg.lstsq(design, rows)[0]


def test_each_exchange_equals_a_refit_by_least_squares():
    rng = np.random.default_rng(0)
    hidden, others, real = walks(rng, 12, 9, 3), walks(rng, 12, 9, 2), np.ones((12, 9), bool)
    tested = others[..., :1] + walks(rng, 12, 9, 2)
    terms = [linear.Term("", 2, table.__getitem__) for table in (tested, others)]
    effects = linear.exchanged_shares(hidden, terms, real, 5)[:, 0]
    (steps,) = nulls.exchangeable_steps(real)
    rows, others, times = hidden[steps].reshape(-1, 3), others[steps].reshape(-1, 2), np.tile(np.eye(9), (12, 1))
    tested = tested[steps].reshape(-1, 2)
    new = residual(tested, others, times).reshape(12, 9, 2)
    for effect, order in zip(effects, nulls.orders(np.random.default_rng(1), 5, 12), strict=True):
        full = residual(rows, others, times, new[np.argsort(order)].reshape(-1, 2))
        gained = residual(rows, others, times).var(0) - full.var(0)
        np.testing.assert_allclose(effect, gained / rows.var(0), atol=1e-7)
    gained = residual(rows, others).var(0) - residual(rows, others, tested).var(0)
    np.testing.assert_allclose(linear.shares(hidden, terms, real)[0][0], gained / rows.var(0), atol=1e-7)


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


def test_decoding_two_classes_equals_scikit_learns_classifier_and_copies_are_reported(tmp_path):
    rng = np.random.default_rng(0)
    cue = rng.random(40) < 0.3
    hidden = rng.normal(size=(40, 1, 5)) + cue[:, None, None]
    model, folds = RidgeClassifierCV(np.logspace(-3, 3, 7)), KFold(5, shuffle=True, random_state=0)
    expected = balanced_accuracy_score(cue, cross_val_predict(model, hidden[:, 0], cue, cv=folds))
    assert shoal.decode(recording(tmp_path / "a.h5", hidden, cue=cue), "info.cue").score == pytest.approx([expected])
    copies = recording(tmp_path / "b.h5", np.tile(hidden[:8], (5, 1, 1)), x=np.tile(rng.normal(size=8), 5))
    with pytest.warns(UserWarning, match="Only 8 of the 40 episodes differ"):
        assert shoal.decode(copies, "info.x").distinct_episodes == 8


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
