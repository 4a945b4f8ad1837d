"""Finds the time limits that Python suites keep in their environments and wrappers, and replaces them.

The suites offer no public way to read or change most of these limits, so the attributes that hold them are named here.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from shoal.envs.in_python.python_wrappers import has, own
from shoal.support.libraries import is_instance

_REPEATS = {
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipObservation": "_skip",
    "RepeatAction": "num_repeats",
    "FrameSkipV1": "num_frames",
    "FrameSkipParallelV1": "_low",
}
"""Wrappers that take several inner steps for each of their own, and the attribute that holds the fewest."""


class Limit(NamedTuple):
    steps: Any
    """The longest episode that it allows, in its own layer's steps."""
    replace: Callable[[int], None]


def settle(stack: list[Any], find: Callable[[Any], Limit | None], time_limit: int | None) -> int | None:
    """Returns the environment's own limit, and replaces it with `time_limit` if that differs.

    A resumed run, like every instance after the first, passes the own limit back in, and that must change nothing.
    """
    limits, repeats = [], 1
    for layer in stack:
        limit = find(layer)
        if limit and isinstance(limit.steps, Real) and 0 < float(limit.steps) < math.inf:
            limits.append((limit, repeats))
        repeats *= own(layer).get(_REPEATS.get(type(layer).__name__, ""), 1)
    shortest = min((math.ceil(limit.steps / repeats) for limit, repeats in limits), default=None)
    if time_limit and time_limit != shortest:
        for limit, repeats in limits:
            limit.replace(time_limit * repeats)
    return shortest


def attribute(layer: Any, name: str) -> Limit | None:
    return Limit(getattr(layer, name), partial(setattr, layer, name)) if has(layer, name) else None


def time_limit_wrapper(layer: Any) -> Limit | None:
    """The limit of Gymnasium's `TimeLimit`, if the layer is one."""
    return attribute(layer, "_max_episode_steps") if is_instance(layer, "TimeLimit", "gymnasium") else None


def atari(game: Any) -> Limit:
    def lift(steps: int) -> None:
        # It counts frames, of which a step or a reset may take a random number, so shoal does the counting instead.
        game.ale.setInt("max_num_frames_per_episode", 0)
        game.load_game()

    skip = game._frameskip[0] if isinstance(game._frameskip, tuple) else game._frameskip
    return Limit(game.ale.getInt("max_num_frames_per_episode") / skip, lift)


def minigrid(grid: Any) -> Limit:
    """The limit of a MiniGrid task, which must have been reset: BabyAI allows time for each errand of a mission."""

    def fix(steps: int) -> None:
        grid.max_steps, grid.fixed_max_steps = steps, True

    if getattr(grid, "fixed_max_steps", True) or not hasattr(grid, "instr_kinds"):
        return Limit(grid.max_steps, fix)
    clauses = 4 if "seq" in grid.instr_kinds else 2 if "and" in grid.instr_kinds else 1
    most_errands = clauses * (2 if "putnext" in grid.action_kinds else 1)
    return Limit(grid.max_steps // grid.num_navs_needed(grid.instrs) * most_errands, fix)


def dm_control(layer: Any) -> Limit | None:
    """dm_control's limit: steps in its suite, and in its composer seconds, whose sum may fall just short of it."""
    if has(layer, "_time_limit") and has(layer, "control_timestep") and not has(layer, "_step_limit"):
        steps = round(layer._time_limit / layer.control_timestep(), 6)
        return Limit(steps + 1, lambda _: setattr(layer, "_time_limit", math.inf))
    return attribute(layer, "_step_limit")
