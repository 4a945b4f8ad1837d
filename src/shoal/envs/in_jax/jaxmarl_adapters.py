"""Steps JaxMARL's tasks. Their `step` resets by itself, and one flag stands for both kinds of ending."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxmarl.environments.multi_agent_env import MultiAgentEnv
from jaxtyping import Array

from shoal.contracts import spaces
from shoal.contracts.layout import Layout
from shoal.contracts.types import TimeStep, Tree
from shoal.envs import gym_spaces, rivals
from shoal.envs.in_jax import wrappers
from shoal.envs.in_jax.jax_adapter import Adapter, any_key, merged, refuse_longer
from shoal.envs.reading import Reading


class WithoutReset(MultiAgentEnv):
    def step(self, key: Array, state: Any, actions: Any, reset_state: Any = None) -> Any:  # type: ignore[override]
        return self.step_env(key, state, actions)


class JaxMarl(Adapter):
    """The adapter for any JaxMARL task. `env` is the whole stack of wrappers, and `task` the layer with the rules."""

    overrun = 0
    """How many steps after its `max_steps` the task times out."""
    knows_endings = False
    """Whether `terminated` can tell a real ending on the last step from a time-out."""

    def __init__(self, native: Any, task: Any, time_limit: int | None, reading: Reading) -> None:
        super().__init__(reading)
        self.task = task
        self._task_state = wrappers.state_finder(native, task, _start)
        self._patient: Any = None
        self.timeout: float = math.inf
        self.env = self.single_episode(native)
        limit = self.apply_limit(time_limit)

        seen, state = jax.eval_shape(self.env.reset, any_key())
        seen = jax.eval_shape(self.by_agent, seen)
        players = self.players()
        observations = [
            self.observation_spec(seen[name], functools.partial(self.declared, agent))
            for name, agent in players.items()
        ]
        actions = tuple(gym_spaces.action(self.env.action_space(agent)) for agent in players.values())
        self.legal_moves = self.find_legal_moves(native, state)
        self.describe(Layout("named", tuple(players), tuple(observations), actions), limit, self.teams())

    def single_episode(self, native: Any) -> Any:
        return wrappers.rebuilt(native, lambda layer: wrappers.without_reset(layer, WithoutReset, self.reading))

    def reset(self, key: Array) -> tuple[Tree, TimeStep]:
        observation, state = self.env.reset(key)
        return (state, 0), self._timestep(observation, state, {})

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, TimeStep]:
        before, time = state
        actions = self.own_actions(self.layout.unpack_action(action))
        observation, after, rewards, dones, info = self.env.step(key, before, actions)
        done, agents = jnp.asarray(dones["__all__"], bool), self.players().values()
        terminated = self.terminated(self._task_state(after), done, time + 1)
        if self._patient:  # The same step under a longer limit. XLA keeps only what this flag needs of it.
            terminated |= done & self._patient.step(key, before, actions)[3]["__all__"]
        timestep = self._timestep(observation, after, info)._replace(
            reward=jnp.stack([jnp.reshape(rewards[agent], ()) for agent in agents]),
            terminated=terminated,
            truncated=done,
            alive=jnp.stack([~jnp.asarray(dones.get(agent, False), bool) | done for agent in agents]),
        )
        return (after, time + 1), self.conclude(timestep, self._task_state(after))

    def shares_reward(self) -> bool:
        """Whether the task hands every agent the very same array, which shows once no `jit` copies it."""
        shared = []

        def step(key: Array, state: Tree) -> None:
            action = jnp.zeros((self.spec.num_agents, *self.spec.action.action_shape), self.spec.action.action_dtype)
            with jax.disable_jit():
                rewards = self.task.step_env(key, state, self.own_actions(self.layout.unpack_action(action)))[2]
            shared.append(isinstance(rewards, dict) and len({id(rewards[a]) for a in self.players().values()}) == 1)

        jax.eval_shape(step, any_key(), jax.eval_shape(lambda: _start(self.task)))
        return any(shared)

    def own_limit(self) -> int | None:
        return self.task.max_steps + self.overrun if getattr(self.task, "max_steps", None) else None

    def apply_limit(self, time_limit: int | None) -> int | None:
        """Makes the task time out at the user's limit, and returns the limit that holds."""
        own = self.own_limit()
        if own and ("step_env" in vars(self.task) or isinstance(getattr(type(self.task), "max_steps", 0), property)):
            refuse_longer(time_limit, own, "Build it with a longer limit of its own.")
            self.timeout = own
        elif own:
            self.timeout = limit = time_limit or own
            if limit != own:
                self.env = wrappers.with_attribute(self.env, "max_steps", limit - self.overrun)
            if not self.knows_endings:
                self._patient = wrappers.with_attribute(self.env, "max_steps", limit - self.overrun + 1)
        return time_limit or own

    def mask_methods(self, native: Any) -> list[tuple[Any, str]]:
        """Each layer and method name that may give the legal moves, outermost first. Hanabi has its own name."""
        return [(layer, name) for layer in wrappers.layers(native) for name in ("get_avail_actions", "get_legal_moves")]

    def find_legal_moves(self, native: Any, state: Tree) -> Callable[[Tree], Any] | None:
        """A function from the stack's state to the legal moves, by the first of `mask_methods` that gives any."""
        for layer, name in self.mask_methods(native):
            method = getattr(layer, name) if wrappers.defines(layer, name) else None
            if method and getattr(method, "__func__", None) is not MultiAgentEnv.get_avail_actions:
                find = wrappers.state_finder(native, layer, _start)
                try:
                    if jax.eval_shape(method, find(state)):
                        return lambda state: method(find(state))
                except NotImplementedError:
                    continue
        return None

    def mask_in(self, observation: Any) -> Any:
        """The mask in the agents' observations, for a task that has no method for its legal moves."""
        return self.layout.mask_in(observation)

    def players(self) -> dict[Any, Any]:
        """shoal's name for each agent that learns, and the task's."""
        return {agent: agent for agent in self.env.agents}

    def teams(self) -> rivals.Teams:
        return None

    def by_agent(self, observation: Any) -> dict[str, Any]:
        return observation

    def own_actions(self, actions: dict[str, Any]) -> Any:
        return actions

    def declared(self, agent: Any) -> Any:
        return self.env.observation_space(agent)

    def terminated(self, state: Any, done: Array, time: Array) -> Array:
        # Under a wrapper that repeats actions, the task's clock runs ahead of shoal's.
        time = jnp.maximum(time, jnp.max(jnp.asarray(getattr(state, "step", 0))))
        return done & (time < self.timeout)

    def conclude(self, timestep: TimeStep, state: Any) -> TimeStep:
        return timestep

    def shown(self, state: Tree) -> Any:
        """What a recording keeps of the stack's state."""
        return state

    def _timestep(self, observation: Any, state: Tree, info: Any) -> TimeStep:
        observation = self.by_agent(observation)
        mask = self.legal_moves(state) if self.legal_moves else None
        if mask is None:
            mask = self.mask_in(observation)
        return TimeStep(
            self.layout.pack_observation(observation, jnp),
            action_mask=self.packed_mask(mask),
            global_state=observation.get("world_state"),
            info=merged(self.shown(state), info or {}),
        )


