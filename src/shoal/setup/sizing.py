"""Defaults that suit the device, and that follow a raised `num_envs`, so that learning keeps its proportions.

An iteration that is `wider` times the usual, in a budget that is `longer` times the usual, takes batches that are
`longer` times as large, and `wider / longer` times as many of them. So the run makes as many updates as usual.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from shoal.contracts.types import EnvSpec
from shoal.envs.in_python.python_env import PythonEnv
from shoal.envs.registry import Environment
from shoal.ops import kernels, trees
from shoal.settings import schema, syntax
from shoal.settings.sections import Config
from shoal.setup.requests import Request

_MOST_ROLLOUT_BYTES = 2**28
"""The observations of one iteration that widening for a GPU may lead to. Their activations take many times more."""
_FEWEST_ITERATIONS = 1 / 8
"""The share of its usual iterations that a learner without replay keeps, by a longer default budget if need be."""


def sized(request: Request, env: Environment, saved: Collection[str] = ()) -> Request:
    """The request with its defaults sized, and a definite `sized_for`. Settings that a run has `saved` stay."""
    config, chosen = request.config, {*request.given, *saved}
    sized_for = config.sized_for or ("cpu" if isinstance(env, PythonEnv) or kernels.on_cpu() else "gpu")
    config = schema.updated(config, {"sized_for": sized_for})
    wider, longer = _factors(request, env.spec, chosen, sized_for)
    if wider == 1:
        return dataclasses.replace(request, config=config)

    def with_defaults(values: dict[str, Any]) -> Config:
        return schema.updated(config, {key: value for key, value in values.items() if key not in chosen})

    width_key = config.algo.width_key
    config = with_defaults({width_key: schema.flat(config)[width_key] * wider, "steps": config.steps * longer})
    config = with_defaults(config.algo.widened_values(config, env.spec, wider, longer))
    schedules = {
        key: points if f"schedule.{key}" in chosen else [[step * longer, value] for step, value in points]
        for key, points in config.schedule.items()
    }
    return dataclasses.replace(request, config=config.model_copy(update={"schedule": schedules}))


def notices(asked: Request, sized: Request) -> Iterator[str]:
    """A line that lists the defaults which sizing has changed."""
    before, after = (syntax.without(schema.flat(each.config), "sized_for", "schedule") for each in (asked, sized))
    if changed := {key: value for key, value in after.items() if syntax.show(value) != syntax.show(before.get(key))}:
        cause = "a GPU" if sized.config.sized_for == "gpu" else f"num_envs={sized.config.num_envs}"
        yield f"Sized for {cause} (sized_for=none skips this): {syntax.as_words(changed)}"


def _factors(request: Request, spec: EnvSpec, chosen: Collection[str], sized_for: str) -> tuple[int, int]:
    """How many times `wider` than usual an iteration is, and how many times `longer` the budget."""
    config = request.config
    if sized_for == "none" or config.episodes:
        return 1, 1

    # A budget that the user chose is never spent in fewer iterations by shoal's choice.
    in_budget = max(1, config.steps // _usual(request, "steps")) if "steps" in chosen else None
    if config.algo.width_key not in chosen:
        most = min(_gpu_factor(config, spec), in_budget or 2**31) if sized_for == "gpu" else 1
        factor = 2 ** (most.bit_length() - 1)
        return factor, factor
    if config.algo.width_key != "num_envs":
        return 1, 1

    length = getattr(config.algo, "rollout_length", None)
    shorter = min(1, length / _usual(request, "algo.rollout_length")) if length else 1
    wider = max(1, int(shorter * config.num_envs / _usual(request, "num_envs")))
    usual = schema.updated(config, {"num_envs": _usual(request, "num_envs")})
    for_gpu = config.algo.gpu_factor(usual) if sized_for == "gpu" else 1
    for_iterations = 1 if request.kind.replays else int(wider * _FEWEST_ITERATIONS)
    return wider, min(wider, in_budget or max(for_gpu, for_iterations))


def _gpu_factor(config: Config, spec: EnvSpec) -> int:
    steps = schema.flat(config)[config.algo.width_key] * getattr(config.algo, "rollout_length", 1)
    each = spec.num_agents * trees.size_in_bytes(spec.observation) + trees.size_in_bytes(spec.global_state)
    return max(1, min(config.algo.gpu_factor(config), _MOST_ROLLOUT_BYTES // (steps * each)))


def _usual(request: Request, key: str) -> int:
    """A setting's value if the user had not given it."""
    declared = dict(schema.fields(request.kind.Settings))[key].default
    return request.defaults.get(key) or (declared if isinstance(declared, int) else schema.flat(request.config)[key])
