"""An intervention as users ask for it: read, checked against the policy, and described for a recording."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.contracts.types import Carry, Control
from shoal.ops import trees
from shoal.policies.loading import LoadedPolicy
from shoal.support import imports
from shoal.support.console import say
from shoal.support.errors import UsageError, describe, located, unknown
from shoal.teams.players import Player
from shoal.training.playing.collector import blank_timestep
from shoal.training.playing.interventions import Edit, Intervene, Intervention, Kind

_FOREVER = 2**31 - 1
_OVERLAP = 1e-4


@dataclass(frozen=True, eq=False)
class Direction:
    """A direction among the hidden units, to silence, clamp or stimulate along.

    Args:
        vector: A number for each unit. Its length does not matter.

    Example:
        >>> first = shoal.principal_components(recording, 1).loadings[0]
        >>> scores = shoal.evaluate(run, episodes=2, stimulate={shoal.Direction(first): 0.5})
    """

    vector: Any


Numbers = str | Iterable[int] | None
Target = Numbers | int | Direction | Path
Levels = Mapping[Any, float] | None
During = str | int | tuple[int, int] | None
Shapes = Mapping[str, jax.ShapeDtypeStruct]


@dataclass(frozen=True)
class Experiment:
    """The arguments of `evaluate` of the same names."""

    silence: Target = None
    clamp: Levels = None
    stimulate: Levels = None
    during: During = None
    agents: Numbers | int = None
    intervene: Intervene | str | None = None

    def for_policy(self, loaded: LoadedPolicy, steps: int, info: Callable[[], Shapes]) -> "Treatment":
        """Checks it against a policy and episodes of at most `steps`. `info` is called only if there is a function."""
        wanted: list[tuple[Kind, Target, float]] = [
            *_levels("stimulate", self.stimulate),
            *_levels("clamp", self.clamp),
        ]
        if self.silence is not None:
            wanted.append(("silence", self.silence, 0.0))
        limited = self.during is not None or self.agents is not None
        if limited and not wanted:
            raise UsageError(
                "`during` and `agents` limit silence, clamp and stimulate, but none is given. "
                "An `intervene` function picks its own steps and agents."
            )
        if not wanted and self.intervene is None:
            return Treatment(None)
        agents = _agents(self.agents, loaded)
        widths, own = hidden_widths(loaded), hidden_widths(loaded, agents)
        edits = tuple(Edit(kind, _read_target(target, widths), np.float32(level)) for kind, target, level in wanted)
        if any(edit.target[max(own) :].any() for edit in edits):
            raise UsageError(f"A unit is out of range. The agents {self.agents} have units 0-{max(own) - 1}.")
        _require_compatible(edits)
        intervention = Intervention(edits, agents, read_steps(self.during, steps))
        if not all(map(_obeys_intervene, _players(loaded, agents))):
            raise UsageError(
                "This policy's action and carry do not depend on `control.intervene`, so the intervention would do "
                "nothing. In its `act`, go on with what `control.intervene(carry)` returns, or subclass NetworkPolicy."
            )
        if self.intervene is None:
            return Treatment(intervention)
        function = imports.load(self.intervene) if isinstance(self.intervene, str) else self.intervene
        name = self.intervene if isinstance(self.intervene, str) else getattr(function, "__qualname__", repr(function))
        reads = _checked_reads(function, _carries(loaded), info())
        return Treatment(dataclasses.replace(intervention, function=function, reads=reads), name)


@dataclass(frozen=True)
class Treatment:
    """An experiment that has been checked against a policy, in the form that the collectors apply."""

    intervention: Intervention | None
    function_name: str | None = None

    @property
    def control(self) -> Control:
        return Control(intervene=self.intervention)

    @property
    def silenced(self) -> np.ndarray | None:
        edits = self.intervention.edits if self.intervention else ()
        return next((edit.target for edit in edits if edit.kind == "silence" and edit.target.dtype == bool), None)

    def silencing(self, units: np.ndarray) -> "Treatment":
        """The same treatment, with silencing those units as its only edit."""
        assert self.intervention
        edits = (Edit("silence", units, np.float32(0)),)
        return dataclasses.replace(self, intervention=dataclasses.replace(self.intervention, edits=edits))

    def description(self) -> list[dict[str, Any]]:
        """What is done, in order, as JSON."""
        if self.intervention is None:
            return []
        first, last = self.intervention.during.tolist()
        limits = {
            "agents": np.flatnonzero(self.intervention.agents).tolist(),
            "during": [first, None if last == _FOREVER else last],
        }
        edits = [_described(edit) | limits for edit in self.intervention.edits]
        return edits + [{"kind": "intervene", "function": self.function_name}] * bool(self.function_name)

    def warn_if_never_reached(self, longest: int) -> None:
        if self.intervention and longest <= (first := self.intervention.during[0]):
            say(f"Warning: the intervention starts at step {first}, but no episode went beyond step {longest - 1}.")


def _require_compatible(edits: tuple[Edit, ...]) -> None:
    """Holding a direction at a level would move whatever else is held and overlaps it."""
    held = [edit.target for edit in edits if edit.kind != "stimulate"]
    for one, other in itertools.permutations(held, 2):
        if one.dtype != bool and np.abs(one[other] if other.dtype == bool else one @ other).max(initial=0) > _OVERLAP:
            raise UsageError(
                "A direction that is clamped or silenced must be orthogonal to all else that is, or only the last "
                "would hold. For a subspace, take the directions from np.linalg.qr."
            )


def _described(edit: Edit) -> dict[str, Any]:
    by_units = edit.target.dtype == bool
    target = {"units": np.flatnonzero(edit.target).tolist()} if by_units else {"direction": edit.target.tolist()}
    return {"kind": edit.kind, **target, "level": float(str(edit.level))}


def hidden_widths(loaded: LoadedPolicy, agents: np.ndarray | bool = True) -> set[int]:
    """How many `hidden` units the marked agents' networks have. A frozen opponent's are recorded, but never changed."""
    widths = {_hidden_width(player) for player in _players(loaded, agents)}
    if not widths:
        raise UsageError("This policy reports no `hidden` units, so there are none to intervene on.")
    return widths


def _players(loaded: LoadedPolicy, agents: np.ndarray | bool) -> list[Player]:
    """The players under test that have `hidden` units, and move one of the marked agents."""
    return [player for player in loaded._under_test if np.any(player.team.members & agents) and _hidden_width(player)]


def _hidden_width(player: Player) -> int:
    extras = jax.eval_shape(lambda: _step(player, Control()))[2]
    return extras["hidden"].shape[-1] if "hidden" in extras else 0


def _step(player: Player, control: Control) -> Any:
    carry, blank = player.policy.initial_carry(), blank_timestep(player.team.spec)
    return player.policy.act(player.weights, carry, blank, jax.random.PRNGKey(0), control)


def _obeys_intervene(player: Player) -> bool:
    def erased(switch: Array, carry: Carry) -> Carry:
        return trees.select(switch, jax.tree.map(jnp.zeros_like, carry), carry)

    return _depends_on(lambda switch: _step(player, Control(intervene=functools.partial(erased, switch)))[:2])


def _depends_on(function: Callable[[Array], Any]) -> bool:
    """Whether any of a function's results is computed from its argument, a Boolean. Nothing is compiled.

    `vmap` tracks just that, and refuses to return without a batch axis what has one.
    """
    switches = jax.ShapeDtypeStruct((2,), bool)
    jax.eval_shape(jax.vmap(function), switches)  # Any error of the function's own is raised here.
    try:
        jax.eval_shape(jax.vmap(function, out_axes=None), switches)
    except ValueError:
        return True
    return False


def _levels(kind: Kind, levels: Levels) -> Iterator[tuple[Kind, Target, float]]:
    if not isinstance(levels, Mapping | None):
        raise UsageError(f"Give `{kind}` as a dictionary from units to a level, like {{'3,7': 0.5}}, not {levels!r}.")
    for target, level in (levels or {}).items():
        try:
            number = float(level)
        except (TypeError, ValueError):
            number = math.nan
        if not abs(number) <= np.finfo(np.float32).max:
            raise UsageError(f"The level to {kind} at must be one finite number, not {level!r}.")
        yield kind, target, number


def _read_target(target: Target, widths: set[int]) -> np.ndarray:
    """For each unit, whether it is chosen, or else its part of a direction of length 1."""
    is_file = isinstance(target, Path) or (isinstance(target, str) and target.endswith(".npy"))
    if not is_file and not isinstance(target, Direction):
        return _marked(target, max(widths), "unit")
    try:
        vector = np.asarray(target.vector if isinstance(target, Direction) else np.load(str(target)), float)
    except (OSError, EOFError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read the direction {target if is_file else ''}: {describe(error)}") from error
    if {vector.shape} != {(width,) for width in widths}:
        units = " and ".join(map(str, sorted(widths)))
        raise UsageError(f"A direction needs one number for each unit. It has shape {vector.shape}, for {units} units.")
    if not np.isfinite(vector).all() or not vector.any():
        raise UsageError("A direction must be finite, and not all zeros.")
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def _marked(numbers: Any, count: int, noun: str) -> np.ndarray:
    """For each of `count`, whether `numbers` names it. Text is like `3,7,10-20` or `all`."""
    marked, listed = np.zeros(count, bool), numbers if np.iterable(numbers) else [numbers]
    for part in numbers.split(",") if isinstance(numbers, str) else map(str, listed):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", f"0-{count - 1}" if part == "all" else part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            direction = " A direction is FILE.npy, or a shoal.Direction." * (noun == "unit")
            hint = " Give a mask as np.flatnonzero(mask)." if part in ("True", "False") else direction
            raise UsageError(f"Cannot read the {noun}s '{part}'. Write them like 3,7,10-20 or all.{hint}")
        if (last := int(match[2] or match[1])) >= count:
            raise UsageError(f"{noun.title()} {last} is out of range. This policy has {noun}s 0-{count - 1}.")
        marked[int(match[1]) : last + 1] = True
    return marked


def _agents(agents: Numbers | int, loaded: LoadedPolicy) -> np.ndarray:
    under_test = np.any([player.team.members for player in loaded._under_test], 0)
    if agents is None or (isinstance(agents, str) and agents == "all"):
        return under_test
    chosen = _marked(agents, len(under_test), "agent")
    if not chosen.any() or (chosen & ~under_test).any():
        raise UsageError(f"Choose among the agents that are under test: {np.flatnonzero(under_test).tolist()}.")
    return chosen


def read_steps(during: During, steps: int) -> np.ndarray:
    """The first and the last."""
    text = "0-" if during is None else "-".join(map(str, during)) if isinstance(during, tuple | list) else str(during)
    match = re.fullmatch(r"\s*(\d{1,9})(-(\d{1,9})?)?\s*", text)
    if not match or int(match[1]) > int(match[3] or match[1]):
        raise UsageError(
            f"Cannot read the steps {during!r}. Write them like 3-7 or (3, 7), 3 for one, or 3- for the rest."
        )
    first, last = int(match[1]), int(match[3] or match[1])
    if last >= steps:
        raise UsageError(f"Step {last} is out of range. An episode has at most the steps 0-{steps - 1}.")
    return np.array([first, _FOREVER if match[2] == "-" else last], np.int32)


def _carries(loaded: LoadedPolicy) -> list[Shapes]:
    """What each network under test hands to `Control.intervene`."""
    seen = []

    def note(carry: Carry) -> Carry:
        seen.append({name: jax.ShapeDtypeStruct(values.shape, values.dtype) for name, values in carry.items()})
        return carry

    blank, key, control = blank_timestep(loaded.spec), jax.random.PRNGKey(0), Control(intervene=note)
    jax.eval_shape(lambda: loaded._policy.act(loaded.params, loaded.initial_carry(), blank, key, control))
    return list(seen)


class _WatchedInfo(Mapping[str, Any]):
    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self.read = shapes, set[str]()

    def __getitem__(self, key: str) -> Any:
        blank = jnp.zeros_like(self._shapes[key])
        self.read.add(key)
        return blank

    def __iter__(self) -> Iterator[str]:
        self.read.update(self._shapes)
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def _checked_reads(function: Intervene, carries: list[Shapes], shapes: Shapes) -> tuple[Any, ...]:
    """Traces the function, holds it to its contract, and gives the keys of the info that it reads."""
    info = _WatchedInfo(shapes)
    for carry in carries:
        try:
            edited = jax.eval_shape(lambda carry, time: function(carry, time, info), carry, jnp.int32(0))
        except KeyError as error:
            where = "key of the carry or of the info's numbers, which `intervene` reads,"
            raise unknown(where, str(error.args[0]), [*carry, *shapes]) from error
        except Exception as error:
            concrete = isinstance(error, jax.errors.ConcretizationTypeError)
            cause = "a Python test of a traced value. Use jnp.where in place of `if`." if concrete else located(error)
            raise UsageError(
                f"`intervene` must be a JAX function (carry, time, info) -> carry, but it failed with {cause}"
            ) from error
        before, after = (jax.tree.map(lambda leaf: list(leaf.shape), each) for each in (carry, edited))
        if before != after:
            raise UsageError(f"`intervene` must keep the carry's shape, which is {before}, but it returns {after}.")
    return tuple((key, shapes[key].shape) for key in sorted(info.read))