class Particles(JaxMarl):
    """The particle tasks, MPE, which only ever time out."""

    overrun, knows_endings = 1, True

    def teams(self) -> rivals.Teams:
        return rivals.of_particles(list(self.players()))

    def shares_reward(self) -> bool:
        return getattr(self.task, "local_ratio", None) == 0 or super().shares_reward()

    def animate(self, states: list[Tree], path: Path) -> None:
        from jaxmarl.environments.mpe.mpe_visualizer import MPEVisualizer

        MPEVisualizer(self.task, [self._task_state(state) for state, _ in states]).animate(str(path), view=False)


class Facmac(Particles):
    """FACMAC's predators and prey. The prey follow a script, whatever actions they are given."""

    def players(self) -> dict[Any, Any]:
        return {agent: agent for agent in self.task.adversaries}

    def own_actions(self, actions: dict[str, Any]) -> Any:
        return {prey: jnp.zeros(self.task.action_space(prey).shape) for prey in self.task.good_agents} | actions


class Battle(JaxMarl):
    """SMAX with agents on both sides. A battle terminates when a side is dead."""

    overrun, knows_endings = 1, True

    def teams(self) -> rivals.Teams:
        return rivals.grouped(list(self.players()), lambda unit: unit.partition("_")[0])

    def armies(self, state: Any) -> list[Array]:
        return jnp.split(state.unit_alive, [self.task.num_allies])

    def terminated(self, state: Any, done: Array, time: Array) -> Array:
        allies, enemies = self.armies(state)
        return ~allies.any() | ~enemies.any()


