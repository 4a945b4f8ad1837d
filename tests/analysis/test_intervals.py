"""Each 95% interval of `report` and `versus` holds the truth, down to the fewest seeds or games that get one.

On Normal scores it must do so 93% of the time, and on skewed ones 85%. `pytest -s` prints the rates.
"""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from shoal.analysis import ratings, statistics
from shoal.analysis.statistics import bootstrap, interquartile_mean

SCORES = {
    "normal": (lambda rng, shape: rng.normal(size=shape), 0.93),
    "log-normal": (lambda rng, shape: rng.lognormal(size=shape), 0.85),
    "exponential": (lambda rng, shape: rng.exponential(size=shape), 0.85),
    "a third fail": (lambda rng, shape: rng.normal(rng.random(shape) > 1 / 3, 0.05), 0.85),
}
"""How a run's score is drawn, and how often an interval must hold the truth."""


def assert_covers(estimates, truth, least):
    low, high = np.transpose([estimate[1:] for estimate in estimates]) if isinstance(estimates, list) else estimates[1:]
    shown = ~np.isnan(low)
    held = ((low <= truth) & (truth <= high))[shown].mean()
    print(f"holds {held:.3f} of {shown.sum()}")
    assert shown.mean() > 0.5 and held >= least


@pytest.mark.parametrize(
    ("seeds", "kind"),
    [*itertools.product([3, 4, 5, 10], ["normal", "log-normal", "exponential"]), (7, "a third fail")],
)
def test_the_interquartile_mean_of_one_task(seeds, kind, monkeypatch):
    """A band is these intervals, one for each step. Where a third fail, fewer seeds too often show no failure."""
    monkeypatch.setattr(statistics, "RESAMPLES", 200)
    (draw, least), rng = SCORES[kind], np.random.default_rng(seeds)
    truth = stats.trim_mean(draw(rng, 400_000), 0.25)
    assert_covers(bootstrap(interquartile_mean, [draw(rng, (2000, seeds))]), truth, least)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("tasks", [2, 5])
def test_the_interquartile_mean_of_unequal_tasks(tasks, kind, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 200)
    (draw, least), rng = SCORES[kind], np.random.default_rng(tasks)

    def scores(shape):
        return [task + (1 + task) * draw(rng, shape) for task in range(tasks)]

    truth = stats.trim_mean(np.concatenate(scores(200_000)), 0.25)
    assert_covers(bootstrap(interquartile_mean, scores((1000, 3))), truth, least)


@pytest.mark.slow
def test_the_interquartile_mean_of_many_tasks_on_which_about_a_quarter_fail(monkeypatch):
    """The lower quartile lies at the gap between failures and successes."""
    monkeypatch.setattr(statistics, "RESAMPLES", 200)
    rng = np.random.default_rng(0)
    scores, many = (rng.normal(rng.random(shape) > 0.28, 0.05) for shape in ((20, 400, 3), 400_000))
    assert_covers(bootstrap(interquartile_mean, list(scores)), stats.trim_mean(many, 0.25), 0.85)


def test_with_many_seeds_it_is_as_narrow_as_theory_allows():
    """The interquartile mean of n Normal scores has a variance of 1.195 / n."""
    _, low, high = bootstrap(interquartile_mean, [np.random.default_rng(0).normal(size=(20, 400))])
    assert np.mean(high - low) == pytest.approx(2 * 1.96 * np.sqrt(1.195 / 400), rel=0.07)


def test_there_is_none_from_two_seeds_or_from_seeds_that_agree():
    for tasks in ([np.array([0.0, 1.0])], [np.zeros(3), np.ones(3)]):
        value, low, high = bootstrap(interquartile_mean, tasks)
        assert value == 0.5 and np.isnan([low, high]).all()


@pytest.mark.parametrize("lead", [0, 1, 3])
@pytest.mark.parametrize(("tasks", "seeds"), [(1, 3), (1, 5), (3, 3)])
def test_the_probability_of_improvement(tasks, seeds, lead):
    scores = np.random.default_rng(0).normal(size=(400, 2, tasks, seeds))
    estimates = [statistics.improvement_with_interval(ours + lead, theirs) for ours, theirs in scores]
    assert_covers(estimates, stats.norm.cdf(lead / np.sqrt(2)), 0.93)


@pytest.mark.parametrize("chance", [0.02, 0.2, 0.5])
@pytest.mark.parametrize("games", [3, 16, 128])
def test_a_payoff_of_wins_and_losses(games, chance):
    results = np.where(np.random.default_rng(0).random((400, games)) < chance, 1.0, -1.0)
    assert_covers([statistics.mean_with_interval(each, -1, 1) for each in results], 2 * chance - 1, 0.93)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("games", [3, 16])
def test_a_payoff_of_any_returns(games, kind):
    (draw, least), rng = SCORES[kind], np.random.default_rng(0)
    pairs = draw(rng, (600, 2, games))  # The extremes are those of all who played that seat.
    estimates = [statistics.mean_with_interval(both[0], both.min(), both.max()) for both in pairs]
    assert_covers(estimates, draw(rng, 400_000).mean(), least)


@pytest.mark.parametrize(
    ("truth", "games"), [([-20, 20], 8), ([-100, 0, 100], 12), ([-100, 0, 100], 32), ([-400, 100, 300], 128)]
)
def test_a_rating(truth, games, monkeypatch):
    monkeypatch.setattr(ratings, "_ROUNDS", 12)
    rng, pairs = np.random.default_rng(0), list(itertools.combinations(range(len(truth)), 2))
    chances = special.expit([(truth[first] - truth[second]) * np.log(10) / 400 for first, second in pairs])
    results = 1.0 * (rng.random((300, len(pairs), games)) < chances[:, None])
    estimates = [[part[0] for part in ratings.with_intervals(len(truth), pairs, each)] for each in results]
    assert_covers(estimates, truth[0], 0.93)


def test_a_few_lucky_wins_give_no_interval():
    rare = 1.0 * (np.arange(128) < 2)
    assert np.isnan(ratings.with_intervals(3, [(0, 1), (0, 2), (1, 2)], [rare, rare, np.arange(128) % 2]).low).all()
