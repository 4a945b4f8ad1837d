"""From an id or a factory to an environment. Suites are imported only when they are used."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shoal import imports
from shoal.errors import UsageError, describe, unknown


class Suite(NamedTuple):
    adapter: str
    extra: str | None
    examples: str


SUITES = {
    "lbf": Suite("jumanji", None, "2s-8x8-2p-2f-coop, 10x10-3p-3f, or any [2s-]GxG-Pp-Ff[-coop]"),
    "rware": Suite("jumanji", None, "tiny-2ag, tiny-4ag, tiny-4ag-easy, small-4ag"),
    "gymnax": Suite("gymnax", "gymnax", "CartPole-v1, Pendulum-v1, MemoryChain-bsuite, Breakout-MinAtar, ..."),
}

# A class that a factory may return, and its adapter. Its module is already imported if the result is of that kind.
_KINDS = {
    ("gymnax.environments.environment", "Environment"): "gymnax",
    ("jumanji", "Environment"): "jumanji",
}

Source = str | Callable[..., Any]


def is_suite_id(environment: str) -> bool:
    suite, slash, _ = environment.partition("/")
    return bool(slash) and suite in SUITES and ".py:" not in environment


def names_code(environment: str) -> bool:
    """Whether making this environment imports a module that the name itself chooses."""
    return imports.is_reference(environment)


def make(environment: Source, settings: dict[str, Any]) -> Any:
    """The environment under shoal's contract. `settings` are the `env.*` settings."""
    options = dict(settings)
    time_limit, team_reward = options.pop("time_limit", None), options.pop("team_reward", None)
    name = environment if isinstance(environment, str) else imports.reference_to(environment)
    with _blamed(name):
        if isinstance(environment, str) and is_suite_id(environment):
            suite, _, task = environment.partition("/")
            native = getattr(_adapter(SUITES[suite].adapter), f"make_{suite}")(task, options)
            team_reward = suite == "lbf" if team_reward is None else team_reward
        else:
            native = _factory(environment, options)()
        env = _adapt(native, time_limit)
        return importlib.import_module("shoal.envs.jax_env").JaxEnv(env, time_limit, bool(team_reward))


def _factory(environment: Source, options: dict[str, Any]) -> Callable[..., Any]:
    if isinstance(environment, str) and not imports.is_reference(environment):
        raise unknown(
            "environment suite",
            environment.partition("/")[0],
            SUITES,
            f"Write suite/name with one of {', '.join(SUITES)}, or your own factory as file.py:name.",
        )
    factory = imports.load(environment) if isinstance(environment, str) else environment
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        refuse_unknown(options, parameters)
    return lambda: factory(**options)


def _adapt(native: Any, time_limit: int | None) -> Any:
    head = native[0] if isinstance(native, tuple) and native else native  # gymnax.make gives (env, params).
    for (module, name), adapter in _KINDS.items():
        if module in sys.modules and isinstance(head, getattr(sys.modules[module], name)):
            return _adapter(adapter).adapt(native, time_limit)
    if hasattr(getattr(native, "spec", None), "num_agents"):
        return native
    raise UsageError(
        f"The factory returned a {type(native).__name__}, which is no environment that shoal knows. Return a shoal, "
        "gymnax, Jumanji, JaxMARL, Brax, Gymnasium, PettingZoo parallel or dm_env environment."
    )


def _adapter(name: str) -> Any:
    try:
        return importlib.import_module(f"shoal.envs.{name}")
    except ModuleNotFoundError as error:
        extra = next((suite.extra for suite in SUITES.values() if suite.adapter == name), name)
        raise UsageError(
            f"This suite needs the package '{error.name}', which is not installed. "
            f"In shoal's checkout, run: pip install '.[{extra}]'"
        ) from error


@contextlib.contextmanager
def _blamed(name: str) -> Iterator[None]:
    """A failure to build an environment is the user's to mend. What suites print stays off standard output."""
    try:
        with contextlib.redirect_stdout(sys.stderr), contextlib.redirect_stderr(sys.stderr):
            yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot make the environment {name}: {describe(error)}") from error


def refuse_unknown(options: dict[str, Any], accepted: Any) -> None:
    for key in options:
        if key not in accepted:
            raise unknown("setting", f"env.{key}", [f"env.{name}" for name in (*accepted, "time_limit", "team_reward")])
