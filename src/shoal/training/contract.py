"""Holds an algorithm to its contract while it is traced, so that a breach is named before JAX trips over it."""

import contextlib
import difflib
import inspect
import math
import traceback
from collections.abc import Iterator
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.contracts.algorithm import Algorithm, unsafe_overrides
from shoal.contracts.stored import stored_paths
from shoal.contracts.types import (
    Behaviour,
    Clock,
    Control,
    EnvSpec,
    Latest,
    Metrics,
    Rollout,
    Tree,
    Weights,
    WholeEpisodes,
    counted,
)
from shoal.ops import population
from shoal.settings.sections import AlgoSettings, Config
from shoal.support.errors import TrainingError, UsageError, describe
from shoal.training.playing.collector import blank_timestep


def _is_own(kind: type) -> bool:
    """Whether it is the user's, rather than shoal's or Python's."""
    return kind.__module__.partition(".")[0] not in ("shoal", "abc", "builtins", "typing")


@contextlib.contextmanager
def _blamed(kind: type, method: str) -> Iterator[None]:
    """A failure in the user's class is the user's to mend, at the last line of theirs that it went through."""
    try:
        yield
    except (UsageError, TrainingError, MemoryError):
        raise
    except Exception as error:
        if not _is_own(kind):
            raise
        methods = [each for base in filter(_is_own, kind.__mro__) for each in vars(base).values()]
        files = {each.__code__.co_filename for each in methods if inspect.isfunction(each)}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        if frames and frames[-1].name != method:
            place = f" in `{frames[-1].name}`{place}"
        cause = describe(error)
        if isinstance(error, jax.errors.ConcretizationTypeError):
            cause = (
                "a use of a traced value where Python needs a definite one. The state, the clock and float settings "
                "are traced: use jnp.where in place of `if`, or make the setting an int or a bool."
            )
        if "NoneType" in cause and frames and ".info" in (frames[-1].line or ""):
            cause += ". Steps have an info only with the keys that the algorithm lists in `info_keys`."
        raise UsageError(f"{kind.__name__}.{method} failed{place} with {cause}") from error


def build(kind: type[Algorithm], config: Config, spec: EnvSpec) -> Algorithm:
    name = kind.__name__
    if missing := sorted(kind.__abstractmethods__):
        wanted = ", ".join(
            f"`{method}({', '.join(inspect.signature(getattr(kind, method)).parameters)})`" for method in missing
        )
        raise UsageError(f"{name} lacks {wanted}, which it must define.")
    for base in kind.__mro__:
        annotated = inspect.get_annotations(base).get("settings")
        if (
            inspect.isclass(annotated)
            and issubclass(annotated, AlgoSettings)
            and not issubclass(kind.Settings, annotated)
        ):
            raise UsageError(f"{name}.Settings must be {annotated.__name__}, or a subclass of it.")
    with _blamed(kind, "__init__"):
        algorithm = kind(config, spec)
    if not hasattr(algorithm, "config"):
        raise UsageError(f"{name}.__init__ must call super().__init__(config, spec).")
    if not all(hasattr(getattr(algorithm, "policy", None), method) for method in ("initial_carry", "act")):
        raise UsageError(f"{name}.__init__ must set self.policy, to an object with `initial_carry` and `act`.")
    if not isinstance(getattr(algorithm, "rollout", None), Rollout):
        raise UsageError(f"{name}.__init__ must set self.rollout, to a shoal.Steps, WholeEpisodes or Updates.")
    return algorithm


def lost_data_parallelism(kind: type[Algorithm]) -> Iterator[str]:
    """A notice for a subclass whose overrides have cost it the `data_parallel` of its base."""
    base = next((base for base in kind.__mro__ if vars(base).get("data_parallel")), None)
    if base and not kind.data_parallel and (unsafe := unsafe_overrides(kind, base)):
        yield (
            f"{kind.__name__} overrides {', '.join(sorted(unsafe))}, so each device would repeat all its learning. "
            "If that keeps the devices alike, set data_parallel = True."
        )


def misspelt_methods(kind: type[Algorithm]) -> Iterator[str]:
    """Notices of the user's methods that override nothing, but nearly do, or that belong on the settings class."""
    known = dir(next(base for base in kind.__mro__ if not _is_own(base) and issubclass(base, Algorithm)))
    for name in set(dir(kind)) - set(known):
        for meant in difflib.get_close_matches(name, known, 1, cutoff=0.9) if name[0] != "_" else ():
            yield f"Warning: shoal never calls {kind.__name__}.{name}. Did you mean `{meant}`?"
        for rule in ("check_run", "unused_keys", "derived_values", "useful_devices"):
            if name in (rule, rule.partition("_")[0]):
                yield f"Warning: shoal never calls {kind.__name__}.{name}. Write `{rule}` on its Settings class."


