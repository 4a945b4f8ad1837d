import json

import numpy as np
import pytest
from support import game, toy, train

import shoal
from shoal.analysis import ratings
from shoal.analysis.tournament import Games, Tournament
from shoal.cli import main

TINY = "net.hidden=[8] num_envs=8 algo.rollout_length=6 eval.episodes=2 steps=1"


def test_ratings_recover_those_that_the_games_came_from():
    true = np.array([-500.0, 0, 100, 400])
    games = np.full((4, 4), 1e7)
    np.testing.assert_allclose(ratings.elo(games / (1 + 10 ** ((true - true[:, None]) / 400)), games), true, atol=0.1)
    unbeaten = ratings.elo(np.array([[0, 9.0], [0, 0]]), np.full((2, 2), 9))
    assert unbeaten[0] - unbeaten[1] == pytest.approx(400 * np.log10(19))


def test_where_seats_pay_differently_the_winner_does_better_in_the_same_seat():
    def games(hunter, prey):
        return Games(np.array([hunter, hunter, hunter + 3.0]), np.full(3, prey))

    played = {(0, 1, 0): games(9, -2), (1, 0, 0): games(5, -1)}
    played |= {(second, first, 1): Games(each.rest, each.own) for (first, second, _), each in played.items()}
    tournament = Tournament(["a", "b"], ["hunter", "prey"], played, cooperative=False)
    value, low, _ = (part[0, 1] for part in tournament.payoff)
    assert (value, value - low) == pytest.approx((4.5, 4.3027 * 0.5), abs=1e-3)
    assert tournament.ratings.value[0] == pytest.approx(200 * np.log10(3.5 / 0.5))


def test_ratings_allow_for_the_luck_that_all_pairs_share():
    lucky = np.float64(np.arange(200) % 2)
    many = ratings.with_intervals(5, [(0, other) for other in range(1, 5)], [lucky] * 4)
    lead = 400 / np.log(10) * 2 * 1.96 / np.sqrt(200)  # From the binomial error of one pair's share of wins.
    assert many.high[0] == pytest.approx(4 / 5 * lead, rel=0.15)


def test_a_zero_sum_game_from_one_seat_gives_no_rating():
    won = Games(np.ones(3), -np.ones(3))
    played = {(0, 1, 0): won, (1, 0, 1): Games(won.rest, won.own)}
    assert Tournament(["a", "b"], ["first", "second"], played, cooperative=False).ratings is None


def test_a_cycle_shows_in_the_matrix_and_names_stay_text(tmp_path, capsys):
    run = train("ppo", game("Hands"), TINY, tmp_path / "<b>").path
    scripts = [game(name) for name in ("zero", "one", "two")]
    page = tmp_path / "page.html"
    assert main(["versus", *scripts, str(run), "--out", str(page), "--episodes", "8", "--json", "--trust"]) == 0
    result = json.loads(capsys.readouterr().out)
    payoff = np.array(result["payoff"])
    assert result["names"] == [*scripts, str(run)]
    assert payoff[:3, :3].tolist() == [[0, -1, 1], [1, 0, -1], [-1, 1, 0]] and (payoff == -payoff.T).all()
    assert "&lt;b&gt;" in page.read_text() and "<b>" not in page.read_text()


@pytest.mark.slow
def test_cross_play_shows_that_seeds_settle_on_different_conventions(tmp_path):
    settings = "num_seeds=4 steps=2e4 eval.every=1e6 eval.greedy=true"
    run = train("ppo", game("Convention"), settings, tmp_path / "run").path
    result = shoal.versus(run, tmp_path / "page.html", episodes=4, trust=True)
    picks = np.array([shoal.load(seed).act(np.ones((2, 1)), {})[0][0] for seed in result.names])
    assert result.payoff == (picks[:, None] == picks).tolist() and len(set(picks)) > 1 and result.ratings is None


def test_a_run_sits_only_where_it_fits(tmp_path):
    run = train("ppo", game("Duel"), f"{TINY} teams.lone.policy=random env.bonus=100", tmp_path / "run").path
    result = shoal.versus(run, tmp_path / "page.html", episodes=8, trust=True)
    assert result.names == [str(run), "random"] and result.payoff[0][0] is None
    assert result.payoff[0][1] == pytest.approx(300, abs=6) and result.payoff[1][0] == pytest.approx(0, abs=6)


def test_mistakes_are_refused(tmp_path):
    alone = train("ppo", toy("Constant"), TINY, tmp_path / "alone").path
    for runs, options, message in [
        ([alone], {}, "only one agent"),
        ([alone, alone], {}, "named twice"),
        (["random"], {}, "at least one run folder"),
        ([tmp_path / "none"], {}, "no run folder"),
        ([alone], {"episodes": 2}, "--episodes must be"),
    ]:
        with pytest.raises(shoal.UsageError, match=message):
            shoal.versus(runs, tmp_path / "page.html", trust=True, **options)
    assert not (tmp_path / "page.html").exists()
