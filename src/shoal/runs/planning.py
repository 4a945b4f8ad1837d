"""From a request and its environment to an algorithm that is ready to train, and the devices that it will use."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import EnvSpec, Steps
from shoal.envs.in_python.python_env import PythonEnv
from shoal.envs.registry import Source
from shoal.networks import images
from shoal.policies.opponents import Opponents
from shoal.runs.staging import Staged
from shoal.settings import completing, rosters, schema
from shoal.settings.sections import Config
from shoal.setup import requests, suitability
from shoal.storage.run import RunFolder
from shoal.support.errors import UsageError
from shoal.teams import building
from shoal.training.machine.placement import Placement


@dataclass(frozen=True)
class Plan:
    algorithm: Algorithm
    vectorised: bool
    """Whether several seeds advance in one computation, each whole on a device. Otherwise they take turns."""
    devices: int
    settings: dict[str, Any]
    """Every one that applies, as a definite value: what the run folder stores."""
    opponents: Opponents
    source: Source
    """The environment's id, or its factory."""


def make_algorithm(algorithm: str | type, env: Source, settings: Mapping[str, Any] | None = None) -> Any:
    """An algorithm as `train` would make it for one device, to call and test by itself.

    Args:
        algorithm: A name from `shoal list`, `file.py:name`, or a subclass of `Algorithm`.
        env: An id or a factory.
        settings: With dotted or nested keys.

    Returns:
        The algorithm, whose methods are pure functions.

    Example:
        >>> algorithm = shoal.make_algorithm("ppo", "gymnax/CartPole-v1", {"net.hidden": [8]})
        >>> algorithm.init_weights(key)["actor"]["head"]["kernel"].shape
        (8, 2)
    """
    request = requests.request(requests.gather(algorithm, env, settings, None, trust=False))
    staged = Staged(request, env)
    with contextlib.closing(staged.plain):
        return plan(request, staged, available=1).algorithm


def plan(
    request: requests.Request,
    staged: Staged,
    available: int,
    saved: Mapping[str, Any] = {},
    processes: int = 1,
    company: bool = False,
    opponents: Opponents | None = None,
) -> Plan:
    """`available` devices can be used, a resumed run has the settings `saved`, and `processes` train together.

    In `company`, other runs share its program.
    """
    config, env, spec = request.config, staged.plain, staged.spec
    suitability.check_actions(request, spec)
    spec = dataclasses.replace(spec, turns=suitability.takes_turns(request, env))
    suitability.check_greedy(request)
    suitability.check_info(config, staged.evaluated.env)
    config = schema.updated(config, images.default_encoders(config, spec) | staged.evaluation_settings())
    counts_steps = not config.episodes or "steps" in request.given
    if config.episodes and not counts_steps:
        _check_pool(config)
        config = schema.updated(config, {"steps": config.episodes * spec.time_limit})
    config, spec = _with_teams(config, spec, env)
    opponents = opponents or Opponents()

    def build(config: Config) -> Algorithm:
        return building.build(request.kind, config, spec, opponents)

    # Its rollout decides the devices, and its own methods may derive settings, so a draft comes first.
    draft = build(config)
    unused = _unused(draft, env)
    # What a run has stored stays, even if a later release knows that it has no effect.
    completing.refuse_unused({key: value for key, value in request.given.items() if key not in saved}, unused)
    vectorised = (
        (company or config.num_seeds > 1) and isinstance(draft.rollout, Steps) and not isinstance(env, PythonEnv)
    )
    devices = _devices(draft, env, vectorised, available, saved.get("devices"), processes)
    found = {
        "devices": 1 if vectorised else devices,
        "overlap": suitability.overlaps(draft, env),
        "env.time_limit": env.spec.time_limit,
        "env.team_reward": env.team_reward,
    }
    config = schema.updated(
        config, draft.derived() | found | completing.open_values(config, spec.metrics, counts_steps)
    )
    config = config.model_copy(update={"schedule": config.schedule | staged.derived()})
    algorithm = build(config)
    algorithm.check()
    for later in schema.along_schedules(config):
        build(later).check()
    stored = schema.flat(config) | {
        "devices": Placement.spread(config.num_seeds, devices).devices if vectorised else devices
    }
    return Plan(
        algorithm,
        vectorised,
        devices,
        {key: stored[key] for key in stored if key in saved or not completing.reason_unused(key, unused)},
        opponents,
        staged.source,
    )


def _check_pool(config: Config) -> None:
    if config.selfplay.pool and not config.selfplay.every:
        raise UsageError(
            "Versions join selfplay.pool at intervals of steps, and a budget in episodes does not say how many steps "
            "there will be. Give selfplay.every, or steps."
        )


def _with_teams(config: Config, spec: EnvSpec, env: Any) -> tuple[Config, EnvSpec]:
    """Both with every team listed. A spec with only one team lists none."""
    declared = spec.teams
    if declared and config.init.run and not config.teams:  # Weights of all the agents as one team fit only that.
        parent = RunFolder(config.init.run).spec()
        declared = declared if parent.teams else {"all": tuple(range(spec.num_agents))}
    teams = rosters.settle(config, declared, spec.num_agents)
    config = schema.updated(config, {f"teams.{name}.agents": agents for name, agents in teams.items()})
    rosters.check_players(config)
    config = schema.updated(config, rosters.open_values(config, getattr(env.inner, "self_play", False)))
    return config, dataclasses.replace(spec, teams=teams if len(teams) > 1 else None)


def _unused(algorithm: Algorithm, env: Any) -> dict[str, str]:
    config = algorithm.config
    unused = {} if algorithm.spec.teams else completing.unused_keys(config, env.spec.num_agents)
    unused |= rosters.unused_keys(config) | suitability.unused_by(env) | algorithm.unused()
    if not algorithm.replays:
        unused["checkpoint.replay"] = f"{config.algorithm} has no replay (its `replays` is false)"
    if isinstance(algorithm.rollout, Steps):
        unused |= dict.fromkeys(["episodes", "eval.every_episodes"], f"{config.algorithm} does not play whole episodes")
    return unused


def _devices(
    algorithm: Algorithm, env: Any, vectorised: bool, available: int, earlier: int | None, processes: int
) -> int:
    """Unless told otherwise, as many as the run used `earlier`, or as many of those `available` as pay."""
    config = algorithm.config
    if isinstance(env, PythonEnv):
        if processes > 1:
            raise UsageError("Several processes can train only on a JAX environment. For a Python one, use `workers`.")
        if (config.devices or 1) > 1:
            raise UsageError("A Python environment trains on one device. Use `workers` to step it in parallel.")
        return 1
    useful = available if vectorised else algorithm.useful_devices(available)
    usual = earlier if earlier and earlier <= available else useful
    devices = available if processes > 1 else config.devices or usual
    if isinstance(algorithm.rollout, Steps) and not vectorised and config.num_envs % devices:
        raise UsageError(f"num_envs={config.num_envs} does not divide over devices={devices}. Change either.")
    return devices
