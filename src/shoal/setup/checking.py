"""`shoal check`: plays an environment at random, and says where it breaks the contract."""

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from shoal.contracts import spaces
from shoal.contracts.types import Behaviour, Carry, EnvSpec, TimeStep
from shoal.envs.in_python.python_env import PythonEnv
from shoal.settings import rosters
from shoal.setup.environments import make_env
from shoal.setup.random_play import Budget, Outcome, RandomPlay
from shoal.support.errors import TrainingError, UsageError
from shoal.training.playing.audit import Audit
from shoal.training.playing.compiled_collector import CompiledCollector
from shoal.training.programs import cache

BUDGET = Budget(episodes=3, steps=1000, seconds=8)


class _Idle:
    """A policy whose actions random play replaces."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec

    def initial_carry(self) -> Carry:
        return {}

    def act(self, weights: Any, carry: Carry, timestep: TimeStep, key: Any, control: Any) -> Any:
        return (
            carry,
            self._spec.action.random_action(timestep.action_mask, jnp.zeros(self._spec.full_mask.shape)),
            {},
        )


def check(name: str, settings: dict[str, Any]) -> list[str]:
    """Facts about a sound environment. Raises `UsageError` with what is wrong with any other."""
    for key in settings:
        if not key.startswith("env."):
            raise UsageError(f"check takes only env.* settings, not {key}.")
    env, outcome, audit, warnings = _play(name, settings)
    spec, played = env.spec, outcome.lengths > 0
    shapes = ", ".join(f"{path} {leaf.shape}".strip() for path, leaf in spaces.leaves(spec.observation))
    kind = "Python" if isinstance(env, PythonEnv) else "JAX"
    notes = []
    if unfinished := (outcome.running & played).sum():
        notes.append(f"{unfinished} episode(s) had not ended after {BUDGET.steps:,} steps or {BUDGET.seconds} seconds.")
    elif not outcome.terminated:
        notes.append("no episode terminated, so only the time limit ended them.")
    if len(outcome.starts) == 1 < played.sum():
        notes.append("different seeds gave the same first observation.")
    if not audit.largest_reward:
        if env.team_reward and spec.num_agents > 1:
            _, _, audit, warnings = _play(name, settings | {"env.team_reward": False})
        cancelled = "the agents' rewards always sum to zero, so env.team_reward leaves none."
        notes.append(cancelled if audit.largest_reward else "every reward was zero.")
    return [
        f"{name} is a {kind} environment that runs, but see the warnings."
        if warnings
        else f"{name} is a sound {kind} environment.",
        f"Agents: {spec.num_agents}. Observation: {shapes}. Action: {spec.action}. Time limit: {spec.time_limit}.",
        *([f"Teams: {', '.join(f'{name} {list(own)}' for name, own in spec.teams.items())}."] if spec.teams else []),
        *(["The agents take turns."] if spec.turns else []),
        f"Random play earned {np.mean(outcome.returns[played]):.4g} in "
        f"{np.mean(outcome.lengths[played]):.4g} steps on average.",
        *warnings,
        *(f"Note: {note}" for note in notes),
    ]


def _play(name: str, settings: dict[str, Any]) -> tuple[Any, Outcome, Audit, list[str]]:
    warnings: list[str] = []
    with contextlib.closing(make_env(name, settings)) as env:
        rosters.check_members(env.spec.teams or {}, env.spec.num_agents)
        play = RandomPlay(Audit(env.spec, None, env.limit_is_default, warnings.append), BUDGET)
        if isinstance(env, PythonEnv):
            try:
                outcome = play.in_python(env, lambda: make_env(name, settings))
            except TrainingError as error:
                raise UsageError(str(error)) from error
        else:
            cache.enable_cache()
            outcome = play.in_jax(CompiledCollector(env, _Idle(env.spec)), Behaviour({}))
    if outcome.non_finite:
        raise UsageError(outcome.non_finite)
    return env, outcome, play.audit, warnings
