"""`shoal check`: plays an environment at random, and says where it breaks the contract."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from shoal import spaces
from shoal.api.environments import make_env
from shoal.envs.jax_env import JaxEnv
from shoal.errors import UsageError, describe
from shoal.spaces import Box
from shoal.types import EnvSpec, TimeStep

_SEEDS = (1, 2, 3, 1)
_MOST_STEPS = 1000


def check(name: str, settings: dict[str, Any]) -> list[str]:
    """Facts about a sound environment. Raises `UsageError` with what is wrong with any other."""
    for key in settings:
        if not key.startswith("env."):
            raise UsageError(f"check takes only env.* settings, not {key}.")
    with contextlib.closing(make_env(name, settings)) as env, contextlib.redirect_stdout(sys.stderr):
        reset, step = _stateful(env) if isinstance(env, JaxEnv) else (env.reset, env.step)
        episodes = [list(_play(env.spec, reset, step, seed)) for seed in _SEEDS]
    spec, returns = env.spec, [sum(float(step.reward.mean()) for step in episode) for episode in episodes]
    shapes = ", ".join(f"{path} {leaf.shape}".strip() for path, leaf in spaces.leaves(spec.observation))
    facts = [
        f"{name} is a sound {'JAX' if isinstance(env, JaxEnv) else 'Python'} environment.",
        f"Agents: {spec.num_agents}. Observation: {shapes}. Action: {spec.action}. Time limit: {spec.time_limit}.",
        f"Random play earned {np.mean(returns[:-1]):.4g} in "
        f"{np.mean([len(e) - 1 for e in episodes[:-1]]):.4g} steps on average.",
    ]
    if not _same(episodes[0], episodes[-1]):
        facts.append("Warning: the same seed and actions gave different episodes, so scores will not be repeatable.")
    if all(_same(episodes[0][:1], episode[:1]) for episode in episodes):
        facts.append("Note: different seeds gave the same first observation.")
    if not any(episode[-1].terminated for episode in episodes):
        facts.append("Note: no episode terminated, so only the time limit ended them.")
    if not any(step.reward.any() for episode in episodes for step in episode):
        facts.append("Note: every reward was zero.")
    return facts


def _stateful(env: JaxEnv) -> tuple[Callable[[int], TimeStep], Callable[[np.ndarray], TimeStep]]:
    """Under `jit` and `vmap`, as training runs it."""
    compiled_reset, compiled_step = jax.jit(jax.vmap(env.reset)), jax.jit(jax.vmap(env.step))
    held: dict[str, Any] = {}

    def unbatch(state: Any, timestep: TimeStep) -> TimeStep:
        held["state"] = state
        return jax.tree.map(lambda leaf: np.asarray(leaf)[0], timestep)

    def reset(seed: int) -> TimeStep:
        held["keys"] = iter(np.asarray(jax.random.split(jax.random.PRNGKey(seed), (_MOST_STEPS + 1, 1))))
        return unbatch(*compiled_reset(next(held["keys"])))

    return reset, lambda action: unbatch(*compiled_step(held["state"], action[None], next(held["keys"])))


def _play(spec: EnvSpec, reset: Any, step: Any, seed: int) -> Iterator[TimeStep]:
    rng, timestep = np.random.default_rng(seed), None
    for time in range(_MOST_STEPS + 1):
        where = f"step {time}" if time else "reset"
        try:
            timestep = reset(seed) if timestep is None else step(_random_action(spec, timestep.action_mask, rng))
        except Exception as error:
            raise UsageError(f"The environment failed at {where} with {describe(error)}") from error
        for part in ("observation", "reward", "global_state"):
            for path, leaf in spaces.leaves(getattr(timestep, part), part):
                if leaf is not None and not np.isfinite(leaf).all():
                    raise UsageError(f"The environment's {path} holds NaN or inf at {where}.")
        stuck = timestep.alive & ~timestep.action_mask.any(-1).reshape(spec.num_agents, -1).all(-1)
        if stuck.any() and not timestep.done:
            raise UsageError(f"The action mask leaves agent {stuck.argmax()} no legal action at {where}.")
        yield timestep
        if timestep.done:
            return


def _random_action(spec: EnvSpec, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if isinstance(spec.action, Box):
        return spec.action.from_unit(rng.uniform(-1, 1, mask.shape)).astype(np.float32)
    return (rng.random(mask.shape) + mask).argmax(-1).astype(np.int32)


def _same(first: list[TimeStep], second: list[TimeStep]) -> bool:
    leaves = [jax.tree.leaves([(step.observation, step.reward) for step in episode]) for episode in (first, second)]
    return len(first) == len(second) and all(map(np.array_equal, *leaves))
