"""Making environments, and the collector that suits each."""

import functools
from collections.abc import Mapping
from typing import Any

from shoal import imports, syntax
from shoal.config import schema
from shoal.console import say
from shoal.envs import registry
from shoal.envs.pool import InProcess, Workers
from shoal.envs.python_env import PythonEnv
from shoal.envs.registry import Source
from shoal.settings import Config, EnvSettings
from shoal.training.collector import Collector
from shoal.training.compiled_collector import CompiledCollector
from shoal.training.host_collector import HostCollector
from shoal.types import Policy


def make_env(env: Source, settings: Mapping[str, Any] | None = None, **keywords: Any) -> Any:
    """An environment under shoal's contract, from an id or a factory.

    The `env.*` settings can be given as keywords or in a dictionary, with or without that prefix.
    """
    flat = {key.removeprefix("env."): value for key, value in syntax.flatten({**(settings or {}), **keywords}).items()}
    return registry.make(env, schema.checked(EnvSettings, syntax.nest(flat), "env.").model_dump())


def name_of(env: Source) -> str:
    return env if isinstance(env, str) else imports.reference_to(env)


def collector_for(env: Any, source: Source, config: Config, policy: Policy) -> Collector:
    """A collector of environments like `env`, which it takes over."""
    if not isinstance(env, PythonEnv):
        return CompiledCollector(env, policy)
    if not env.inner.seedable:
        say("This dm_env factory has no free `seed` argument, so its episodes cannot be repeated or paired.")
    build = functools.partial(registry.make, source, config.env.model_dump(), config.conventions)
    if not config.workers:
        return HostCollector(InProcess(build, spare=env), env.spec, policy)
    workers = Workers(build, config.workers)
    env.close()
    return HostCollector(workers, env.spec, policy)
