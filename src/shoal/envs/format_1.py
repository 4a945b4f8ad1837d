"""How runs of format 1 (`conventions=1`) read their environments: each adapter's differences from today's.

Such a run must go on seeing what it was trained with, so none of this may change. Each function imports its own suite,
since suites are optional and a worker process does without JAX.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from shoal.contracts.layout import Layout, with_image_scale
from shoal.contracts.types import EnvSpec, TimeStep, Tree
from shoal.envs import dm_specs
from shoal.envs.in_python import python_env, python_limits
from shoal.envs.reading import Reading


def _spec(spec: EnvSpec) -> EnvSpec:
    """The spec with all agents in one team, and every byte divided by 255 whatever its bound."""
    observation, global_state = with_image_scale((spec.observation, spec.global_state))
    return dataclasses.replace(spec, observation=observation, global_state=global_state, teams=None)


def _jax_env(env: Any, time_limit: int | None, team_reward: bool, reading: Reading) -> Any:
    """Completes a JAX environment, ignoring the bounds of its spaces and the `start` of its choices."""
    from shoal.envs.in_jax import jax_adapter, jax_env

    class JaxEnv(jax_env.JaxEnv):
        def first_choice(self) -> Any:
            return np.int32(0)

    if isinstance(env, jax_adapter.Adapter):
        env.layout = env.layout.without_bounds()
        env.spec = dataclasses.replace(env.spec, layout=env.layout)
    completed = JaxEnv(env, time_limit, team_reward, reading)
    completed.spec = _spec(completed.spec)
    return completed


def _without_reset(env: Any, plain: type) -> Any:
    """The stack with the `step` of `plain` in the place of each task's, even one that extends its base class's."""
    from shoal.envs.in_jax import wrappers

    def change(layer: Any) -> Any:
        return wrappers.with_bases(layer, (plain, type(layer))) if wrappers.has_step_env(layer, plain) else layer

    return wrappers.rebuilt(env, change)


def _gymnax(native: Any, time_limit: int | None, reading: Reading) -> Any:
    """Adapts a gymnax environment, obeying no mask."""
    from shoal.envs.in_jax import gymnax

    class Gymnax(gymnax.Gymnax):
        def single_episode(self, env: Any) -> Any:
            return _without_reset(env, gymnax.WithoutReset)

        def packed_mask(self, raw: Any) -> None:
            return None

    return Gymnax(native, time_limit, reading)


class _Physics:
    """In Brax and Playground, a wrapper's time-out is a termination, and an automatic reset goes unnoticed."""

    def refuse_hidden_reset(self, start: Any) -> None:
        pass

    def terminated(self, state: Any, done: Any) -> Any:
        return done


def _brax(native: Any, time_limit: int | None, reading: Reading) -> Any:
    """Adapts a Brax environment, removing only the outermost of the suite's wrappers."""
    from brax.envs.wrappers.training import AutoResetWrapper, EpisodeWrapper, VmapWrapper

    from shoal.envs.in_jax import brax

    class Brax(_Physics, brax.Brax):
        pass

    own_limit = None
    while isinstance(native, AutoResetWrapper | VmapWrapper | EpisodeWrapper):
        own_limit = native.episode_length if isinstance(native, EpisodeWrapper) else own_limit
        native = native.env
    return Brax(native, time_limit or own_limit, reading)


def _playground(native: Any, time_limit: int | None, reading: Reading) -> Any:
    """Adapts a Playground environment, removing no wrapper and repeating no action."""
    from shoal.envs.in_jax import playground

    class Playground(_Physics, playground.Playground):
        pass

    return Playground(native, time_limit or playground.config_of(native).get("episode_length"), reading)


def _jumanji(native: Any, time_limit: int | None, reading: Reading) -> Any:
    """Adapts a Jumanji environment. Only foraging and the warehouse are teams, and only with no wrapper."""
    from jumanji.environments.routing.lbf import LevelBasedForaging
    from jumanji.environments.routing.robot_warehouse import RobotWarehouse

    from shoal.envs.in_jax import jumanji_adapters as adapters
    from shoal.envs.in_jax import wrappers

    class Jumanji(adapters.Jumanji):
        """Every wrapper stays, and only the outermost layer hears of the time limit."""

        def single_episode(self, native: Any) -> Any:
            return native

        def apply_limit(self, time_limit: int | None) -> int:
            limit = time_limit or getattr(self.env, "time_limit", None) or EnvSpec.time_limit
            self.env = wrappers.replaced(self.env, time_limit=limit + 1)
            return limit

    class Team(Jumanji, adapters.Team):
        pass

    class Solo(Jumanji, adapters.Solo):
        """A mask is obeyed as it is if it has a flag for each option of each choice, and otherwise ignored."""

        def arrange(self, seen: Tree) -> Layout:
            layout = Layout("single", ("agent",), (self.spec_of(seen),), (dm_specs.action(self.env.action_spec),))
            self.masked = adapters.mask_shape(seen) == layout.action.full_mask.shape
            return layout

    return (Team if isinstance(native, LevelBasedForaging | RobotWarehouse) else Solo)(native, time_limit, reading)


