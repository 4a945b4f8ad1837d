"""PettingZoo's parallel API. An agent that has left stays in the arrays, dead, with zeros for its observation."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from shoal.envs import gym_spaces
from shoal.errors import UsageError
from shoal.layout import Layout
from shoal.spaces import ArraySpec
from shoal.types import TimeStep


def make_pettingzoo(task: str, options: dict[str, Any]) -> ParallelEnv:
    try:
        module = importlib.import_module(task)
    except ImportError as error:
        raise UsageError(
            f"Cannot import '{task}' ({error}). Name a module with a parallel_env, such as mpe2.simple_spread_v3."
        ) from None
    return module.parallel_env(**options)


class PettingZoo:
    seedable = True

    def __init__(self, native: ParallelEnv, time_limit: int | None, conventions: int) -> None:
        self.env, agents = native, native.possible_agents
        if time_limit and hasattr(native.unwrapped, "max_cycles"):
            native.unwrapped.max_cycles = time_limit
        self.time_limit = getattr(native.unwrapped, "max_cycles", None)
        # The convention for masks wraps the observation proper: {"observation": ..., "action_mask": ...}.
        spaces = [native.observation_space(agent) for agent in agents]
        wrapped = all(isinstance(space, Mapping) and set(space) == {"observation", "action_mask"} for space in spaces)
        spaces = [space["observation"] for space in spaces] if wrapped else spaces
        actions = tuple(gym_spaces.action(native.action_space(agent)) for agent in agents)
        self.layout = Layout(
            "named",
            tuple(agents),
            tuple(map(gym_spaces.observation, spaces)),
            actions,
            "observation" if wrapped else None,
        )
        native.reset(seed=0)
        try:
            state = native.state()
            self.global_state: ArraySpec | None = ArraySpec.of(state.shape, state.dtype)
        except Exception:  # Environments without a state raise whatever they like.
            self.global_state = None

    def reset(self, seed: int | None) -> TimeStep:
        observations, infos = self.env.reset(seed=seed)
        return self._timestep(observations, infos, set(self.env.agents))

    def step(self, action: dict[Any, np.ndarray]) -> TimeStep:
        acting = {agent: gym_spaces.cast(action[agent], self.env.action_space(agent)) for agent in self.env.agents}
        observations, rewards, terminations, truncations, infos = self.env.step(acting)
        cut = {agent for agent, truncated in truncations.items() if truncated and not terminations.get(agent)}
        staying = {agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))}
        return self._timestep(observations, infos, staying or cut)._replace(
            reward=[float(np.reshape(rewards.get(agent, 0.0), ())) for agent in self.layout.agents],
            terminated=not staying and not cut,
            truncated=not staying,
        )

    def info(self, timestep: TimeStep) -> Any:
        return timestep.info

    def _timestep(self, observations: dict[Any, Any], infos: dict[Any, Any], alive: set[Any]) -> TimeStep:
        for agent in alive - observations.keys():
            raise ValueError(f"it gave no observation for the living agent {agent!r}")
        seen, told = self.layout.mask_in(observations), self.layout.mask_in(infos)
        return TimeStep(
            observations,
            alive=np.array([agent in alive for agent in self.layout.agents]),
            action_mask={agent: told[agent] if seen[agent] is None else seen[agent] for agent in alive},
            global_state=self.global_state and np.array(self.env.state(), self.global_state.dtype),
            info=infos,
        )


adapt = PettingZoo
