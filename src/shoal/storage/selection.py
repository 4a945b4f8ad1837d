"""Which of a run's policies is meant: the best or the last, and which of those that it has at that step."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from shoal.storage.checkpoints import Checkpoint
from shoal.storage.run import readable_steps
from shoal.support.errors import UsageError, unknown


def _rank(score: float | None) -> float:
    return -math.inf if score is None else score


def improves(evaluation: dict[str, Any], best: dict[str, Any] | None) -> bool:
    """Whether an evaluation is the best so far. A tie goes to the later policy, which has trained for longer."""
    return best is None or _rank(evaluation["score"]) >= _rank(best["score"])


def _group(name: str) -> str:
    """The group of a policy: `NAME` for one called `NAME:N`."""
    return name.partition(":")[0]


def choices(names: list[str]) -> list[str]:
    """The names that choose a policy: each one's own, and each group's."""
    return sorted({*names, *map(_group, names)})


def choose_policy(wanted: str | None, names: list[str], scores: dict[str, float | None]) -> str:
    """The policy called `wanted`, or the best of the group `wanted:N`, or with `None` the best of all."""
    candidates = [name for name in names if wanted in (None, name, _group(name))]
    if not candidates:
        raise unknown("policy", wanted, choices(names))
    return max(sorted(candidates), key=lambda name: _rank(scores.get(name)))


def read_policy(run: Path, which: str | int, policy: str | None) -> tuple[int, str, dict[str, np.ndarray]]:
    """The step, name and arrays of a stored policy. `which` is `last`, `best` or a step."""
    steps = readable_steps(run)
    if not any(steps) and str(which) not in map(str, steps):
        raise UsageError(f"{run} has no checkpoint. Train or resume it first.")
    if str(which) not in ("last", "best", *map(str, steps)):
        raise UsageError(f"{run} has no checkpoint '{which}'. Choose from: last, best, {', '.join(map(str, steps))}.")
    checkpoint = Checkpoint(run, steps[-1] if which in ("last", "best") else int(which))
    notes = checkpoint.notes()
    step, group, evaluation = checkpoint.step, "last", notes["final"] or notes["latest"]
    if which == "best" and not (notes["final"] and improves(notes["final"], notes["best"])):
        if notes["best"] is None:
            raise UsageError(f"{run} has not been evaluated yet, so it has no best policy. Use the last checkpoint.")
        step, group, evaluation = notes["best"]["step"], "best", notes["best"]
    name = choose_policy(policy, notes["policies"], evaluation["scores"] if evaluation else {})
    return step, name, checkpoint.arrays("policies", f"{group}.{name}")
