"""Elo ratings, as the Bradley-Terry model that best explains all games at once (Hunter 2004)."""

from collections.abc import Sequence

import numpy as np

from shoal.analysis.statistics import Estimate, bootstrap

_ROUNDS = 60


def elo(won: np.ndarray, games: np.ndarray) -> np.ndarray:
    """From how often i beat j, a draw counting half, in their `games`. `won` may have leading axes. The mean is 0.

    P(i beats j) = 1 / (1 + 10^((R_j - R_i) / 400)). Each pair gets one more game, drawn, so that all stay finite.
    """
    apart = 1 - np.eye(len(games))
    won, games = (won + 0.5) * apart, (games + 1) * apart
    strength = np.zeros(won.shape[:-1])
    for _ in range(_ROUNDS):  # Newton's method, with steps of limited size.
        chance = 1 / (1 + np.exp(strength[..., None, :] - strength[..., :, None]))
        weight = games * chance * (1 - chance)
        curvature = weight.sum(-1)[..., None] * np.eye(len(games)) - weight + 1  # The 1 holds the mean at zero.
        step = np.linalg.solve(curvature, (won - games * chance).sum(-1)[..., None])[..., 0]
        strength = strength + step / np.maximum(1, np.abs(step).max(-1, keepdims=True))
    return strength * 400 / np.log(10)


def with_intervals(count: int, pairs: Sequence[tuple[int, int]], scores: Sequence[np.ndarray]) -> Estimate:
    """Of `count` entrants. For each pair, the first one's score from 0 to 1 in each episode. All pairs play the
    same episodes, so those are resampled for them all at once."""
    games = np.zeros((count, count))
    for (first, second), own in zip(pairs, scores, strict=True):
        games[first, second] = games[second, first] = len(own)

    def ratings(resampled: np.ndarray) -> np.ndarray:
        won = np.zeros((*resampled[0].shape[:-1], count, count))
        for (first, second), own in zip(pairs, resampled, strict=True):
            won[..., first, second], won[..., second, first] = own.sum(-1), (1 - own).sum(-1)
        return elo(won, games).T

    return bootstrap(ratings, [np.stack(scores)])
