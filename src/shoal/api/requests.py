"""Merges the sources of settings, and then settles those that depend on the environment and the machine."""

from dataclasses import dataclass
from typing import Any

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.spaces import Box, Discrete, MultiDiscrete
from shoal.contracts.types import EnvSpec, Steps
from shoal.envs import registry
from shoal.envs.python_env import PythonEnv
from shoal.settings import catalogue, schema, syntax
from shoal.settings.sections import Config
from shoal.support import imports
from shoal.support.errors import UsageError, unknown

_CODE_KEYS = ("algorithm", "net.encoder", "critic.encoder")
_SCORE_NAMES = ("step", "policy", "episodes", "return", "returns", "length", "lengths", "dropped_episodes")


@dataclass(frozen=True)
class Request:
    """Valid settings, before the environment has been made."""

    kind: type[Algorithm]
    config: Config
    given: dict[str, Any]
    tuned: dict[str, Any]

    @property
    def env_settings(self) -> dict[str, Any]:
        return self.config.env.model_dump()


def named_code(settings: dict[str, Any]) -> dict[str, str]:
    """The settings that would import code of their own choosing."""
    keys = [key for key in settings if key in _CODE_KEYS or key.startswith("algo.")]
    found = {
        key: settings[key] for key in keys if isinstance(settings[key], str) and imports.is_reference(settings[key])
    }
    environment = str(settings.get("environment", ""))
    return found | ({"environment": environment} if registry.names_code(environment) else {})


def algorithm_class(name: str) -> type[Algorithm]:
    presets = catalogue.presets()
    if name not in presets and not imports.is_reference(name):
        raise unknown("algorithm", name, presets)
    kind = imports.load(presets[name].reference if name in presets else name)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(f"{name} is not a subclass of shoal.Algorithm.")
    return kind


def request(given: dict[str, Any], tune: bool = True) -> Request:
    """Later sources win: defaults, the algorithm's preset, tuned values, then what the user gave.

    Stored settings are complete, and are read without `tune` so that a later release's tuning cannot reach them.
    """
    if not given.keys() & catalogue.DEFAULT_RUN.keys():
        given = catalogue.DEFAULT_RUN | given
    for key in catalogue.DEFAULT_RUN:
        if not isinstance(given.get(key), str):
            raise UsageError(f"No {key} is given. Name both, as in: shoal train ppo gymnax/CartPole-v1")
    given = given | {key: imports.absolute(reference) for key, reference in named_code(given).items()}
    name, environment = given["algorithm"], given["environment"]
    syntax.check_storable(given)
    kind = algorithm_class(name)
    preset = kind.defaults | (catalogue.presets()[name].settings if name in catalogue.presets() else {})
    if kind.actions == (Box,):
        preset |= registry.continuous_settings(environment)

    def merged(tuned: dict[str, Any]) -> Config:
        values = preset | tuned | given
        inherited = {f"critic.{key[4:]}": value for key, value in values.items() if key.startswith("net.")}
        return schema.validate(inherited | values, kind.Settings)

    tuned = catalogue.tuned(name, environment) if tune and merged({}).tuned else {}
    return Request(kind, merged(tuned), given, {key: value for key, value in tuned.items() if key not in given})


