"""Where a network's state stands still, or nearly (Sussillo and Barak 2013)."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from shoal.storage.recording import Recording
from shoal.support.errors import UsageError

FIXED_SPEED = 1e-5
_SAME_DISTANCE = 0.02
"""Points nearer than this share of a typical recorded state's length count as one."""
_MOST_STEPS = 200

Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class FixedPoints:
    """The fixed and slow points of one agent's core, slowest first."""

    hidden: np.ndarray
    """The units' activity at each point, with axes `point unit`."""
    speed: np.ndarray
    """How far one step moves the state."""
    fixed: np.ndarray
    """Whether the speed is under 1e-5. The others are slow points: local minima of the speed."""
    stable: np.ndarray
    """Whether the point is fixed, and every eigenvalue lies inside the unit circle."""
    eigenvalues: np.ndarray
    """The eigenvalues of one step's Jacobian by falling magnitude, with axes `point eigenvalue`."""
    carry: dict[str, np.ndarray]
    """Each point's whole recurrent state, including an LSTM's `cell`."""
    core: tuple[str, int]
    """The network and agent that the points belong to, as `recorded_core` names them."""


def recorded_core(recording: Recording, agent: int) -> tuple[str, int]:
    """What tells an agent's core from any other: the hash of the weights, or failing that of the first episode."""
    weights = recording.attributes.get("weights") or hashlib.sha256(recording.read("hidden", 0).tobytes()).hexdigest()
    return weights, agent


def require_own(points: FixedPoints, recording: Recording, agent: int) -> None:
    """Refuses points that belong to other dynamics than those that were recorded."""
    require_intact(recording)
    if points.core != recorded_core(recording, agent):
        raise UsageError(
            f"These fixed points are of another network, checkpoint or agent than agent {agent} of {recording.path}. "
            "Give `fixed_points` this recording and this `agent`."
        )


def require_intact(recording: Recording) -> None:
    """Refuses a recording of an intervention, under which the intact network's points are not fixed."""
    if not recording.is_intact:
        raise UsageError(
            f"{recording.path} holds an intervention, and fixed points are those of the intact network. "
            "Give a recording without one."
        )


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
    points: np.ndarray,
    step: Function,
    jacobian: Function,
    split: Callable[[np.ndarray], dict[str, np.ndarray]],
    core: tuple[str, int],
) -> FixedPoints:
    """The `points` with their speeds and stability. `split` names the parts of a flat state."""
    speed = np.array([np.linalg.norm(step(point) - point) for point in points])
    eigenvalues = np.array([np.linalg.eigvals(jacobian(point)) for point in points], complex).reshape(points.shape)
    eigenvalues = np.take_along_axis(eigenvalues, np.argsort(-np.abs(eigenvalues), 1), 1)
    fixed, carry = speed < FIXED_SPEED, split(points)
    stable = fixed & (np.abs(eigenvalues) < 1).all(1)
    return FixedPoints(carry["hidden"], speed, fixed, stable, eigenvalues, carry, core)
