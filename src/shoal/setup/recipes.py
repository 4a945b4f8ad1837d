"""Defaults that follow from what a task is, whatever it is called. Their values are in `settings/recipes.yaml`."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from shoal.contracts import spaces
from shoal.contracts.types import EnvSpec
from shoal.envs.in_python.python_env import PythonEnv
from shoal.envs.registry import Environment
from shoal.networks import images
from shoal.settings import merging, syntax
from shoal.setup.requests import Request
from shoal.support.errors import UsageError


class Task(NamedTuple):
    """What is known of a task without playing it, so that no default depends on chance."""

    spec: EnvSpec
    in_python: bool
    states_limit: bool
    has_trials: bool = False
    has_physics: bool = False
    has_data: bool = False
    lacks_critic: bool = False

    @property
    def sides(self) -> int:
        return len(self.spec.teams) if self.spec.teams else 1

    @property
    def axes(self) -> set[int]:
        """The numbers of axes that the arrays of an observation have."""
        return {len(leaf.shape) for _, leaf in spaces.leaves(self.spec.observation)}

    @property
    def joints(self) -> int:
        return self.spec.full_mask.shape[-1] if self.spec.action.continuous else 0

    @property
    def has_screen(self) -> bool:
        parts = spaces.leaves(self.spec.observation)
        return any(leaf.dtype == "uint8" and images.is_large_image(leaf, 80) for _, leaf in parts)


class Trait(NamedTuple):
    meaning: str
    holds: Callable[[Task], bool]


TRAITS = {
    "python": Trait("It is a Python environment.", lambda task: task.in_python),
    "jax": Trait("It is a JAX environment.", lambda task: not task.in_python),
    "continuous": Trait("Its actions are a `Box`.", lambda task: task.spec.action.continuous),
    "discrete": Trait("Its actions are choices, at least in part.", lambda task: not task.spec.action.continuous),
    "one agent": Trait("It has one agent.", lambda task: task.spec.num_agents == 1),
    "team": Trait("It declares several agents, all on one side.", lambda task: task.spec.num_agents > task.sides == 1),
    "game": Trait("It declares two sides, which take turns.", lambda task: task.sides == 2 and task.spec.turns),
    "short episodes": Trait("Its longest time limit is 100 steps or fewer.", lambda task: task.spec.time_limit <= 100),
    "long episodes": Trait(
        "That limit is 500 or more. A Python environment must state it, or be given `env.time_limit`.",
        lambda task: task.states_limit and task.spec.time_limit >= 500,
    ),
    "few joints": Trait("Its action has choices, or at most two continuous numbers.", lambda task: task.joints <= 2),
    "body": Trait(
        "Its action has four or more, or it is a Brax or Playground environment of any name.",
        lambda task: task.joints >= 4 or task.has_physics,
    ),
    "vectors": Trait("No array of its observation has over one axis.", lambda task: task.axes <= {0, 1}),
    "screen": Trait(
        "An array of its observation is an image of bytes, at least 80 x 80.", lambda task: task.has_screen
    ),
    "planes": Trait("An array of its observation has three axes.", lambda task: 3 in task.axes),
    "trials": Trait("It is a NeuroGym task with targets, of any name.", lambda task: task.has_trials),
    "data": Trait("The run has a `data.path`.", lambda task: task.has_data),
    "clone": Trait(
        "`init.run` gives a whole actor, without a critic that has learnt from its play.",
        lambda task: task.lacks_critic,
    ),
}
"""The words by which a recipe chooses its tasks."""


def applied(request: Request, env: Environment, spec: EnvSpec) -> Request:
    """The request with its algorithm's recipe, beneath what the user gave. `spec` has the longest time limit."""
    in_python = isinstance(env, PythonEnv)
    task = Task(
        spec,
        in_python,
        states_limit=not (in_python and env.limit_is_default),
        has_trials=bool(getattr(env.inner, "scores", ())),
        has_physics=getattr(env.inner, "is_physics", False),
        has_data=bool(request.config.data.path),
        lacks_critic=request.sources.lacks_critic,
    )
    traits = {name for name, trait in TRAITS.items() if trait.holds(task)}
    config, tuned, defaults = merging.merge(request.sources, traits)
    return dataclasses.replace(request, config=config, tuned=tuned, defaults=defaults)


def notices(request: Request, in_use: Collection[str]) -> Iterator[str]:
    """A line that lists the settings `in_use` which a recipe, or the task's name, has chosen."""
    if values := {key: value for key, value in request.tuned.items() if key in in_use}:
        yield f"Tuned for this environment (tuned=false skips them): {syntax.as_words(values)}"


@contextlib.contextmanager
def named_in_refusals(request: Request) -> Iterator[None]:
    """Adds the chosen values to a refusal, since the user has not typed them and they may be its cause."""
    try:
        yield
    except UsageError as error:
        if not request.tuned:
            raise
        raise UsageError(" ".join([str(error), *notices(request, request.tuned)])) from error