class Checked:
    """The algorithm's own methods. Only shapes are looked at, so compiled code gains nothing."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self._kind = algorithm, type(algorithm)

    def init_weights(self, key: Array) -> Weights:
        weights = self._call("init_weights", key)
        self._require("init_weights", isinstance(weights, dict), "a dictionary of networks by name", weights)
        return self._arrays("init_weights", weights)

    def init(self, weights: Weights, key: Array) -> Tree:
        return self._arrays("init", self._call("init", weights, key))

    def ask(self, state: Tree, clock: Clock) -> tuple[Tree, Behaviour]:
        state, behaviour = self._advance("ask", Behaviour, "(state, shoal.Behaviour)", state, clock)
        if _is_own(self._kind):
            self._check_behaviour(behaviour)
        return state, behaviour

    def tell(self, state: Tree, behaviour: Behaviour, experience: Any, clock: Clock) -> tuple[Tree, Metrics]:
        state, metrics = self._advance(
            "tell", dict, "(state, dictionary of metrics)", state, behaviour, experience, clock
        )
        for name, metric in counted(metrics).items():
            if name in ("return", "length", "episodes") and _is_own(self._kind):
                raise self._breach("tell", f"gives the metric '{name}', which would hide shoal's own. Rename it")
            self._arrays("tell", {name: metric})
            scalars = all(isinstance(part, Number) or getattr(part, "shape", None) in ((), (1,)) for part in metric)
            wanted = f"the metric '{name}' as a scalar, a shoal.Mean of two, or a shoal.Latest"
            self._require("tell", isinstance(metric, Latest) or scalars, wanted, metrics[name])
        return state, counted(metrics)

    def policies(self, state: Tree, like: Weights) -> dict[str, Weights]:
        policies = self._call("policies", state)
        named = isinstance(policies, dict) and policies and all(isinstance(each, dict) for each in policies.values())
        self._require("policies", named, "weights by name, such as {'policy': weights}", policies)
        for name, weights in policies.items():
            if difference := _difference(like, weights, extra_allowed=True):
                raise self._breach("policies", f"must give '{name}' shaped like `init_weights`, but {difference}")
        return policies

    def _call(self, method: str, *arguments: Any) -> Any:
        with _blamed(self._kind, method):
            return getattr(self._algorithm, method)(*arguments)

    def _advance(self, method: str, second: type, wanted: str, state: Tree, *arguments: Any) -> tuple[Tree, Any]:
        before = jax.tree.map(lambda leaf: leaf, state)  # The method may change a dictionary in place.
        result = self._call(method, state, *arguments)
        pair = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], second)
        self._require(method, pair, wanted, result)
        after = self._arrays(method, result[0])
        if difference := _difference(before, after):
            raise self._breach(method, f"must return a state shaped like the one from `init`, but {difference}")
        for name, old, new in zip(stored_paths(before), jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
            if _is_float(new) and not _is_float(old):
                lost = f"makes '{name}' an integer, which would lose the fraction that {method} gives it"
                raise self._breach("init", f"{lost}. Start it as a float")
        return after, result[1]

    def _check_behaviour(self, behaviour: Behaviour) -> None:
        rollout, weights = self._algorithm.rollout, self._arrays("ask", behaviour.weights)
        self._require(
            "ask", isinstance(behaviour.control, Control), "a shoal.Control in its behaviour", behaviour.control
        )
        self._require("ask", behaviour.control.intervene is None, "no `intervene`", behaviour.control.intervene)
        envs = rollout.environments(self._algorithm.config.num_envs)
        for name in ("noise", "epsilon", "seed"):
            value = getattr(behaviour.control, name)
            fits = getattr(value, "shape", ()) in ((), (1,), (envs,))
            self._require("ask", fits, f"the {name} as a scalar, or for each of {envs} environments", value)
        if isinstance(rollout, WholeEpisodes):
            for leaf in population.own(weights):
                fits = jnp.shape(leaf)[:1] == (rollout.members,)
                self._require("ask", fits, f"weights with a leading axis of {rollout.members} members", leaf)
            weights = population.unmarked(population.take(weights, 0))
        self._check_policy(weights, behaviour.control)

    def _check_policy(self, weights: Weights, control: Control) -> None:
        policy, spec = self._algorithm.policy, self._algorithm.spec
        control = jax.tree.map(lambda value: jnp.ravel(value)[0], control)

        def act() -> Any:
            carry, key = policy.initial_carry(), jax.random.PRNGKey(0)
            return policy.initial_carry(), policy.act(weights, carry, blank_timestep(spec), key, control)

        try:
            start, (carry, action, extras) = jax.eval_shape(act)
            wanted = (spec.num_agents, *spec.action.action_shape)
            if action.size != math.prod(wanted) or action.shape[:1] != wanted[:1]:
                raise ValueError(f"the action has shape {action.shape}, not {wanted}")
            if difference := _difference(start, carry):
                raise ValueError(f"in the carry, {difference}")
            if not isinstance(extras, dict):
                raise ValueError("the extras are no dictionary")
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"With the weights from {self._kind.__name__}.ask, {type(policy).__name__}.act must return "
                f"(carry, action, extras), but it failed with {describe(error)}"
            ) from error

    def _arrays(self, method: str, tree: Tree) -> Tree:
        for name, leaf in zip(stored_paths(tree), jax.tree.leaves(tree), strict=True):
            if not hasattr(leaf, "dtype") and not isinstance(leaf, Number):
                raise self._breach(method, f"must return only arrays and numbers, but '{name}' is {_outline(leaf)}")
        return tree

    def _require(self, method: str, holds: Any, wanted: str, found: Any) -> None:
        if not holds:
            raise self._breach(method, f"must return {wanted}, not {_outline(found)}")

    def _breach(self, method: str, problem: str) -> UsageError:
        return UsageError(f"{self._kind.__name__}.{method} {problem}.")


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _outline(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    if type(value) is tuple:
        return f"({', '.join(type(part).__name__ for part in value)})"
    return "None" if value is None else f"a {type(value).__name__}"


def _difference(wanted: Tree, found: Tree, extra_allowed: bool = False) -> str | None:
    """The first way in which two trees differ in form."""
    ours, theirs = (
        dict(zip(stored_paths(tree), map(np.shape, jax.tree.leaves(tree)), strict=True)) for tree in (wanted, found)
    )
    for name, shape in ours.items():
        if theirs.get(name) != shape:
            return f"'{name}' has shape {theirs[name]}, not {shape}" if name in theirs else f"'{name}' is missing"
    if extra_allowed or len({jax.tree.structure(wanted), jax.tree.structure(found)}) == 1:
        return None
    return next((f"'{name}' is new" for name in theirs if name not in ours), "its containers are of other types")