class Smax(Battle):
    """SMAX against scripted enemies."""

    metrics = ("win_rate",)

    def armies(self, state: Any) -> list[Array]:
        return super().armies(state.state)

    def shares_reward(self) -> bool:
        return True

    def conclude(self, timestep: TimeStep, state: Any) -> TimeStep:
        allies, enemies = self.armies(state)
        return timestep._replace(
            alive=allies,
            info=timestep.info | {"win_rate": jnp.float32(allies.any() & ~enemies.any())},
        )

    def shown(self, state: Tree) -> Any:
        return self._task_state(state).state

    def animate(self, states: list[Tree], path: Path) -> None:
        from jaxmarl.viz.visualizer import SMAXVisualizer

        # One frame a step. The suite can also draw the eight world steps between, but takes minutes over it.
        worlds = [self.shown(state) for state, _ in states]
        frames = [(None, w, dict(zip(self.task.all_agents, w.prev_attack_actions, strict=True))) for w in worlds]
        visualizer = SMAXVisualizer(self.task, frames)
        visualizer.have_expanded = True
        visualizer.animate(str(path), view=False)


class MultiAgentBrax(JaxMarl):
    def apply_limit(self, time_limit: int | None) -> int | None:
        from shoal.envs.in_jax.brax import single_episode

        self.env, limit = single_episode(self.env, time_limit)
        return limit

    def shares_reward(self) -> bool:
        return True

    def terminated(self, state: Any, done: Array, time: Array) -> Array:
        from shoal.envs.in_jax.brax import timed_out

        return done & ~timed_out(state)

    def shown(self, state: Tree) -> Any:
        return self._task_state(state).metrics


class Kitchen(JaxMarl):
    """Overcooked, which only times out. It declares bytes up to 255, but shows planes of 0 and 1, and small counts."""

    knows_endings = True

    def declared(self, agent: Any) -> Any:
        space = super().declared(agent)  # A wrapper's may be another.
        return spaces.Box(0, 1) if getattr(space, "shape", None) == self.task.observation_space(agent).shape else space

    def conclude(self, timestep: TimeStep, state: Any) -> TimeStep:
        if not (weight := getattr(self.task, "shaped_reward_weight", 0)):
            return timestep
        shaped = jnp.stack([timestep.info[f"shaped_reward.{agent}"] for agent in self.players().values()])
        return timestep._replace(reward=timestep.reward + weight * shaped)


class Hanabi(JaxMarl):
    waits_by_acting = True

    def _timestep(self, observation: Any, state: Tree, info: Any) -> TimeStep:
        timestep, game = super()._timestep(observation, state, info), self._task_state(state)
        return timestep._replace(
            acting=jnp.arange(self.task.num_agents) == game.seat_order[game.cur_player_idx.argmax()]
        )


class Navigation(JaxMarl):
    knows_endings = True

    def find_legal_moves(self, native: Any, state: Tree) -> None:
        """Finds none: JaxNav forbids nothing, and its mask has two entries even where there are fifteen choices."""

    def shares_reward(self) -> bool:
        return self.task.rew_lambda == 0

    def terminated(self, state: Any, done: Array, time: Array) -> Array:
        stopped = state.goal_reached | state.move_term | state.term
        return super().terminated(state, done, time) | (done & stopped.all())


class Rounds(JaxMarl):
    """A task of a fixed number of rounds, each of a fixed length."""

    def apply_limit(self, time_limit: int | None) -> int:
        self.timeout = own = self.task.num_inner_steps * self.task.num_outer_steps
        refuse_longer(time_limit, own, "Raise env.num_inner_steps or env.num_outer_steps.")
        return time_limit or own


class Storm(Rounds):
    """The STORM games, whose agents are numbers that index their observations, actions and rewards."""

    def players(self) -> dict[Any, Any]:
        return {f"agent_{agent}": agent for agent in self.env.agents}

    def by_agent(self, observation: Any) -> dict[str, Any]:
        return {name: observation[agent] for name, agent in self.players().items()}

    def own_actions(self, actions: dict[str, Any]) -> Any:
        return tuple(actions.values())


class GridStorm(Storm):
    def by_agent(self, observation: Any) -> dict[str, Any]:
        views, inventories = observation["observations"], observation["inventory"].T
        return super().by_agent([{"observation": a, "inventory": b} for a, b in zip(views, inventories, strict=True)])


def _start(layer: Any) -> Tree:
    return layer.reset(any_key())[1]
