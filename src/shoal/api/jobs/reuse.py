"""Which runs can use each other's compiled programs."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.api.jobs.planning import Plan
from shoal.api.trust import users_code
from shoal.settings import rosters, syntax
from shoal.training.coefficients import coefficients_of
from shoal.training.programs.program_cache import NO_CACHE, ProgramCache

_ONLY_ON_THE_HOST = ("steps", "episodes", "workers", "checkpoint", "log", "eval.every", "eval.absolute_episodes")


def structure(plan: Plan) -> dict[str, str]:
    """Its settings as text, without those that differ between seeds. Of a coefficient, only the shape is left."""
    config = plan.algorithm.config
    numbers = coefficients_of(config.algo, config.schedule)
    data = {f"{prefix}algo.{name}": np.shape(numbers[name]) for name in numbers for prefix in ("", "schedule.")}
    shared = syntax.without(plan.settings, "seed", "num_seeds", "label", "devices")
    return {key: str(data[key]) if key in data else syntax.show(value) for key, value in shared.items()}


def program_cache(plan: Plan, envs: Sequence[Any]) -> ProgramCache:
    """For a run in these environments. Scripts and frozen opponents are compiled in, and so is the user's code."""
    config = plan.algorithm.config
    if users_code(syntax.without(plan.settings, "environment")) or rosters.fixed_players(config) - {rosters.RANDOM}:
        return NO_CACHE

    @functools.cache
    def environment() -> str:
        texts = [f"{env.spec}{env.traced_text() if hasattr(env, 'traced_text') else ''}" for env in envs]
        return hashlib.sha256("".join(texts).encode()).hexdigest()

    # With teams, a side's settings hold coefficients of their own, which may derive from the budget.
    compiled_in = plan.settings if config.teams else syntax.without(structure(plan), *_ONLY_ON_THE_HOST)
    return ProgramCache.of(syntax.dump(syntax.without(compiled_in, "seed") | {"devices": config.devices}), environment)
