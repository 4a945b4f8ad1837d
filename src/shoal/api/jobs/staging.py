"""The environments of a run: the plain one that evaluation plays, and those of `schedule.env.*` that training does."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from shoal.api.requests import Request
from shoal.contracts.types import EnvSpec
from shoal.envs import registry
from shoal.envs.registry import Source
from shoal.settings import schedules, schema, syntax
from shoal.settings.sections import Config
from shoal.support.errors import UsageError

_SPACES = ("num_agents", "observation", "action", "global_state", "teams", "turns")


class Stage(NamedTuple):
    config: Config
    env: Any
    """Closed, which leaves a JAX one usable. A collector builds its own Python ones."""


class Staged:
    """Close `plain` afterwards."""

    def __init__(self, request: Request, source: Source) -> None:
        config = request.config
        self.plain = registry.make(source, request.env_settings, config.conventions)
        try:
            changes = schedules.stages(config.schedule)
            self.stages = {step: self._stage(config, source, step, values) for step, values in changes.items()}
            """By the step at which each begins. There are none without a schedule."""
        except BaseException:
            self.plain.close()
            raise

    def _stage(self, config: Config, source: Source, step: int, values: dict[str, Any]) -> Stage:
        name = f"The stage from step {step:,}, with {syntax.as_words(values)}"
        try:
            config = schema.with_env(config, values)
            env = registry.make(source, config.env.model_dump(), config.conventions)
        except UsageError as error:
            raise UsageError(f"{name}, is refused. {error}") from error
        with contextlib.closing(env):
            for part in _SPACES:
                if (staged := getattr(env.spec, part)) != (plain := getattr(self.plain.spec, part)):
                    raise UsageError(
                        f"{name}, changes the {part} from {plain} to {staged}. One network plays every stage, so "
                        "they must all have the same spaces."
                    )
        return Stage(config, env)

    @property
    def environments(self) -> list[Any]:
        return [self.plain, *(stage.env for stage in self.stages.values())]

    @property
    def spec(self) -> EnvSpec:
        """What the algorithm must be ready for: the longest episode of any stage."""
        limits = [env.spec.time_limit for env in self.environments]
        return dataclasses.replace(self.plain.spec, time_limit=max(limits))

    def derived(self) -> dict[str, schedules.Schedule]:
        """A stage may have a time limit of its own, which the stored `env.time_limit` must not replace on a resume."""
        limits = [[step, stage.env.spec.time_limit] for step, stage in self.stages.items()]
        return {"env.time_limit": limits} if any(limit != self.plain.spec.time_limit for _, limit in limits) else {}
