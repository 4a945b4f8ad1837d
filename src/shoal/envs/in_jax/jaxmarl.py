"""JaxMARL's tasks by name, and which adapter suits each."""

import math
from collections.abc import Mapping
from typing import Any

import jaxmarl
from jaxmarl import environments as tasks
from jaxmarl.environments.smax import smax_env

from shoal.envs.in_jax import jaxmarl_adapters as adapters
from shoal.envs.in_jax import wrappers
from shoal.envs.reading import Reading
from shoal.envs.registry import keywords_of, refuse_unknown
from shoal.support.errors import UsageError, unknown

_BRAX_TASKS = ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3")
_KITCHENS = {"overcooked": tasks.overcooked_layouts, "overcooked_v2": tasks.overcooked_v2_layouts}
_DECIDED_BY_MAP = ("num_allies", "num_enemies", "smacv2_position_generation", "smacv2_unit_type_generation")

# By the name of a class, since some exist only with Brax installed. A subclass comes before its base.
_FAMILIES: dict[str, type[adapters.JaxMarl]] = {
    "EnemySMAX": adapters.Smax,
    "SMAX": adapters.Battle,
    "SimpleFacmacMPE": adapters.Facmac,
    "SimpleMPE": adapters.Particles,
    "MABraxEnv": adapters.MultiAgentBrax,
    "Overcooked": adapters.Kitchen,
    "OvercookedV2": adapters.Kitchen,
    "HanabiEnv": adapters.Hanabi,
    "JaxNav": adapters.Navigation,
    "CoinGame": adapters.Rounds,
    "InTheGrid": adapters.GridStorm,
    "InTheGrid_2p": adapters.Storm,
    "InTheMatrix": adapters.Storm,
}


def make_jaxmarl(task: str, options: dict[str, Any], reading: Reading) -> Any:
    if task in _BRAX_TASKS:
        import brax  # noqa: F401  JaxMARL does not require it, and without it would call the task unknown.
    elif task not in jaxmarl.registered_envs:
        raise unknown("JaxMARL environment", task, jaxmarl.registered_envs)
    elif task.startswith("JaxRobotarium") and not tasks.SUBMODULE_ENVIRONMENTS:
        raise UsageError("This task needs the package 'jaxrobotarium', which JaxMARL does not bring. Install that.")
    elif task == "LearnedPolicyEnemySMAX" and not {"policy", "params"} <= options.keys():
        raise UsageError("This task needs the enemy's network and weights. Build it in a factory of your own.")
    if task in _KITCHENS:
        return _kitchen(task, options)
    env = jaxmarl.make(task, **options)
    if isinstance(env, tasks.SimpleMPE):  # It takes any keyword without a word, and stores those that it knows.
        named = keywords_of(type(env))
        refuse_unknown(options, sorted({*named, *vars(env)}))
        _refuse_ignored(
            reading, [name for name in options if name not in named and vars(env)[name] is not options[name]]
        )
    return env


def _kitchen(task: str, options: dict[str, Any]) -> Any:
    kind = tasks.Overcooked if task == "overcooked" else tasks.OvercookedV2
    refuse_unknown(options, [*keywords_of(kind), "shaped_reward"])
    if isinstance(layout := options.get("layout"), str):
        if layout not in _KITCHENS[task]:
            raise unknown("Overcooked layout", layout, _KITCHENS[task])
        options = options | {"layout": _KITCHENS[task][layout]}
    weight = options.get("shaped_reward", 0)
    if type(weight) not in (int, float) or not math.isfinite(weight):
        raise UsageError(
            f"env.shaped_reward is the weight of the shaped reward, a number like 1 or 0.5, not {weight!r}."
        )
    env: Any = jaxmarl.make(task, **{name: value for name, value in options.items() if name != "shaped_reward"})
    env.shaped_reward_weight = weight  # For the adapter.
    return env


def make_smax(task: str, options: dict[str, Any], reading: Reading) -> Any:
    if task not in smax_env.MAP_NAME_TO_SCENARIO:
        raise unknown("SMAX map", task, smax_env.MAP_NAME_TO_SCENARIO)
    refuse_unknown(options, [*keywords_of(tasks.HeuristicEnemySMAX), *keywords_of(tasks.SMAX)])
    _refuse_ignored(reading, [name for name in options if name in _DECIDED_BY_MAP])
    return jaxmarl.make("HeuristicEnemySMAX", scenario=smax_env.map_name_to_scenario(task), **options)


def _refuse_ignored(reading: Reading, names: list[str]) -> None:
    for name in names:
        cause = f"env.{name} has no effect, because the task decides that itself."
        reading.refuse("unused_option", cause, "Remove it.")


def adapter_for(layer: Any, families: Mapping[str, type[adapters.JaxMarl]]) -> type[adapters.JaxMarl] | None:
    """The adapter of the first family that has this layer among its tasks, if any does."""
    bases = {base.__name__ for base in type(layer).__mro__ if wrappers.is_stock(base)}
    if "CTRolloutManager" in bases:
        raise wrappers.refusal(layer, "it batches and pads, which shoal does itself")
    return next((adapter for name, adapter in families.items() if name in bases), None)


def adapt(native: Any, time_limit: int | None, reading: Reading) -> adapters.JaxMarl:
    for layer in wrappers.layers(native):
        if adapter := adapter_for(layer, _FAMILIES):
            return adapter(native, layer, time_limit, reading)
    return adapters.JaxMarl(native, wrappers.innermost(native, tasks.MultiAgentEnv), time_limit, reading)
