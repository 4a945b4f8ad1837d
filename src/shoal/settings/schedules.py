"""`schedule.KEY=[[STEP,VALUE],...]`: settings that change during a run."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from shoal.settings import syntax
from shoal.support.errors import UsageError

Schedule = list[list[Any]]
MOST_POINTS = 2000
MOST_STAGES = 64


def read(flat: Mapping[str, Any]) -> dict[str, Schedule]:
    """The schedules among these settings, each under the key that it moves. `null` removes one."""
    given = {key: points for key, points in flat.items() if key.startswith("schedule.") and points is not None}
    schedules = {key.removeprefix("schedule."): _checked(key, points) for key, points in given.items()}
    if len(stages(schedules)) > MOST_STAGES:
        raise UsageError(f"schedule.env.* makes {len(stages(schedules))} stages, but a run has at most {MOST_STAGES}.")
    return schedules


def _checked(key: str, points: Any) -> Schedule:
    if not key.startswith(("schedule.algo.", "schedule.env.")):
        raise UsageError(f"{key} cannot be: only algo.* and env.* settings have schedules, as in schedule.algo.lr.")
    is_list = isinstance(points, list | tuple)
    if not (is_list and points and all(isinstance(point, list | tuple) and len(point) == 2 for point in points)):
        raise UsageError(f"{key} must be a list of [STEP,VALUE] pairs, like [[0,0.01],[1e6,0]].")
    if len(points) > MOST_POINTS:
        raise UsageError(f"{key} has {len(points):,} points, but a schedule has at most {MOST_POINTS:,}.")
    for step, _ in points:
        if isinstance(step, bool) or not isinstance(step, int | float) or not 0 <= step < 2**53 or step % 1:
            raise UsageError(f"{key} has the step {str(step)[:40]}, but a step is a whole number from 0 up.")
    for (earlier, _), (later, _) in pairwise(points):
        if later <= earlier:
            raise UsageError(f"{key} is out of order: step {later:,} comes after {earlier:,}. Each must be higher.")
    return [[int(step), value] for step, value in points]


def of_section(schedules: Mapping[str, Schedule], section: str) -> dict[str, Schedule]:
    return {key: points for key, points in schedules.items() if key.startswith(f"{section}.")}


def stages(schedules: Mapping[str, Schedule]) -> dict[int, dict[str, Any]]:
    """From each step on, the `env.*` values that replace the plain ones. It is empty if none has a schedule."""
    moving = of_section(schedules, "env")
    starts = sorted({0, *(step for points in moving.values() for step, _ in points)}) if moving else []
    found: dict[int, dict[str, Any]] = {}
    for start in starts:
        values = {key: value for key, points in moving.items() for step, value in points if step <= start}
        if not found or syntax.show(values) != syntax.show(found[max(found)]):
            found[start] = values
    return found


def notices(schedules: Mapping[str, Schedule], given: Mapping[str, Any], steps: int) -> Iterator[str]:
    """Warnings about scheduled values that will have no effect."""
    for key, points in of_section(schedules, "algo").items():
        if given.get(key, points[0][1]) != points[0][1]:
            yield f"Warning: {key}={syntax.show(given[key])} has no effect, because schedule.{key} replaces it."
    asked = {key: points for key, points in schedules.items() if f"schedule.{key}" in given}
    if late := [start for start in stages(asked) if start >= steps]:
        yield f"Warning: the budget ends before the stage that begins at step {late[0]:,}."
