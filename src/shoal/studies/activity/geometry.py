"""The shape of a population's activity: its principal components, and its likeness to another's."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.utils.extmath import svd_flip

from shoal.storage.recording import Recording
from shoal.studies.activity import nulls
from shoal.studies.activity.nulls import Columns, Steps, Tested
from shoal.studies.activity.variables import Activity, read_activity
from shoal.support.errors import UsageError

_NULL_COMPONENTS = 32


class Components(NamedTuple):
    trajectories: np.ndarray
    """The activity projected on the components, with axes `episode time component`."""
    explained_variance: np.ndarray
    """Each component's share of the variance."""
    loadings: np.ndarray
    """Each component's direction, with axes `component unit`."""


@dataclass(frozen=True, eq=False)
class Similarity(Tested):
    """How alike the activity of each pair of recordings is."""

    cka: np.ndarray
    """The linear centred kernel alignment of each pair, with axes `recording recording`."""
    shuffled: np.ndarray
    """The mean alignment with the stimuli of one recording exchanged: what a shared time course alone gives."""


def principal_components(recording: str | Path, count: int = 3, *, agent: int = 0) -> Components:
    """The principal components of the units' activity: one set, fitted to every step of every episode.

    Args:
        recording: What `record` wrote.
        count: How many components.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.

    Returns:
        `trajectories` with axes `episode time component`, each component's `explained_variance`, and its `loadings`.

    Example:
        >>> shoal.principal_components(recording, 2).explained_variance.shape
        (2,)
    """
    return components_of(read_activity(recording, agent), count)


def components_of(activity: Activity, count: int) -> Components:
    nulls.at_least(1, count=count)
    blocks = nulls.all_steps(activity.present)
    centred = _centred(activity.hidden, blocks)
    variances, directions = np.linalg.eigh(nulls.products(centred, centred, blocks)[0])
    kept = np.argsort(-variances)[: min(count, activity.present.sum())]
    loadings = svd_flip(None, directions.T[kept], u_based_decision=False)[1]
    trajectories = np.full((*activity.present.shape, len(kept)), np.nan)
    for steps in blocks:
        trajectories[steps] = centred(steps) @ loadings.T
    return Components(trajectories, variances[kept].clip(0) / (variances.sum() or 1), loadings)


def similarity(recordings: Sequence[str | Path], *, agent: int = 0, permutations: int = 199) -> Similarity:
    """Linear centred kernel alignment (Kornblith et al. 2019) between networks that saw the same stimuli.

    It is 1 for activity that differs only by a rotation and a scale, and the networks may differ in width.

    Args:
        recordings: Two or more. Record one, and give it to the other runs or checkpoints as `replay`.
        agent: Whose `hidden` units. Steps at which it is dead or waits for its turn are left out.
        permutations: How many exchanges of episodes make the null.

    Returns:
        The `cka` of each pair. The `effect` is that of each recording's first 32 principal components, on the steps
        that can be exchanged. It has a `p_value`, corrected over pairs, a `p_uncorrected`, and a `null` whose mean is
        `shuffled`.

    Example:
        >>> shoal.similarity([recording, recording]).cka.round(3).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """
    nulls.at_least(1, permutations=permutations)
    if isinstance(recordings, str | Path) or len(recordings := list(recordings)) < 2:
        raise UsageError("Give a list of two or more recordings.")
    activities = [read_activity(path, agent) for path in recordings]
    for path in recordings[1:]:
        _require_same_stimuli(recordings[0], path, agent)
    _require_independent_noise(recordings)
    return similarity_of(activities, permutations)


def similarity_of(activities: list[Activity], permutations: int) -> Similarity:
    valid = np.all([activity.present for activity in activities], 0)
    if not valid.any():
        raise UsageError("At no step does this agent have activity in all of these recordings.")
    cka = _alignments([activity.hidden for activity in activities], nulls.all_steps(valid), 0)[0]
    effects = np.full((1 + permutations, *cka.shape), np.nan)
    tested = valid & np.any([activity.distinct() for activity in activities], 0)
    if nulls.has_enough_episodes(tested, "similarity") and (blocks := nulls.exchangeable_steps(tested)):
        leading = [components_of(Activity(each.hidden, valid), _NULL_COMPONENTS).trajectories for each in activities]
        effects = _alignments(leading, blocks, permutations)
    np.fill_diagonal(cka, 1)
    return Similarity(cka, effects[1:].mean(0), **nulls.significance(effects))


def _alignments(tables: list[np.ndarray], blocks: list[Steps], permutations: int) -> np.ndarray:
    """The CKA of each pair of tables, with axes `1+permutations table table` and NaN on the diagonal."""
    centred = [_centred(table, blocks) for table in tables]
    norms = [np.linalg.norm(nulls.products(each, each, blocks)) or np.nan for each in centred]
    result = np.full((1 + permutations, len(tables), len(tables)), np.nan)
    for one, other in itertools.combinations(range(len(tables)), 2):
        shared = np.square(nulls.products(centred[one], centred[other], blocks, permutations)).sum((1, 2))
        result[:, one, other] = result[:, other, one] = shared / (norms[one] * norms[other])
    return result


def _centred(table: np.ndarray, blocks: list[Steps]) -> Columns:
    mean = sum(table[steps].sum((0, 1), float) for steps in blocks) / sum(time.size for _, time in blocks)
    return lambda steps: table[steps] - mean


def _require_independent_noise(recordings: Sequence[str | Path]) -> None:
    drawn_by: dict[int, Path] = {}
    for path in map(Path, recordings):
        with Recording(path) as recording:
            is_noisy = any(key.endswith("net.core_noise") and value for key, value in recording.settings.items())
            first = drawn_by.setdefault(recording.noise_seed, path) if is_noisy else path
        if not first.samefile(path):
            raise UsageError(
                f"The cores of {first} and {path} drew the same noise, which would count as likeness. "
                "Record the second again, with the first as its `replay` and with another `seed`."
            )


def _require_same_stimuli(first: str | Path, second: str | Path, agent: int) -> None:
    with Recording(first) as one, Recording(second) as other:
        names = [name for name in one.names if name.partition(".")[0] == "observation"]
        same = np.array_equal(one.lengths, other.lengths) and all(
            name in other.names and np.array_equal(one.read(name, at), other.read(name, at), equal_nan=True)
            for name in names
            for at in (np.s_[episode, :length, agent] for episode, length in enumerate(one.lengths))
        )
    if not same:
        raise UsageError(f"{first} and {second} hold different stimuli. Record the second with the first as `replay`.")
