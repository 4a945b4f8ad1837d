"""Where a network's state stands still, or nearly (Sussillo and Barak 2013)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

FIXED_SPEED = 1e-5
_SAME_DISTANCE = 0.02
"""As a share of the length of a typical recorded state."""
_MOST_STEPS = 200

Function = Callable[[np.ndarray], np.ndarray]


class FixedPoints(NamedTuple):
    """The slowest come first."""

    hidden: np.ndarray
    """`point unit`."""
    speed: np.ndarray
    """How far one step moves the state."""
    fixed: np.ndarray
    """Whether that is under 1e-5. The others are slow points: local minima of the speed."""
    stable: np.ndarray
    """Whether it is fixed, and every eigenvalue lies inside the unit circle."""
    eigenvalues: np.ndarray
    """`point eigenvalue`, of one step's Jacobian, by falling magnitude."""
    carry: dict[str, np.ndarray]
    """All of each point's state, such as an LSTM's `cell` too."""


def search(step: Function, jacobian: Function, visited: np.ndarray, starts: int, max_speed: float) -> np.ndarray:
    """The distinct local minima of |step(x) - x|, slowest first, from starts among and between the `visited` states.

    Trajectories avoid unstable points, so half of the starts lie between two states, and half of all are jittered.
    """
    generator, identity = np.random.default_rng(0), np.eye(visited.shape[1])
    first, second = visited[generator.integers(len(visited), size=(2, starts))]
    between, jittered = generator.random((2, starts, 1)) < 0.5
    origins = first + between * generator.random((starts, 1)) * (second - first)
    origins += jittered * 0.5 * visited.std(0) * generator.normal(size=first.shape)
    results = [
        optimize.least_squares(
            lambda x: step(x) - x, origin, lambda x: jacobian(x) - identity, method="lm", max_nfev=_MOST_STEPS
        )
        for origin in origins
    ]
    near, points = _SAME_DISTANCE * np.sqrt(np.square(visited).sum(1).mean()), list[np.ndarray]()
    for result in sorted(results, key=lambda each: each.cost):
        speed = np.linalg.norm(result.fun)
        arrived = speed < FIXED_SPEED or (result.success and speed <= max_speed)
        if arrived and all(np.linalg.norm(result.x - point) > near for point in points):
            points.append(result.x)
    return np.reshape(points, (-1, visited.shape[1]))


def described(
    points: np.ndarray, step: Function, jacobian: Function, split: Callable[[np.ndarray], dict[str, np.ndarray]]
) -> FixedPoints:
    speed = np.array([np.linalg.norm(step(point) - point) for point in points])
    eigenvalues = np.array([np.linalg.eigvals(jacobian(point)) for point in points], complex).reshape(points.shape)
    eigenvalues = np.take_along_axis(eigenvalues, np.argsort(-np.abs(eigenvalues), 1), 1)
    fixed, carry = speed < FIXED_SPEED, split(points)
    return FixedPoints(carry["hidden"], speed, fixed, fixed & (np.abs(eigenvalues) < 1).all(1), eigenvalues, carry)