def _jaxmarl(native: Any, time_limit: int | None, reading: Reading) -> Any:
    """Adapts a JaxMARL environment, telling only three families apart and not looking inside a wrapper."""
    from shoal.envs.in_jax import jaxmarl
    from shoal.envs.in_jax import jaxmarl_adapters as adapters

    class JaxMarl(adapters.JaxMarl):
        """The task keeps its own limit, and any ending from then on is a time-out. Only one method gives a mask."""

        def single_episode(self, native: Any) -> Any:
            return _without_reset(native, adapters.WithoutReset)

        def apply_limit(self, time_limit: int | None) -> int | None:
            self.timeout = self.own_limit() or EnvSpec.time_limit
            return time_limit or self.own_limit()

        def terminated(self, state: Any, done: Any, time: Any) -> Any:
            return done & (time < self.timeout)

        def mask_methods(self, native: Any) -> list[tuple[Any, str]]:
            return [(native, "get_avail_actions")]

        def mask_in(self, observation: Any) -> None:
            return None

        def shares_reward(self) -> bool:
            return False

    class Particles(JaxMarl, adapters.Particles):
        def conclude(self, timestep: TimeStep, state: Any) -> TimeStep:
            return timestep._replace(terminated=False, truncated=False)

    class Smax(adapters.Smax, JaxMarl):
        def conclude(self, timestep: TimeStep, state: Any) -> TimeStep:
            return super().conclude(timestep, state)._replace(truncated=False)

    class MultiAgentBrax(adapters.MultiAgentBrax, JaxMarl):
        pass

    adapter = jaxmarl.adapter_for(native, {"EnemySMAX": Smax, "SimpleMPE": Particles, "MABraxEnv": MultiAgentBrax})
    return (adapter or JaxMarl)(native, native, time_limit, reading)


class _PythonEnv(python_env.PythonEnv):
    """Completes a Python environment, ignoring the bounds of its spaces."""

    def __init__(
        self, adapter: python_env.Adapter, time_limit: int | None, team_reward: bool, reading: Reading
    ) -> None:
        adapter.layout = adapter.layout.without_bounds()
        super().__init__(adapter, time_limit, team_reward, reading)
        self.spec = _spec(self.spec)


class _Gymnasium:
    """In Gymnasium, no scale is corrected, no wrapper is inspected, and only the innermost `TimeLimit` counts."""

    def with_true_scales(self, observation: Any, stack: list[Any]) -> Any:
        return observation

    def inspect_wrappers(self, stack: list[Any]) -> None:
        pass

    def apply_limit(self, stack: list[Any], time_limit: int | None) -> int | None:
        steps = None
        for limit in filter(None, map(python_limits.time_limit_wrapper, stack)):
            steps = time_limit or limit.steps
            limit.replace(steps)
        return steps


def _gymnasium(native: Any, time_limit: int | None, reading: Reading) -> Any:
    from shoal.envs.in_python import gymnasium

    class Gymnasium(_Gymnasium, gymnasium.Gymnasium):
        pass

    return Gymnasium(native, time_limit, reading)


def _vector(native: Any, rebuild: Any, reading: Reading) -> Any:
    from shoal.envs.in_python import vector

    class VectorRow(_Gymnasium, vector.VectorRow):
        pass

    return vector.adapt(native, rebuild, reading, VectorRow)


def _pettingzoo(native: Any, time_limit: int | None, reading: Reading) -> Any:
    """Adapts a PettingZoo game, inspecting no wrapper. Only the unwrapped game's `max_cycles` is a limit."""
    from pettingzoo import AECEnv

    from shoal.envs.in_python import pettingzoo

    class PettingZoo(pettingzoo.PettingZoo):
        def inspect_wrappers(self, stack: list[Any]) -> None:
            pass

        def apply_limit(self, stack: list[Any], time_limit: int | None) -> int | None:
            if time_limit and hasattr(self.env.unwrapped, "max_cycles"):
                self.env.unwrapped.max_cycles = time_limit
            return getattr(self.env.unwrapped, "max_cycles", None)

    class TakingTurns(PettingZoo, pettingzoo.TakingTurns):
        pass

    return (TakingTurns if isinstance(native, AECEnv) else PettingZoo)(native, time_limit, reading)


def _dm_env(native: Any, rebuild: Any, reading: Reading, time_limit: int | None) -> Any:
    """Adapts a dm_env environment, looking for no limit, no `action_masks` and no reset during a step."""
    from shoal.envs.in_python import dm_env

    class DmEnv(dm_env.DmEnv):
        def layers(self, native: Any) -> list[Any]:
            return []

        def refuse_hidden_reset(self, step: Any) -> None:
            pass

    return DmEnv(native, rebuild, reading, time_limit)


FORMAT_1_ADAPTERS: dict[str, Callable[..., Any]] = {
    "jax_env": _jax_env,
    "gymnax": _gymnax,
    "brax": _brax,
    "playground": _playground,
    "jumanji": _jumanji,
    "jaxmarl": _jaxmarl,
    "python_env": _PythonEnv,
    "gymnasium": _gymnasium,
    "vector": _vector,
    "pettingzoo": _pettingzoo,
    "dm_env": _dm_env,
}
"""What takes the place of `adapt` in the module of each name."""
