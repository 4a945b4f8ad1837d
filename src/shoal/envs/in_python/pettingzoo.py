"""The adapters for PettingZoo's two APIs. An agent that has left stays in the arrays, dead, and sees zeros."""

import importlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from shoal.contracts.layout import Layout, OutsideSpace
from shoal.contracts.spaces import ArraySpec, Codes
from shoal.contracts.types import TimeStep
from shoal.envs import gym_spaces, masks, rivals
from shoal.envs.in_python import python_limits, python_wrappers
from shoal.envs.reading import Reading
from shoal.support.errors import UsageError

Each = dict[Any, Any]
"""Something for each agent."""
_HIDE_ENDINGS = {
    "MultiEpisodeEnv": "joins several episodes into one",
    "MultiEpisodeParallelEnv": "joins several episodes into one",
    "black_death_par": "merges terminations and truncations",
}
_EXAMPLE = "Name an environment's module, such as mpe2.simple_spread_v3 or pettingzoo.classic.tictactoe_v3."


def make_pettingzoo(task: str, options: dict[str, Any]) -> Any:
    try:
        module = importlib.import_module(task)
    except ImportError as error:
        raise UsageError(f"Cannot import '{task}' ({error}). {_remedy(task, error.name or task)}") from None
    build = getattr(module, "parallel_env", None) or getattr(module, "env", None)
    if not callable(build):
        raise UsageError(f"'{task}' has no function parallel_env or env. {_EXAMPLE}")
    return build(**options)


def _remedy(task: str, missing: str) -> str:
    if missing == "mpe2":
        return "In shoal's checkout, run: pip install '.[pettingzoo]'"
    if f"{task}.".startswith(f"{missing}."):
        return _EXAMPLE
    package, family, *_ = f"{task}.".split(".")
    return f"Run: pip install 'pettingzoo[{family}]'" if package == "pettingzoo" else "Install what it needs."


