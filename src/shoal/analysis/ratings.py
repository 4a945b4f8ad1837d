"""Elo ratings, as the Bradley-Terry model that best explains all games at once (Hunter 2004)."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats
from scipy.sparse import csgraph

from shoal.analysis.statistics import TAIL, Estimate

FEWEST_WINS = 3
"""The fewest wins that give an interval. With fewer, the added draw moves a rating further than that allows for."""
_ROUNDS = 60
_ELO_PER_LOGIT = 400 / np.log(10)


def elo(won: np.ndarray, games: np.ndarray) -> np.ndarray:
    """The ratings, from how often i beat j, a draw counting half, in their `games`. Their mean is 0.

    P(i beats j) = 1 / (1 + 10^((R_j - R_i) / 400)). So that all stay finite, each entrant gets one more game, drawn,
    which is spread over its opponents.
    """
    won, games = won + _added(len(games)) / 2, games + _added(len(games))
    strength = np.zeros(len(games))
    for _ in range(_ROUNDS):  # Newton's method, with steps of limited size.
        step = np.linalg.solve(_curvature(strength, games), (won - games * _chances(strength)).sum(-1))
        strength = strength + step / max(1, np.abs(step).max())
    return strength * _ELO_PER_LOGIT


def _added(count: int) -> np.ndarray:
    return (1 - np.eye(count)) / (count - 1)


def _chances(strength: np.ndarray) -> np.ndarray:
    return special.expit(strength[:, None] - strength)


def _curvature(strength: np.ndarray, games: np.ndarray) -> np.ndarray:
    weight = games * _chances(strength) * _chances(strength).T
    return np.diag(weight.sum(-1)) - weight + 1  # The 1 holds the mean at zero.


def with_intervals(count: int, pairs: Sequence[tuple[int, int]], scores: Sequence[np.ndarray]) -> Estimate:
    """The ratings of `count` entrants, with Student's intervals from the sandwich estimate of their variance.

    For each pair, `scores` has the first one's score from 0 to 1 in each episode, or NaN if that is not counted. All
    pairs play the same episodes, so an episode's effect is summed over them. There are no intervals unless a chain
    leads from each entrant to each other one, in which each has beaten the next `FEWEST_WINS` times.
    """
    won, games = np.zeros((2, count, count))
    surprise = np.zeros((count, len(scores[0])))
    for (first, second), own in zip(pairs, scores, strict=True):
        games[first, second] = games[second, first] = np.isfinite(own).sum()
        won[first, second], won[second, first] = np.nansum(own), np.nansum(1 - own)
        surprise[[first, second]] += np.outer([1, -1], np.nan_to_num(own - np.nanmean(own)))
    rating, fewest = elo(won, games), min(games[pair] for pair in pairs)
    if fewest < FEWEST_WINS or csgraph.connected_components(won >= FEWEST_WINS, connection="strong")[0] > 1:
        return Estimate(rating, rating * np.nan, rating * np.nan)
    strength = rating / _ELO_PER_LOGIT
    # A run of like results leaves doubt, so each entrant's spread also includes one more win and one more loss.
    doubt = _added(count) * (_chances(strength) ** 2 + _chances(strength).T ** 2)
    spread = surprise @ surprise.T + np.diag(doubt.sum(-1)) - doubt
    inverse = np.linalg.inv(_curvature(strength, games + _added(count)))
    margin = stats.t.isf(TAIL, fewest - 1) * np.sqrt(np.diag(inverse @ spread @ inverse)) * _ELO_PER_LOGIT
    return Estimate(rating, rating - margin, rating + margin)
