"""Which of another run's arrays a new run starts from."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import jax
import numpy as np

from shoal.contracts.stored import stored_paths
from shoal.contracts.types import Weights
from shoal.networks.actions import LOG_STD
from shoal.support.errors import UsageError, unknown

_HELPERS = {"critic": ("return_moments",), "critics": (), "mixer": ()}
"""The networks that only help to train, each with what is of no use without it."""
_OUTPUTS = (LOG_STD, "value")
"""An actor's outputs beside its `head`. Learners differ in them, and can do without another's."""
_SMALL_DEVIATION = 0.2


class Borrowed(NamedTuple):
    weights: Weights
    """With `None` for each array that starts anew."""
    taken: list[str]
    anew: list[str]
    """The names of the networks and layers that start anew."""


def borrowed(shapes: Weights, arrays: dict[str, np.ndarray], fresh: Collection[str], origin: str) -> Borrowed:
    """The `arrays` that fit `shapes`, apart from the layers named `fresh`. The rest of an actor must fit."""
    ours = dict(zip(stored_paths(shapes), jax.tree.leaves(shapes), strict=True))
    for name in fresh:
        if not any(_is_in(path, name) for path in ours):
            raise unknown("layer in init.fresh", name, sorted({_layer(path).rpartition(".")[2] for path in ours}))

    def is_fresh(path: str) -> bool:
        beside_head = _is_output(path) and any(
            _is_in(_layer(path).rpartition(".")[0] + ".head", name) for name in fresh
        )
        return beside_head or any(_is_in(path, name) for name in fresh)

    differing = [
        path
        for path in sorted(ours.keys() | arrays.keys())
        if not is_fresh(path) and (path not in ours or ours[path].size) and _shape(ours, path) != _shape(arrays, path)
    ]
    anew = {group for path in differing if (group := _dispensable(path, fresh))}
    wholly_fresh = set(map(_network, ours)) - {_network(path) for path in ours if not is_fresh(path)}
    anew |= {
        f"{group.rpartition('.')[0]}.{other}".lstrip(".")
        for group in anew | wholly_fresh
        for other in _HELPERS.get(group.rpartition(".")[2], ())
    }
    if misfits := [path for path in differing if not _dispensable(path, fresh)]:
        raise _misfit(origin, misfits, ours, arrays, fresh)

    def is_taken(path: str) -> bool:
        return path in arrays and not is_fresh(path) and not any(f"{path}.".startswith(f"{group}.") for group in anew)

    leaves = [arrays[path].astype(like.dtype) if is_taken(path) else None for path, like in ours.items()]
    taken = [path for path in ours if is_taken(path)]
    begun = _unique(
        _network(path) if _network(path) not in map(_network, taken) else _layer(path)
        for path in ours
        if not is_taken(path) and ours[path].size
    )
    return Borrowed(jax.tree.unflatten(jax.tree.structure(shapes), leaves), _unique(map(_network, taken)), begun)


def with_deviation(shapes: Weights, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of a clone, with its deviation in the form that `shapes` has. Without any, it gets a small one.

    A new one would be so wide that the critic learnt the value of random play.
    """
    ours, added = dict(zip(stored_paths(shapes), jax.tree.leaves(shapes), strict=True)), {}
    for path, like in ours.items():
        if _layer(path).endswith(f"actor.{LOG_STD}") and path not in arrays:
            own = arrays[_layer(path)] if _layer(path) in arrays else np.log(_SMALL_DEVIATION)
            fits = np.shape(own) in ((), like.shape) and not path.endswith(".kernel")
            added[path] = np.broadcast_to(own if fits else 0.0, like.shape)
    replaced = set(map(_layer, added))
    return {path: array for path, array in arrays.items() if _layer(path) not in replaced} | added


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _shape(arrays: dict[str, np.ndarray], path: str) -> tuple[int, ...] | None:
    return arrays[path].shape if path in arrays else None


def _is_in(path: str, name: str) -> bool:
    """Whether the array at `path` is part of what is called `name`. An encoder's batch statistics are part of it."""
    return f".{name}." in f".{path}.".replace(".encoder_statistics.values.", ".encoder.").replace(
        ".encoder_statistics.", ".encoder."
    )


def _network(path: str) -> str:
    """The name among the weights that an array lies under. With teams, it begins with a team's."""
    parts = path.split(".")
    known = {"actor", "statistics", "state_statistics", "return_moments", *_HELPERS}
    return ".".join(parts[: 1 + (parts[0] not in known and len(parts) > 1 and parts[1] in known)])


def _layer(path: str) -> str:
    network = _network(path)
    if network.rpartition(".")[2] not in ("actor", *_HELPERS):
        return network
    inside = [part for part in path.removeprefix(network).split(".") if part and not part.isdecimal()]
    return ".".join([network, *inside[:1]]).replace("encoder_statistics", "encoder")


def _is_output(path: str) -> bool:
    return _layer(path).split(".")[-2:] in (["actor", name] for name in _OUTPUTS)


def _dispensable(path: str, fresh: Collection[str]) -> str | None:
    """What starts anew if the array at `path` does not fit, or `None` if the policy cannot do without it."""
    network = _network(path)
    kind = network.rpartition(".")[2]
    if kind == "actor":
        return _layer(path) if _is_output(path) else None
    return network if kind != "statistics" or fresh else None


def _misfit(
    origin: str, paths: list[str], ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], fresh: Collection[str]
) -> UsageError:
    path, layers = (
        paths[0],
        _unique(_layer(each).rpartition(".")[2] for each in paths if each in ours and _network(each) != _layer(each)),
    )
    if path not in ours:
        return UsageError(f"{origin} has the layer '{path}', which these settings lack. Match its net.* settings.")
    found = f"has shape {theirs[path].shape}" if path in theirs else "is missing"
    remedy = f" To start what does not fit anew, add init.fresh=[{','.join([*fresh, *layers])}]" if layers else ""
    return UsageError(f"In {origin}, '{path}' {found}, but these settings need shape {ours[path].shape}.{remedy}")