class PettingZoo:
    """The adapter for PettingZoo's parallel API."""

    seedable, turns = True, False
    _new_limit: int | None = None
    _mask_declared: frozenset[Any] = frozenset()
    _mask_giver: Any = None

    def __init__(self, native: Any, time_limit: int | None, reading: Reading) -> None:
        self.env, self._reading, agents = native, reading, native.possible_agents
        stack = python_wrappers.layers(native)
        self.time_limit = self.apply_limit(stack, time_limit)
        # The convention for masks wraps the observation proper: {"observation": ..., "action_mask": ...}.
        spaces = [native.observation_space(agent) for agent in agents]
        wrapped = all(isinstance(space, Mapping) and set(space) == {"observation", "action_mask"} for space in spaces)
        spaces = [space["observation"] for space in spaces] if wrapped else spaces
        actions = tuple(gym_spaces.action(native.action_space(agent)) for agent in agents)
        self.layout = Layout(
            "named",
            tuple(agents),
            tuple(gym_spaces.observation(space, reading) for space in spaces),
            actions,
            "observation" if wrapped else None,
        )
        self.teams = self._teams(type(native.unwrapped).__module__)
        self._resets = python_wrappers.ResetWatch(native, reading)
        self.inspect_wrappers(stack)
        native.reset(seed=0)
        self.global_state = self._state_space()

    def apply_limit(self, stack: list[Any], time_limit: int | None) -> int | None:
        """Makes the game last until the user's limit, and returns its own."""
        _refuse_hidden_endings(stack)
        own = python_limits.settle(stack, self._limit, time_limit)
        self._new_limit = time_limit if time_limit != own else None
        return own

    def inspect_wrappers(self, stack: list[Any]) -> None:
        """Finds who declares a mask and which layer gives one, and starts to watch for resets during a step."""
        self._mask_declared = frozenset(
            agent for agent in self.layout.agents if gym_spaces.declares_mask(self.env.observation_space(agent))
        )
        self._mask_giver = python_wrappers.mask_giver(stack, self._action_spaces, self._reading)
        self._resets.start()

    def _state_space(self) -> ArraySpec | Codes | None:
        try:
            state, declared = self.env.state(), getattr(self.env, "state_space", None)
            numbers = ArraySpec.of(state.shape, state.dtype, gym_spaces.highest(declared))
        except Exception:  # Environments without a state raise whatever they like.
            return None
        holds_codes = self._reading.one_hot_codes and getattr(declared, "shape", None) == state.shape
        return (gym_spaces.codes(declared) if holds_codes else None) or numbers

    def _limit(self, layer: Any) -> python_limits.Limit | None:
        return python_limits.attribute(layer, "max_cycles")

    def _teams(self, module: str) -> rivals.Teams:
        if module.startswith(("mpe2.", "pettingzoo.mpe.")):
            return rivals.of_particles(self.layout.agents)
        game = module.startswith("pettingzoo.classic.") or (
            self.turns and not self.env.metadata.get("is_parallelizable")
        )
        return rivals.each_alone(self.layout.agents) if game and "hanabi" not in module else None

    def _reset(self, seed: int | None) -> tuple[Each, Each]:
        """Resets the game, and returns the observations and infos."""
        return self.env.reset(seed=seed)

    def _step(self, action: Each) -> tuple[Each, Each, Each, Each, Each]:
        """Steps the game, and returns the observations, rewards, terminations, truncations and infos."""
        return self.env.step({agent: self._cast(action, agent) for agent in self.env.agents})

    def _cast(self, action: Each, agent: Any) -> Any:
        return gym_spaces.cast(action[agent], self.env.action_space(agent))

    def reset(self, seed: int | None) -> TimeStep:
        observations, infos = self._reset(seed)
        self._resets.called = False
        if self._new_limit:  # A reset may build a new game inside, as cooperative_pong's does.
            python_limits.settle(python_wrappers.layers(self.env), self._limit, self._new_limit)
        return self._timestep(observations, infos, set(self.env.agents))

    def step(self, action: dict[Any, Any]) -> TimeStep:
        observations, rewards, terminations, truncations, infos = self._step(action)
        cut = {agent for agent, truncated in truncations.items() if truncated and not terminations.get(agent)}
        staying = {agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))}
        if self._resets.called:
            self._resets.report(bool(cut) and not staying)
        return self._timestep(observations, infos, staying or cut)._replace(
            reward=[float(np.reshape(rewards.get(agent, 0.0), ())) for agent in self.layout.agents],
            terminated=not staying and not cut,
            truncated=not staying,
        )

    def info(self, timestep: TimeStep) -> Any:
        return timestep.info

    def _action_spaces(self, layer: Any) -> Any:
        return callable(getattr(layer, "action_space", None)) and list(map(layer.action_space, self.layout.agents))

    def _timestep(self, observations: dict[Any, Any], infos: dict[Any, Any], alive: set[Any]) -> TimeStep:
        for agent in alive - observations.keys():
            raise OutsideSpace(f"it gave no observation for the living agent {agent!r}")
        seen, told = self.layout.mask_in(observations), self.layout.mask_in(infos)
        moving = alive & {self.env.agent_selection} if self.turns else alive
        legal = {agent: told[agent] if seen[agent] is None else seen[agent] for agent in moving}
        if moving and self._mask_giver is not None:
            given = python_wrappers.mask_from(self._mask_giver)
            if self.turns and not isinstance(given, Mapping):
                given = dict.fromkeys(moving, given)
            if not isinstance(given, Mapping):
                raise OutsideSpace("its action_masks() must give a dictionary with a mask for each agent")
            legal = {agent: given.get(agent) if mask is None else mask for agent, mask in legal.items()}
        for agent in (agent for agent in moving if legal[agent] is None):
            if agent in self._mask_declared:
                raise python_wrappers.missing_mask()
            masks.refuse_other_names(self._reading, self.layout.action, observations[agent], infos.get(agent))
        return TimeStep(
            observations,
            alive=np.array([agent in alive for agent in self.layout.agents]),
            action_mask=legal,
            global_state=self.global_state and self.env.state(),
            info=infos,
            acting=np.array([agent in moving for agent in self.layout.agents]) if self.turns else None,
        )


