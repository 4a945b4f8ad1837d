"""Making environments, and the collector that suits each."""

from collections.abc import Mapping
from typing import Any

from shoal import imports, syntax
from shoal.config import schema
from shoal.envs import registry
from shoal.envs.registry import Source
from shoal.settings import EnvSettings
from shoal.training.collector import Collector
from shoal.training.compiled_collector import CompiledCollector
from shoal.types import Policy


def make_env(env: Source, settings: Mapping[str, Any] | None = None, **keywords: Any) -> Any:
    """An environment under shoal's contract, from an id or a factory.

    The `env.*` settings can be given as keywords or in a dictionary, with or without that prefix.
    """
    flat = {key.removeprefix("env."): value for key, value in syntax.flatten({**(settings or {}), **keywords}).items()}
    return registry.make(env, schema.checked(EnvSettings, syntax.nest(flat), "env.").model_dump())


def name_of(env: Source) -> str:
    return env if isinstance(env, str) else imports.reference_to(env)


def collector_for(env: Any, policy: Policy) -> Collector:
    return CompiledCollector(env, policy)
