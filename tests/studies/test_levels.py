"""Under the null, each p-value is under 0.05 about 5% of the time, and each interval holds the truth.

Units and variables are random walks with a common drift, so both their mean and their spread change with time.
`pytest -s` prints the rates, and SHOAL_SIMULATIONS sets how many simulations make each.
"""

import os

import numpy as np
import pytest
from scipy import stats
from studies.simulated import walks

from shoal.studies import lesions
from shoal.studies.activity import decoding, encoding, findings, geometry, linear, nulls
from shoal.studies.activity.variables import Activity, Values

pytestmark = pytest.mark.filterwarnings("ignore:.*has no p-value")

SIMULATIONS = int(os.environ.get("SHOAL_SIMULATIONS", "100"))
STEPS, PERMUTATIONS = 30, 39
DESIGNS = [(10, "whole"), (10, "ragged"), (10, "window"), (10, "scattered"), (40, "window")]


def drifting(rng, episodes, *units):
    return walks(rng, episodes, STEPS, *units) + 0.3 * np.arange(STEPS).reshape(-1, *[1] * len(units))


def steps_of(rng, episodes, gaps):
    time = np.arange(STEPS)
    since = time - rng.integers(STEPS - 9, size=(episodes, 1))
    return {
        "whole": since < STEPS,
        "ragged": time < rng.integers(3, STEPS + 1, (episodes, 1)),
        "window": (since >= 0) & (since < 10),
        "scattered": rng.random(since.shape) < 0.4,
    }[gaps]


def number(table):
    return Values("x", table, "number", None)


def assert_holds_its_level(simulate, least=0.02, count=SIMULATIONS):
    """`simulate(rng)` gives corrected and uncorrected p-values. Calls that give only NaN do not count."""
    results = [simulate(np.random.default_rng(seed)) for seed in range(count)]
    results = [each for each in results if np.isfinite(each[0]).any()]
    any_found = [np.nanmin(corrected) <= 0.05 for corrected, _ in results]
    each_found = np.mean([np.mean(single[np.isfinite(single)] <= 0.05) for _, single in results])
    print(f"corrected {np.mean(any_found):.3f}, uncorrected {each_found:.3f}, of {len(results)}")
    assert len(results) > count / 2 and sum(any_found) <= stats.binom.isf(0.002, len(results), 0.05)
    assert least <= each_found <= 0.05 + 0.3 / np.sqrt(min(len(results), 200))


def both(result):
    return result.p_value, result.p_uncorrected


@pytest.mark.parametrize(("episodes", "gaps"), DESIGNS)
def test_tuning(episodes, gaps):
    def simulate(rng):
        valid = steps_of(rng, episodes, gaps)
        activity = Activity(drifting(rng, episodes, 32), np.ones_like(valid))
        x = number(np.where(valid, drifting(rng, episodes), np.nan))
        return both(encoding.tuning_of(activity, x, permutations=PERMUTATIONS))

    assert_holds_its_level(simulate)


def test_tuning_to_a_variable_of_a_short_window_anywhere_in_long_episodes():
    def simulate(rng):
        since = np.arange(200) - rng.integers(191, size=(40, 1))
        x = number(np.where((since >= 0) & (since < 10), walks(rng, 40, 200), np.nan))
        activity = Activity(walks(rng, 40, 200, 64), np.ones(since.shape, bool))
        return both(encoding.tuning_of(activity, x, permutations=PERMUTATIONS))

    assert_holds_its_level(simulate)


def test_tuning_of_units_that_only_answer_to_the_variables_presence():
    def simulate(rng):
        valid = steps_of(rng, 20, "window")
        hidden = valid[..., None] * (2 + rng.normal(size=(20, 1, 16))) + rng.normal(0, 0.1, (20, STEPS, 16))
        x = number(np.where(valid, rng.normal(size=(20, 1)), np.nan))
        return both(encoding.tuning_of(Activity(hidden, np.ones_like(valid)), x, permutations=PERMUTATIONS))

    assert_holds_its_level(simulate)


@pytest.mark.parametrize(("episodes", "gaps"), DESIGNS)
def test_event_average(episodes, gaps):
    def simulate(rng):
        activity = Activity(drifting(rng, episodes, 16), steps_of(rng, episodes, gaps))
        event = number(1.0 * (rng.random((episodes, STEPS)) < np.linspace(0, 0.4, STEPS)))
        return both(encoding.event_average_of(activity, event, 2, PERMUTATIONS))

    assert_holds_its_level(simulate)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["slow", "growing with the cause"])
