"""Takes a suite's resets and batches out of a stack of wrappers, and keeps the rest.

A layer of the stack is anything with `reset` and `step`, under any attribute. A layer that must change is copied, so
the user's objects stay as they were.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax

from shoal.contracts.types import Tree
from shoal.envs.reading import Reading
from shoal.support.errors import UsageError, describe

_SUITES = ("brax", "gymnax", "jaxmarl", "jumanji", "mujoco_playground")


def layers(env: Any, outer: tuple[Any, ...] = ()) -> list[Any]:
    """The environment and all that it wraps, outermost first."""
    return [env, *(layer for inner in _wrapped(env, outer).values() for layer in layers(inner, (*outer, env)))]


def innermost(env: Any, kind: type) -> Any:
    """The innermost layer of that class: the task, whose own parts may reset and step but are no environments."""
    return [layer for layer in layers(env) if isinstance(layer, kind)][-1]


def is_stock(definition: Any) -> bool:
    """Whether a class or a function is a suite's own."""
    return definition.__module__.partition(".")[0] in _SUITES


def defines(layer: Any, name: str) -> bool:
    """Whether the layer has this attribute itself, where most wrappers only pass on the question."""
    return inspect.getattr_static(layer, name, None) is not None


def replaced(layer: Any, **attributes: Any) -> Any:
    clone = object.__new__(type(layer))  # `copy.copy` never returns from some wrappers' `__getattr__`.
    vars(clone).update(vars(layer) | attributes)
    return clone


def rebuilt(env: Any, change: Callable[[Any], Any], outer: tuple[Any, ...] = ()) -> Any:
    """The stack with `change(layer)` in the place of each layer, from the inside out."""
    inner = {name: rebuilt(layer, change, (*outer, env)) for name, layer in _wrapped(env, outer).items()}
    if all(layer is vars(env)[name] for name, layer in inner.items()):
        return change(env)
    for name, value in vars(env).items():
        if name not in inner and _calls_step(value):
            raise refusal(
                env,
                f"its `{name}` holds on to the `step` that it wraps, which shoal must change",
                "Call that `step` from a method, through the attribute that holds the environment.",
            )
    return change(replaced(env, **inner))


def with_attribute(env: Any, name: str, value: Any) -> Any:
    """The stack with a new value in every layer that has the attribute."""
    return rebuilt(env, lambda layer: replaced(layer, **{name: value}) if defines(layer, name) else layer)


def removed(wrapper: Any) -> Any:
    """The layer beneath one of a suite's wrappers. A subclass with its own `step` or `reset` is refused."""
    if not (is_stock(type(wrapper).step) and is_stock(type(wrapper).reset)):
        raise refusal(
            wrapper,
            "it extends a wrapper that resets or batches episodes, which shoal does itself",
            "Put your change in a plain wrapper.",
        )
    return layers(wrapper)[1]


def without_reset(layer: Any, plain: type, reading: Reading) -> Any:
    """The layer without its automatic reset, in suites whose base class's `step` calls `step_env` and then resets.

    `plain` extends that base class with a `step` that does not reset. It goes beneath the layer's own class, where
    `super().step` finds it.
    """
    if not has_step_env(layer, plain):
        return layer
    kind, extends = type(layer), extends_step(layer)
    if not extends and not is_stock(inspect.getattr_static(layer, "step")):
        reading.refuse(
            "own_step",
            f"shoal calls {kind.__name__}.step_env, so whatever else its own `step` does would be left out.",
            "Move that into `step_env`, or have `step` call `super().step`, and leave resets to shoal.",
        )
    return with_bases(layer, (kind, plain), **({} if extends else {"step": vars(plain)["step"]}))


def has_step_env(layer: Any, plain: type) -> bool:
    """Whether the layer is of the class that `plain` extends, and has a `step_env` other than that class's."""
    base = plain.__bases__[0]
    return isinstance(layer, base) and inspect.getattr_static(layer, "step_env") is not vars(base)["step_env"]


def extends_step(layer: Any) -> bool:
    """Whether the layer's `step` is a method that calls `super().step`."""
    return "step" not in vars(layer) and {"super", "step"} <= set(_names_used(inspect.getattr_static(layer, "step")))


def with_bases(layer: Any, bases: tuple[type, ...], **members: Any) -> Any:
    """A copy of the layer whose class has the same name, but these bases and members, which decide its `step`."""
    kind, layer = type(layer), replaced(layer)
    vars(layer).pop("step", None)
    layer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__} | members)
    return layer


def state_finder(env: Any, layer: Any, reset: Callable[[Any], Tree]) -> Callable[[Tree], Tree]:
    """A function that picks a layer's state out of the whole stack's. `reset(layer)` gives a state of that layer."""
    if layer is env:
        return lambda state: state
    structure: Any = jax.tree.structure(jax.eval_shape(lambda: reset(layer)))

    def fits(node: Tree) -> bool:
        return structure == jax.tree.structure(node)

    def find(state: Tree) -> Tree:
        for node in filter(fits, jax.tree.leaves(state, is_leaf=fits)):
            return node
        raise refusal(env, f"its state does not hold that of {type(layer).__name__}", "Keep that state whole.")

    return find


def refusal(wrapper: Any, cause: str, remedy: str = "Leave it out.") -> UsageError:
    return UsageError(f"The wrapper {type(wrapper).__name__} cannot be used: {cause}. {remedy}")


@contextlib.contextmanager
def blamed(env: Any) -> Iterator[None]:
    """Names the user's wrappers in a failure, which may come of what was taken out beneath them."""
    try:
        yield
    except Exception as error:
        names = [type(layer).__name__ for layer in layers(env) if _wrapped(layer) and not is_stock(type(layer))]
        if isinstance(error, UsageError) or not names:
            raise
        raise UsageError(
            f"The environment failed under the wrapper {' or '.join(names)} with {describe(error)}. "
            "A wrapper must work on one environment, with no batch axis and no automatic reset."
        ) from error


def _wrapped(layer: Any, outer: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The layers that this one wraps, by attribute. A reference back to an `outer` layer does not count."""

    def is_layer(value: Any) -> bool:
        methods = (getattr(value, name, None) for name in ("reset", "step"))
        known = any(value is other for other in (*outer, layer))
        return not (known or isinstance(value, type | ModuleType)) and all(map(callable, methods))

    return {name: value for name, value in getattr(layer, "__dict__", {}).items() if is_layer(value)}


def _names_used(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_name, *code.co_names) if code else ()


def _calls_step(value: Any) -> bool:
    return callable(value) and "step" in _names_used(value)
