"""What an open-loop replay feeds to a policy: a recording's episodes, or arrays of stimuli."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.contracts import spaces
from shoal.contracts.types import EnvSpec, TimeStep, Transition, Tree
from shoal.storage.recording import Episode, Labels, Recording, Variable
from shoal.support.errors import UsageError


class Stimuli(NamedTuple):
    episodes: Iterator[Episode]
    longest: int
    info: dict[str, jax.ShapeDtypeStruct]
    """The shapes of one step's."""
    labels: Labels


@contextlib.contextmanager
def opened(source: Any, spec: EnvSpec) -> Iterator[Stimuli]:
    """Checks that the source fits the policy, and gives its episodes in a recording's form."""
    if isinstance(source, str | Path):
        with Recording(source) as recording:
            info = as_steps(recording.episode(0), spec).before.info
            shapes = jax.eval_shape(lambda info: {key: rows[0] for key, rows in info.items()}, info)
            yield Stimuli(
                map(recording.episode, range(len(recording.lengths))),
                recording.lengths.max(),
                shapes,
                recording.labels(),
            )
        return
    try:
        arrays = dict(
            spaces.leaves(
                spaces.map_leaves(lambda leaf, part: _complete(part, leaf, spec), spec.observation, source),
                "observation",
            )
        )
        ((count, length),) = {array.shape[:2] for array in arrays.values()}
    except UsageError:
        raise
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise UsageError(f"Stimuli need axes (episode, time, agent) and then {_shapes(spec)}, but: {error}") from error
    total = {"length": Variable(np.asarray(length), complete=True)}
    episodes = (
        {name: Variable(array[index], ("time", "agent")) for name, array in arrays.items()} | total
        for index in range(count)
    )
    yield Stimuli(episodes, length, {}, {})


def _shapes(spec: EnvSpec) -> Any:
    return {name: leaf.shape for name, leaf in spaces.leaves(spec.observation, "observation")}


def _complete(stimuli: Any, leaf: spaces.ArraySpec, spec: EnvSpec) -> np.ndarray:
    """A single agent's stimuli may leave out the agent axis."""
    if not np.isfinite(stimuli).all():
        raise UsageError("The stimuli hold NaN or inf. For episodes of unequal lengths, replay the recording itself.")
    array = np.asarray(stimuli, leaf.dtype)
    if spec.num_agents == 1 and array.shape[2:] == leaf.shape:
        array = array[:, :, None]
    if array.shape[2:] != (spec.num_agents, *leaf.shape) or not array.size:
        raise ValueError(f"one has shape {np.shape(stimuli)}")
    return array


def _find(episode: Episode, name: str, specs: Tree, leading: tuple[int, ...]) -> Tree:
    """The variables under `name`, nested like `specs`, or `None` if they do not fit."""
    wanted = dict(spaces.leaves(specs, name))
    if specs is None or any(
        path not in episode or episode[path].values.shape[1:] != leading + leaf.shape for path, leaf in wanted.items()
    ):
        return None
    return jax.tree.unflatten(
        jax.tree.structure(specs),
        [episode[path].values.astype(leaf.dtype, copy=False) for path, leaf in wanted.items()],
    )


def as_steps(episode: Episode, spec: EnvSpec) -> Transition:
    length, agents = int(episode["length"].values), spec.num_agents
    observation = _find(episode, "observation", spec.observation, (agents,))

    def optional(name: str, default: np.ndarray) -> np.ndarray:
        values = (
            episode[name].values.astype(default.dtype)
            if name in episode
            else np.broadcast_to(default, (length, *default.shape))
        )
        if observation is None or values.shape[1:] != default.shape:
            raise UsageError(
                f"The recording does not fit this policy, which has {agents} agent(s), "
                f"{_shapes(spec)} and {spec.action}."
            )
        return values

    reward = optional("reward", np.zeros(agents, np.float32))
    before = TimeStep(
        observation,
        np.concatenate([np.zeros_like(reward[:1]), reward[:-1]]),
        None,
        None,
        optional("alive", np.ones(agents, bool)),
        optional("action_mask", spec.full_mask),
        _find(episode, "global_state", spec.global_state, ()),
        info={
            name.removeprefix("info."): variable.values
            for name, variable in episode.items()
            if name.startswith("info.") and variable.values.dtype != object
        },
        acting=optional("acting", np.ones(agents, bool)) if spec.turns else None,
    )
    action = optional(
        "action",
        np.zeros((agents, *spec.action.action_shape), spec.action.action_dtype),
    )
    return Transition(before, np.arange(length) == 0, {}, action, {}, before)