@pytest.mark.parametrize(("episodes", "gaps"), [(10, "whole"), (10, "ragged"), (10, "window"), (20, "whole")])
def test_a_variable_earns_nothing_by_going_with_the_one_that_is_encoded(episodes, gaps, noise):
    def simulate(rng):
        valid, shape = steps_of(rng, episodes, gaps), (episodes, STEPS)
        if noise == "slow":
            cause = drifting(rng, episodes)
            companion, hidden = cause + walks(rng, *shape), 3 * cause[..., None] + drifting(rng, episodes, 16)
        else:
            cause = rng.normal(size=shape)
            companion, hidden = rng.normal(cause, 0.5), cause[..., None] * rng.normal(1, 1, (*shape, 16))
        terms = [encoding._smooth(number(table), valid) for table in (companion, cause)]
        return nulls.p_values(linear.exchanged_shares(hidden, terms, valid, PERMUTATIONS)[:, 0])

    assert_holds_its_level(simulate, least=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "episodes"), [("number", 10), ("category", 10), ("angle", 10), ("number", 16)])
def test_decode(kind, episodes):
    """Of 16 episodes, other ones have the variable at each time."""

    def simulate(rng):
        table = walks(rng, episodes, 3)
        table = np.floor(table) % 3 if kind == "category" else table
        table[rng.random(table.shape).argsort(0) >= 10] = np.nan
        activity = Activity(walks(rng, episodes, 3, 4), np.ones(table.shape, bool))
        return both(decoding.decoding_of(activity, Values("x", table, kind, None), PERMUTATIONS))

    assert_holds_its_level(simulate, least=0.01)


@pytest.mark.parametrize(("episodes", "gaps"), DESIGNS)
def test_similarity(episodes, gaps):
    def simulate(rng):
        valid = steps_of(rng, episodes, gaps)
        activities = [Activity(drifting(rng, episodes, 4), valid) for _ in range(3)]
        return both(geometry.similarity_of(activities, PERMUTATIONS))

    assert_holds_its_level(simulate, least=0.01)


def test_the_pages_screen_of_variables_with_different_gaps(monkeypatch):
    monkeypatch.setattr(encoding, "PERMUTATIONS", PERMUTATIONS)

    def simulate(rng):
        hidden, whole = drifting(rng, 10, 16), np.ones((10, STEPS), bool)
        tables = [np.where(steps_of(rng, 10, gaps), drifting(rng, 10), np.nan) for _, gaps in DESIGNS[:4]]
        effects = [findings._effects(hidden, whole, number(table)) for table in tables]
        return nulls.p_values(np.stack([each for each in effects if each is not None], 1))

    assert_holds_its_level(simulate)


CHANGES = {
    "normal": (lambda rng, shape: rng.normal(size=shape), 0, 0.93),
    "skewed": (lambda rng, shape: -rng.lognormal(size=shape), -np.exp(0.5), 0.85),
    "rare": (lambda rng, shape: -2.0 * (rng.random(shape) < 0.05), -0.1, 0.93),
}
"""What silencing a set does to an episode's return, its mean, and how often an interval must hold that."""


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("episodes", "controls"), [(3, 3), (3, 19), (32, 3), (32, 19)])
def test_lesion(episodes, controls, change):
    (draw, mean, least), found, held = CHANGES[change], [], []
    for seed in range(2 * SIMULATIONS):
        rng = np.random.default_rng(seed)
        intact = rng.normal(size=episodes)
        harms = rng.normal(size=(controls, 1)) * (change == "normal")  # Of each set, whatever the episode.
        lesioned, others = intact + draw(rng, episodes), intact + draw(rng, (controls, episodes))
        found.append(lesions.compare_returns(intact, lesioned, others)["p_value"] <= 0.05)
        result = lesions.compare_returns(intact, lesioned, others + harms)
        if result["interval"]:
            (low, high), (least_gap, most_gap) = result["interval"], result["interval_to_controls"]
            held.append([low <= mean <= high, least_gap <= -harms.mean() <= most_gap])
    print(f"p <= 0.05 in {np.mean(found):.3f}, intervals hold {np.mean(held, 0).round(3)}, of {len(held)}")
    assert np.mean(found) <= 0.09 and np.mean(held, 0).min() >= least


def test_a_lesion_has_no_interval_without_the_data_for_one():
    returns = np.random.default_rng(0).normal(size=(5, 8))
    for table in (returns[:, :2], returns[[0] * 5]):
        result = lesions.compare_returns(*table[:2], table[2:])
        assert result["interval"] is result["interval_to_controls"] is None


def test_sets_that_change_nothing_tie_however_their_means_are_rounded():
    for seed in range(20):
        returns = np.asfortranarray(np.tile(np.random.default_rng(seed).normal(size=100), (26, 1)))
        assert lesions.compare_returns(*returns[:2], returns[2:])["p_value"] == 1