def settle(
    request: Request, env: Any, available: int, earlier: int | None = None, processes: int = 1
) -> tuple[Algorithm, dict[str, Any]]:
    """The algorithm, ready to train, and every setting that applies to it as a definite value."""
    spec = env.spec
    _check_actions(request, spec)
    check_greedy(request)
    config = request.config
    draft = request.kind(config, spec)
    unused = _unused(config, spec.num_agents) | unused_by(env) | draft.unused()
    if not draft.replays:
        unused["checkpoint.replay"] = f"{config.algorithm} has no replay"
    if isinstance(draft.rollout, Steps):
        unused["episodes"] = f"{config.algorithm} does not play whole episodes"
    elif config.episodes and "steps" not in request.given:
        config = config.model_copy(update={"steps": config.episodes * spec.time_limit})
    refuse_unused(request.given, unused)
    check_info(config, env)
    metrics = ["return", "length", *spec.metrics, *config.eval.info]
    if config.eval.metric not in (None, *metrics):
        remedy = f"Choose from {', '.join(metrics)}, or for a key of the info add eval.info=[{config.eval.metric}]."
        raise unknown("eval.metric", config.eval.metric, metrics, remedy)
    devices = _devices(draft, env, available, earlier, processes)
    every = config.eval.every or max(1, config.steps // 10)
    absolute = config.eval.absolute_episodes
    values = (
        schema.flat(config)
        | draft.derived()
        | {
            "devices": devices,
            "env.time_limit": spec.time_limit,
            "env.team_reward": env.team_reward,
            "eval.every": every,
            "eval.metric": config.eval.metric or ("win_rate" if "win_rate" in metrics else "return"),
            "eval.absolute_episodes": 10 * config.eval.episodes if absolute is None else absolute,
            "checkpoint.every": config.checkpoint.every or every,
        }
    )
    algorithm = request.kind(
        schema.validate(values | {"devices": 1 if vectorises(draft, env) else devices}, request.kind.Settings), spec
    )
    algorithm.check()
    return algorithm, {key: value for key, value in values.items() if not _reason(key, unused)}


def _devices(algorithm: Algorithm, env: Any, available: int, earlier: int | None, processes: int) -> int:
    """Unless told otherwise, as many as the run used `earlier`, or as many of those `available` as pay."""
    config = algorithm.config
    if isinstance(env, PythonEnv):
        if processes > 1:
            raise UsageError("Several processes can train only on a JAX environment. For a Python one, use `workers`.")
        if (config.devices or 1) > 1:
            raise UsageError("A Python environment trains on one device. Use `workers` to step it in parallel.")
        return 1
    if vectorises(algorithm, env):
        split, useful = "num_seeds", max(n for n in range(1, available + 1) if config.num_seeds % n == 0)
    else:
        split, useful = "num_envs", algorithm.useful_devices(available)
    usual = earlier if earlier and earlier <= available else useful
    devices = available if processes > 1 else config.devices or usual
    if isinstance(algorithm.rollout, Steps) and getattr(config, split) % devices:
        raise UsageError(f"{split}={getattr(config, split)} does not divide over devices={devices}. Change either.")
    return devices


def vectorises(algorithm: Algorithm, env: Any) -> bool:
    """Whether several seeds advance in one computation, each whole on a device. Otherwise they take turns."""
    return algorithm.config.num_seeds > 1 and isinstance(algorithm.rollout, Steps) and not isinstance(env, PythonEnv)


def check_info(config: Config, env: Any) -> None:
    """A Python environment's keys show only when it is played."""
    for key in config.eval.info:
        if key in _SCORE_NAMES:
            raise UsageError(f"eval.info cannot log '{key}', since shoal uses that name. Rename the key.")
        if not isinstance(env, PythonEnv) and key not in env.shapes[1].info:
            raise unknown("eval.info key", key, env.shapes[1].info)


def check_greedy(request: Request) -> None:
    if request.kind.deterministic and not request.config.eval.greedy:
        raise UsageError(
            f"eval.greedy=false has no effect, because the policy of {request.config.algorithm} is deterministic."
        )


def _check_actions(request: Request, spec: EnvSpec) -> None:
    if not isinstance(spec.action, request.kind.actions):
        suited = [name for name in catalogue.presets() if isinstance(spec.action, algorithm_class(name).actions)]
        kind = {Box: "continuous", Discrete: "discrete", MultiDiscrete: "multi-discrete"}[type(spec.action)]
        raise UsageError(
            f"{request.config.algorithm} cannot learn the {kind} actions of {request.config.environment}. "
            f"These algorithms can: {', '.join(suited)}."
        )


def unused_by(env: Any) -> dict[str, str]:
    return {} if isinstance(env, PythonEnv) else {"workers": "this is a JAX environment"}


def refuse_unused(given: dict[str, Any], unused: dict[str, str]) -> None:
    for key in given:
        if reason := _reason(key, unused):
            raise UsageError(f"{key} has no effect here, because {reason}. Remove it.")


def _unused(config: Config, agents: int) -> dict[str, str]:
    reasons = {} if config.init.run else {"init.checkpoint": "init.run is not set"}
    if agents == 1:
        reasons |= dict.fromkeys(["algo.share_parameters", "algo.agent_id"], "there is only one agent")
    elif not config.algo.share_parameters:
        reasons["algo.agent_id"] = "each agent has its own parameters"
    for name, net in (("net", config.net), ("critic", config.critic)):
        if net.core == "none":
            reasons |= dict.fromkeys([f"{name}.core_size", f"{name}.post"], f"{name}.core is none")
        if net.encoder != "cnn":
            reasons |= dict.fromkeys([f"{name}.channels", f"{name}.image_axis"], f"{name}.encoder is not cnn")
    return reasons


def _reason(key: str, unused: dict[str, str]) -> str | None:
    return unused.get(key) or unused.get(key.partition(".")[0])
