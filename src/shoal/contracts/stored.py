"""The names under which state is stored, so that code can be renamed without changing a checkpoint."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Kind = TypeVar("Kind", bound=type)


def stored_as(*same: str, **renamed: str) -> Callable[[Kind], Kind]:
    """Declares the names that a named tuple's or a dataclass's fields have in checkpoints.

    A field that is not declared is stored under its own name. Renaming a declared one is an error until the declaration
    follows, so that no checkpoint stops opening by accident.

    Args:
        *same: Fields that are stored under their own names.
        **renamed: For each other field, its stored name.

    Returns:
        A decorator for the class.

    Example:
        >>> @shoal.stored_as("params", updates="count")  # `updates` was once called `count`.
        ... class State(NamedTuple):
        ...     params: dict
        ...     updates: int
    """

    def declare(kind: Any) -> Any:
        fields = kind._fields if hasattr(kind, "_fields") else [field.name for field in dataclasses.fields(kind)]
        for name in (*same, *renamed):
            if name not in fields:
                raise TypeError(
                    f"{kind.__name__} has no field '{name}', which `stored_as` declares. If you renamed it, write "
                    f"new_name='{renamed.get(name, name)}', and its checkpoints will still open."
                )
        stored = [renamed.get(name, name) for name in fields]
        if len(set(stored)) < len(stored):
            raise TypeError(f"Two fields of {kind.__name__} would be stored under one name: {', '.join(stored)}.")
        kind._stored_names = renamed
        return kind

    return declare


def stored_paths(tree: Any, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted name of each leaf, in the order of `jax.tree.leaves`."""
    import jax  # Workers use the contract's types, and do without JAX.

    declared = getattr(type(tree), "_stored_names", {})
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if not path:
            yield ".".join(above)
        else:
            name = jax.tree_util.keystr(path, simple=True)
            yield from stored_paths(child, (*above, declared.get(name, name)))
