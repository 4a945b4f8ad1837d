import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
from support import TESTS, game, train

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
    # The lowest returns of the two seats are 5 and -2, so the lower end allows for an episode of 1.5.
    worse = np.array([4, 4, 5.5, 1.5])
    assert (value, low) == pytest.approx((4.5, worse.mean() - 4.3027 * worse.std(ddof=1) / 2), abs=1e-3)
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


def test_an_unbeaten_entrant_has_a_rating_but_no_interval():
    rated = ratings.with_intervals(3, [(0, 1), (0, 2), (1, 2)], [np.ones(50), np.ones(50), np.arange(50) % 2])
    assert rated.value.argmax() == 0 and np.isnan([rated.low, rated.high]).all()


class Race:
    """Two players take turns, four each, to walk up to 3 paces. Whoever has then gone further wins."""

    spec = shoal.EnvSpec(2, shoal.Discrete(4), 8, teams={"first": (0,), "second": (1,)})

    def show(self, time):
        return shoal.TimeStep(jnp.ones((2, 1)), acting=jnp.arange(2) == time % 2)

    def reset(self, key):
        return (0, 0), self.show(0)

    def step(self, state, action, key):
        time, lead = state[0] + 1, state[1] + jnp.where(state[0] % 2, -action[1], action[0])
        reward = (time == 8) * jnp.sign(lead) * jnp.array([1.0, -1])
        return (time, lead), self.show(time)._replace(reward=reward, terminated=time == 8)


@pytest.mark.slow
def test_players_without_chance_get_random_openings_and_each_game_counts_once(tmp_path):
    run = train("ppo", Race, f"{TINY} eval.greedy=true", tmp_path / "run").path
    result = shoal.versus([game("two"), game("one"), run], tmp_path / "a.html", export=tmp_path)
    # After the opening one walks 6 and the other 3. Of the 16 openings, only 0 against 3 then gives a draw.
    assert result.payoff[0][1] == 15 / 16 and result.low[0][1] < 0.8 and result.high[0][1] > 15 / 16
    assert "two,first,games.py:one,16,random" in (tmp_path / "seats.csv").read_text()


@pytest.mark.slow
def test_a_cycle_shows_in_the_matrix_and_names_stay_text(tmp_path, capsys):
    run = train("ppo", game("Hands"), TINY, tmp_path / "<b>").path
    scripts = [game(name) for name in ("zero", "one", "two")]
    page = tmp_path / "page.html"
    assert main(["versus", *scripts, str(run), "--out", str(page), "--episodes", "8", "--json", "--trust"]) == 0
    result = json.loads(capsys.readouterr().out)
    payoff = np.array(result["payoff"])
    assert result["names"] == [*scripts, str(run)]
    assert payoff[:3, :3].tolist() == [[0, -1, 1], [1, 0, -1], [-1, 1, 0]] and (payoff == -payoff.T).all()
    assert result["low"][0][1] is None and result["high"][0][1] is None, "8 copies of a game are one game"
    assert "&lt;b&gt;" in page.read_text() and "<b>" not in page.read_text()
    assert not re.search(f"{tmp_path}|{TESTS}", page.read_text())


@pytest.mark.slow
def test_cross_play_shows_that_seeds_settle_on_different_conventions(tmp_path):
    settings = "num_seeds=4 steps=2e4 eval.every=1e6 eval.greedy=true"
    run = train("ppo", game("Convention"), settings, tmp_path / "run").path
    result = shoal.versus(run, tmp_path / "page.html", episodes=4, trust=True)
    picks = np.array([shoal.load(seed).act(np.ones((2, 1)), {})[0][0] for seed in result.names])
    assert result.payoff == (picks[:, None] == picks).tolist() and len(set(picks)) > 1 and result.ratings is None


@pytest.mark.slow
def test_a_run_sits_only_where_it_fits(tmp_path):
    run = train("ppo", game("Duel"), f"{TINY} teams.lone.policy=random env.bonus=100", tmp_path / "run").path
    result = shoal.versus(run, tmp_path / "page.html", episodes=8, trust=True)
    assert result.names == [str(run), "random"] and result.payoff[0][0] is None
    assert result.low[0][1] < result.payoff[0][1] < result.high[0][1]
    assert result.payoff[0][1] == pytest.approx(300, abs=6) and result.payoff[1][0] == pytest.approx(0, abs=6)


def test_mistakes_are_refused(trained, tmp_path):
    alone = trained()
    for runs, options, message in [
        ([alone], {}, "only one agent"),
        ([alone, alone], {}, "named twice"),
        (["random"], {}, "at least one run folder"),
        ([tmp_path / "none"], {}, "no run folder"),
        ([alone], {"episodes": 2}, "episodes must be"),
        ([alone], {"opening": -1}, "opening whole numbers"),
    ]:
        with pytest.raises(shoal.UsageError, match=message):
            shoal.versus(runs, tmp_path / "page.html", trust=True, **options)
    assert not (tmp_path / "page.html").exists()