class _Accounts:
    """Checks that an episode's `rewards`, which shoal reads after each move, add up to what `last()` pays."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._earned: defaultdict[Any, float] = defaultdict(float)
        self._paid: defaultdict[Any, float] = defaultdict(float)
        self._turnover = 0.0
        """The sum of every reward's size, which bounds the rounding of a game that adds in float32."""

    def earn(self, rewards: Each) -> None:
        for agent, reward in rewards.items():
            amount = np.asarray(reward, float).item()
            self._earned[agent] += amount
            self._turnover += abs(amount)

    def settle(self, agent: Any, paid: Any) -> None:
        """Notes what `last()` pays an agent, and refuses a mismatch, unless this game's `last()` never pays."""
        self._paid[agent] += np.asarray(paid, float).item()
        earned, paid = self._earned[agent], self._paid[agent]
        if any(self._paid.values()) and abs(earned - paid) > 1e-5 * self._turnover:
            self._reading.refuse(
                "last_reward",
                "The game's `rewards`, which shoal reads after each move, do not add up to what `last()` pays.",
                f"So far {agent!r} has {earned:g} from the one and {paid:g} from the other. In `step`, zero the "
                "mover's `_cumulative_rewards`, set `rewards` to what this move earns, and call "
                "`_accumulate_rewards()` last.",
            )


class TakingTurns(PettingZoo):
    """The adapter for PettingZoo's agent-environment cycle. One step is one agent's move."""

    turns = True

    def _limit(self, layer: Any) -> python_limits.Limit | None:
        """The limit in moves, one per agent in a cycle. A new one lifts the game's far enough, and shoal counts."""
        limit = super()._limit(layer)
        return limit._replace(steps=limit.steps * len(self.env.possible_agents)) if limit and limit.steps else None

    def _reset(self, seed: int | None) -> tuple[Each, Each]:
        self.env.reset(seed=seed)
        self._accounts = _Accounts(self._reading)
        return self._observations(), dict(self.env.infos)

    def _step(self, action: Each) -> tuple[Each, Each, Each, Each, Each]:
        env = self.env
        self._move(self._cast(action, env.agent_selection))
        observations, rewards, infos = self._observations(), dict(env.rewards), dict(env.infos)
        terminations, truncations = dict(env.terminations), dict(env.truncations)
        ended = {agent for agent in env.agents if terminations[agent] or truncations[agent]}
        # While the game goes on, an agent that is out takes one empty turn to leave it.
        while env.agent_selection in ended and not ended.issuperset(env.agents):
            ended.remove(env.agent_selection)
            self._move(None)
            rewards |= {agent: rewards.get(agent, 0) + more for agent, more in env.rewards.items()}
            observations, infos = observations | self._observations(), infos | env.infos
        if ended.issuperset(env.agents):  # Each would be paid at one last, empty turn.
            for agent in env.agents:
                self._accounts.settle(agent, getattr(env, "_cumulative_rewards", {}).get(agent, 0))
        return observations, rewards, terminations, truncations, infos

    def _move(self, action: Any) -> None:
        env = self.env
        if hasattr(env, "_cumulative_rewards"):  # Without it, `last` fails.
            self._accounts.settle(env.agent_selection, env.last(observe=False)[1])
        env.step(action)
        self._accounts.earn(env.rewards)

    def _observations(self) -> Each:
        return {agent: self.env.observe(agent) for agent in self.env.agents}


def _refuse_hidden_endings(stack: list[Any]) -> None:
    for name in (type(layer).__name__ for layer in stack):
        if name in _HIDE_ENDINGS:
            raise UsageError(
                f"The wrapper {name} {_HIDE_ENDINGS[name]}, which hides how an episode ended. "
                "Remove it: shoal resets environments and pads agents that have left by itself."
            )


def adapt(native: AECEnv | ParallelEnv, time_limit: int | None, reading: Reading) -> PettingZoo:
    return (TakingTurns if isinstance(native, AECEnv) else PettingZoo)(native, time_limit, reading)
