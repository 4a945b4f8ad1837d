"""How an environment describes what is recorded, in its attributes `axis_names` and `variable_units`."""

from collections.abc import Mapping
from typing import Any

from shoal.envs.in_python.python_wrappers import has, layers
from shoal.envs.registry import Environment
from shoal.storage.recording import Episode, Labels
from shoal.support.errors import UsageError, unknown

_RESERVED = ("episode", "time", "unit")
_FORM = "{'observation': {'eye': ['left', 'right'], 'pixel': None}, 'info.position': ['agent', 'xy']}"


class AxisNames:
    def __init__(self, env: Environment) -> None:
        """`env` is under shoal's contract."""
        declared, self._units = _declared(env, "axis_names"), _declared(env, "variable_units")
        if not (isinstance(self._units, Mapping) and all(isinstance(each, str) for each in self._units.values())):
            raise UsageError("The environment's `variable_units` should be like {'info.position': 'mm'}.")
        self._agents = env.spec.num_agents
        self._axes: dict[str, tuple[str, ...]] = {}
        self.labels: Labels = {}
        if not isinstance(declared, Mapping):
            raise _malformed(declared)
        for variable, axes in declared.items():
            if not isinstance(axes, Mapping | list | tuple) or not all(map(_is_free, axes)):
                raise _malformed(axes)
            self._axes[variable] = tuple(axes)
            for axis, labels in axes.items() if isinstance(axes, Mapping) else ():
                self._label(axis, labels)

    def _label(self, axis: str, labels: Any) -> None:
        if labels is None:
            return
        if isinstance(labels, str) or not hasattr(labels, "__len__"):
            raise _malformed(labels)
        labels = [each.item() if hasattr(each, "item") else each for each in labels]
        if self.labels.setdefault(axis, labels) != labels or len(set(map(str, labels))) < len(labels):
            raise UsageError(f"In the environment's `axis_names`, give '{axis}' one list of labels, all different.")

    def applied(self, episode: Episode) -> Episode:
        sizes, named = {"agent": self._agents} | {axis: len(each) for axis, each in self.labels.items()}, {}
        for given, own in self._axes.items():
            for name in _meant(given, episode, "axis_names"):
                variable = episode[name]
                axes, shape = (*variable.axes, *own), variable.values.shape[len(variable.axes) :]
                if len(own) != len(shape) or len(set(axes)) < len(axes) or set(own) & episode.keys():
                    raise UsageError(
                        f"The environment's `axis_names` gives {list(own)} for '{given}'. After {list(variable.axes)} "
                        f"it has the shape {shape}. Give each of those axes a name that no other or variable has."
                    )
                for axis, size in zip(own, shape, strict=True) if name == given else ():
                    if sizes.setdefault(axis, size) != size:
                        raise UsageError(
                            f"By the environment's `axis_names`, '{axis}' has {sizes[axis]} entries, but '{name}' has "
                            f"{size}. Correct its labels, or give the axis another name."
                        )
                named[name] = variable._replace(axes=axes)
        episode = episode | named
        for given, units in self._units.items():
            episode |= {name: episode[name]._replace(units=units) for name in _meant(given, episode, "variable_units")}
        return episode


def _declared(env: Environment, attribute: str) -> Any:
    return next((getattr(layer, attribute) for layer in layers(env.inner) if has(layer, attribute)), {})


def _meant(given: str, episode: Episode, attribute: str) -> set[str]:
    """That variable and its final value. A Python environment's info may come and go."""
    if given not in episode and not str(given).startswith("info."):
        raise unknown(f"variable in the environment's `{attribute}`", str(given), episode)
    return {given, f"final_{given}"} & episode.keys()


def _is_free(axis: Any) -> bool:
    return isinstance(axis, str) and axis.isidentifier() and axis not in _RESERVED


def _malformed(part: Any) -> UsageError:
    return UsageError(
        f"The environment's `axis_names` holds {part!r:.100}, but should be like {_FORM}. "
        f"An axis has a name of one word, other than {', '.join(_RESERVED)}."
    )
