"""Jumanji's tasks by name, with the scenarios of Level-Based Foraging and the robot warehouse."""

import re
from typing import Any

import jumanji
from jumanji.environments.routing.lbf import LevelBasedForaging
from jumanji.environments.routing.lbf.generator import RandomGenerator as ForagingGenerator
from jumanji.environments.routing.robot_warehouse import RobotWarehouse
from jumanji.environments.routing.robot_warehouse.generator import RandomGenerator as WarehouseGenerator
from jumanji.wrappers import MultiToSingleWrapper

from shoal.envs.in_jax import jumanji_adapters as adapters
from shoal.envs.in_jax import wrappers
from shoal.envs.reading import Reading
from shoal.envs.registry import built_with, refuse_unknown
from shoal.support.errors import UsageError, unknown
from shoal.support.libraries import is_instance

_FORAGING = re.compile(r"(?:(?P<sight>\d+)s-)?(?P<size>\d+)x(?P=size)-(?P<players>\d+)p-(?P<food>\d+)f(?P<coop>-coop)?")
_WAREHOUSE = re.compile(r"(?P<size>tiny|small|medium|large)-(?P<agents>[1-9]\d*)ag(?:-(?P<level>easy|hard))?")
_SHELVES = {"tiny": (1, 3), "small": (2, 3), "medium": (2, 5), "large": (3, 5)}
"""The rows and columns of shelves in each size of warehouse."""
_REQUESTS_PER_AGENT = {"easy": 2, None: 1, "hard": 0.5}


def make_jumanji(task: str, options: dict[str, Any]) -> Any:
    if task not in jumanji.registered_environments():
        raise unknown("Jumanji environment", task, sorted(jumanji.registered_environments()))

    def build(**keywords: Any) -> Any:
        if task == "Sokoban-v0" and "generator" not in keywords:
            _require_levels()
        return jumanji.make(task, **keywords)

    return built_with(build, options)


def _require_levels() -> None:
    """Refuses Sokoban until its levels are downloaded. Offline, the suite's own attempt goes on for a long time."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("InstaDeepAI/boxoban-levels", "unfiltered-train.npy"), str):
        raise UsageError(
            "This task needs a download of Sokoban's levels. With the network in reach, run once: "
            "python -c \"import jumanji; jumanji.make('Sokoban-v0')\""
        )


def make_lbf(task: str, options: dict[str, Any]) -> LevelBasedForaging:
    match = _FORAGING.fullmatch(task)
    if not match:
        raise UsageError(
            f"Unknown scenario 'lbf/{task}'. Names read [2s-]GxG-Pp-Ff[-coop], as in lbf/2s-8x8-2p-2f-coop."
        )
    refuse_unknown(options, ["max_agent_level", "grid_observation", "normalize_reward", "penalty"])
    options = dict(options)
    generator = ForagingGenerator(
        grid_size=int(match["size"]),
        num_agents=int(match["players"]),
        num_food=int(match["food"]),
        fov=int(match["sight"] or match["size"]),
        max_agent_level=options.pop("max_agent_level", 2),
        force_coop=bool(match["coop"]),
    )
    return LevelBasedForaging(generator, time_limit=100, **options)


def make_rware(task: str, options: dict[str, Any]) -> RobotWarehouse:
    match = _WAREHOUSE.fullmatch(task)
    if not match:
        raise UsageError(
            f"Unknown warehouse 'rware/{task}'. Names read tiny|small|medium|large-Nag[-easy|-hard], "
            "as in rware/tiny-4ag-easy."
        )
    agents, (rows, columns) = int(match["agents"]), _SHELVES[match["size"]]
    scenario = {
        "shelf_rows": rows,
        "shelf_columns": columns,
        "column_height": 8,
        "num_agents": agents,
        "sensor_range": 1,
        "request_queue_size": max(1, int(agents * _REQUESTS_PER_AGENT[match["level"]])),
    }
    refuse_unknown(options, scenario)
    return RobotWarehouse(WarehouseGenerator(**scenario | options), time_limit=500)


def adapt(native: Any, time_limit: int | None, reading: Reading) -> adapters.Jumanji:
    stack = wrappers.layers(native)
    vehicles = next((layer.action_spec.shape[0] for layer in stack if is_instance(layer, "MultiCVRP", "jumanji")), None)
    agents = getattr(native, "num_agents", vehicles)
    joined = any(isinstance(layer, MultiToSingleWrapper) for layer in stack)
    is_team = getattr(native.action_spec, "shape", ())[:1] == (agents,) and not joined
    return (adapters.Team if is_team else adapters.Solo)(native, time_limit, reading)
