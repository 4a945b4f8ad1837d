"""Defaults that follow from what a task is, whatever it is called. Their values are in `settings/recipes.yaml`."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from shoal.contracts import spaces
from shoal.envs.in_python.python_env import PythonEnv
from shoal.envs.registry import Environment
from shoal.settings import merging, syntax
from shoal.setup.requests import Request


class Trait(NamedTuple):
    meaning: str
    holds: Callable[[Environment], bool]


def _axes(env: Environment) -> set[int]:
    """The numbers of axes that the arrays of an observation have."""
    return {len(leaf.shape) for _, leaf in spaces.leaves(env.spec.observation)}


TRAITS = {
    "python": Trait("It is a Python environment.", lambda env: isinstance(env, PythonEnv)),
    "jax": Trait("It is a JAX environment.", lambda env: not isinstance(env, PythonEnv)),
    "continuous": Trait("Its actions are a `Box`.", lambda env: env.spec.action.continuous),
    "discrete": Trait("Its actions are choices.", lambda env: not env.spec.action.continuous),
    "one agent": Trait("It has one agent.", lambda env: env.spec.num_agents == 1),
    "team": Trait(
        "It has several agents, and no opponents.", lambda env: env.spec.num_agents > 1 and not env.spec.teams
    ),
    "game": Trait("It has opponents, who take turns.", lambda env: bool(env.spec.teams) and env.spec.turns),
    "short episodes": Trait("Its time limit is 100 steps or fewer.", lambda env: env.spec.time_limit <= 100),
    "long episodes": Trait("Its time limit is 500 steps or more.", lambda env: env.spec.time_limit >= 500),
    "vectors": Trait("No array of its observation has over one axis.", lambda env: _axes(env) <= {0, 1}),
    "board": Trait("An array of its observation has three axes.", lambda env: 3 in _axes(env)),
}
"""The words by which a recipe chooses its tasks. None is measured by playing, so none depends on chance."""


def applied(request: Request, env: Environment) -> Request:
    """The request with its algorithm's recipe for this task, beneath whatever the user gave."""
    traits = {name for name, trait in TRAITS.items() if trait.holds(env)}
    config, tuned, defaults = merging.merge(request.sources, traits)
    return dataclasses.replace(request, config=config, tuned=tuned, defaults=defaults)


def notices(request: Request, in_use: Collection[str]) -> Iterator[str]:
    """A line that lists the settings `in_use` which a recipe, or the task's name, has chosen."""
    if values := {key: value for key, value in request.tuned.items() if key in in_use}:
        yield f"Tuned for this environment (tuned=false skips them): {syntax.as_words(values)}"
