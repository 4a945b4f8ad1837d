"""Where a network's state stands still, or nearly (Sussillo and Barak 2013), and how those points are drawn."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import optimize

from shoal.analysis.activity.geometry import Components
from shoal.analysis.activity.variables import Activity, Values
from shoal.analysis.pages import Section
from shoal.support.errors import UsageError

FIXED_SPEED = 1e-5
_SAME_DISTANCE = 0.02
"""As a share of the length of a typical recorded state."""
_MOST_STEPS = 200
_TRAJECTORIES = 60
_LISTED = 12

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


def section(points: FixedPoints, activity: Activity, components: Components, values: Values) -> Section:
    if points.hidden.shape[1] != activity.hidden.shape[-1]:
        raise UsageError("These fixed points are of a network of another width than the recording's.")
    if not len(points.speed):
        return Section("dynamics", "Fixed points", "No fixed or slow point was found near the recorded activity.")
    kinds = np.where(points.stable, "stable", np.where(points.fixed, "unstable", "slow"))
    centre, plane = activity.hidden[activity.present].mean(0, float), [0, min(1, len(components.loadings) - 1)]
    placed = (points.hidden - centre) @ components.loadings[plane].T
    played = np.flatnonzero(activity.present.any(1))[:_TRAJECTORIES]
    x, y = np.moveaxis(components.trajectories[played][..., plane], -1, 0)

    figure = Figure((10, 4.2))
    space, spectrum = figure.subplots(1, 2, width_ratios=[3, 2])
    space.plot(x.T, y.T, color="0.85", linewidth=0.5, zorder=1)
    dots = space.scatter(x, y, 8, values.table[played], cmap=values.colour_map, zorder=2)
    figure.colorbar(dots, ax=space, label=values.label)
    angles = np.linspace(0, 2 * np.pi, 200)
    spectrum.plot(np.cos(angles), np.sin(angles), color="0.6", linewidth=1)
    for kind, marker, colour in (("stable", "o", "black"), ("unstable", "X", "C3"), ("slow", "D", "C1")):
        if (chosen := kinds == kind).any():
            space.scatter(*placed[chosen].T, 70, colour, marker=marker, edgecolors="white", label=kind, zorder=3)
            eigenvalues = points.eigenvalues[chosen][:_LISTED]
            spectrum.scatter(eigenvalues.real, eigenvalues.imag, 9, colour, marker=marker, alpha=0.6, linewidths=0)
    for number, place in enumerate(placed[:_LISTED]):
        space.annotate(str(number), place, (6, 5), textcoords="offset points")
    space.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    space.set(xlabel="component 1", ylabel="component 2")
    spectrum.set(xlabel="real part of eigenvalue", ylabel="imaginary part", aspect="equal")

    largest, growing = np.abs(points.eigenvalues[:, 0]), (np.abs(points.eigenvalues) > 1).sum(1)
    numbers = [
        {"point": at, "kind": kinds[at], "speed": points.speed[at], "largest_eigenvalue": largest[at]}
        | {f"unit_{unit}": value for unit, value in enumerate(points.hidden[at])}
        for at in range(len(kinds))
    ]
    table = [
        {
            "Point": str(at),
            "Kind": str(kinds[at]),
            "Speed": f"{points.speed[at]:.1e}",
            "Largest |eigenvalue|": f"{largest[at]:.3f}",
            "Growing directions": str(growing[at]),
        }
        for at in range(min(len(kinds), _LISTED))
    ]
    caption = (
        f"{points.fixed.sum()} fixed and {(~points.fixed).sum()} slow point(s) under a constant input, without noise. "
        "A small push along an eigenvalue outside the circle grows. Points may lie far off this plane."
    )
    return Section("dynamics", "Fixed points", caption, figure, numbers, table)
