"""The rules of an algorithm's settings, applied to a whole run: to its one learner, or with teams to every side."""

from typing import Any

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import EnvSpec
from shoal.settings import completing
from shoal.settings.sections import Config
from shoal.support.errors import UsageError
from shoal.teams.match import Match
from shoal.teams.sides import check_groups, group_size, side_settings


def check_run(config: Config, spec: EnvSpec) -> None:
    """Raises `UsageError` for settings that cannot be trained with."""
    if not spec.teams:
        return config.algo.check_run(config, spec)

    for side in side_settings(config, spec):
        try:
            side.config.algo.check_run(side.config, side.spec)
        except UsageError as error:
            if "num_envs" not in side.config.algo.unused_keys(side.config):
                check_groups(config)  # A side's environments follow from that, so it is the likelier cause.
            seats = f", whose seats make {side.config.num_envs} environments"
            differs = side.config.num_envs != config.num_envs
            raise UsageError(f"For the side '{side.name}'{seats * differs}: {error}") from error


def unused_keys(config: Config, spec: EnvSpec) -> dict[str, str]:
    """Why each setting that has no effect has none. With teams, a run's setting is unused if no side uses it."""
    if not spec.teams:
        return completing.unused_keys(config, spec.num_agents) | _of_settings(config, "unused_keys")

    sides, by_side = side_settings(config, spec), {}
    for side in sides:
        general = completing.unused_keys(side.config, side.spec.num_agents)
        for key in ("algo.agent_id", "algo.share_parameters"):  # The game has several agents, if a team has one.
            general.pop(key, None)
        by_side[side.name] = general | _of_settings(side.config, "unused_keys")

    first, *others = by_side.values()
    reasons = {key: reason for key, reason in first.items() if all(key in own for own in others)}
    for side in sides:
        own = {f"teams.{side.name}.{key}": completing.reason_unused(key, by_side[side.name]) for key in side.own}
        reasons |= {key: reason for key, reason in own.items() if reason}
    return reasons


def derived_values(config: Config, spec: EnvSpec) -> dict[str, Any]:
    """Definite values for settings that depend on others. A team gets its own where they differ from the run's."""
    common = _of_settings(config, "derived_values")
    return common | {
        f"teams.{side.name}.{key}": value
        for side in (side_settings(config, spec) if spec.teams else ())
        for key, value in side.config.algo.derived_values(side.config).items()
        if value != common.get(key)
    }


def useful_devices(algorithm: Algorithm, available: int) -> int:
    """Over how many of the `available` devices it pays to split the work."""
    config, whole_episodes = algorithm.config, algorithm.rollout.whole_episodes
    if not isinstance(algorithm, Match):
        shares_work = algorithm.data_parallel or whole_episodes or getattr(config.algo, "side_by_side", False)
        return config.algo.useful_devices(config, algorithm.spec, available) if shares_work else 1

    learners = [side.algorithm for side in algorithm.sides]
    if whole_episodes:
        return min(useful_devices(learner, available) for learner in learners)
    fitting = [count for count in range(1, available + 1) if config.num_envs % (count * group_size(config)) == 0]
    return max((n for n in fitting if all(useful_devices(learner, n) == n for learner in learners)), default=1)


def _of_settings(config: Config, method: str) -> dict[str, Any]:
    """What a method of the `algo.*` settings gives for each key. A key without its `algo.` would do nothing."""
    values, kind = getattr(config.algo, method)(config), type(config.algo)
    for key in values.keys() & kind.model_fields.keys() - Config.model_fields.keys():
        raise UsageError(f"{kind.__name__}.{method} gives the key '{key}'. Write it in full, as 'algo.{key}'.")
    return values
