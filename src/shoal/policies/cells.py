"""`--policy cell:I,J`: an elite of an archive, which is in a checkpoint's state and not among its policies."""

import re
from pathlib import Path

import jax
import numpy as np

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import Weights
from shoal.ops import trees
from shoal.ops.archive import Archive, archives_in, is_archive, state_shapes
from shoal.storage.checkpoints import Checkpoint
from shoal.storage.run import checkpoint_steps
from shoal.support.errors import UsageError

PREFIX = "cell:"


def is_meant(name: str | None, algorithm: Algorithm) -> bool:
    """An algorithm with no archive is free to give such names to its own policies."""
    return str(name).startswith(PREFIX) and bool(archives_in(state_shapes(algorithm)))


def read_cell(run: Path, step: int, name: str, algorithm: Algorithm, stored_under: str) -> Weights:
    """The elite's weights at that step. The algorithm's state is `stored_under` that name."""
    if step not in checkpoint_steps(run):
        raise UsageError(f"{run} does not keep its archive of step {step:,}. Use the last checkpoint.")

    only_archives = jax.tree.map(
        lambda node: node if is_archive(node) else None, state_shapes(algorithm), is_leaf=is_archive
    )
    archive = archives_in(Checkpoint(run, step).restore("state", only_archives, stored_under))[0]
    return trees.take(archive.weights, _filled_cell(archive, name))


def _filled_cell(archive: Archive, name: str) -> int:
    numbers = name.removeprefix(PREFIX).split(",")
    place = [int(each) for each in numbers if re.fullmatch(r"\s*[0-9]{1,9}\s*", each)]
    if not len(numbers) == len(place) == len(archive.names) or max(place) >= archive.cells:
        raise UsageError(
            f"Cannot read '{name}'. After {PREFIX} give a number from 0 to {archive.cells - 1} for each of "
            f"{', '.join(archive.names)}, with commas between."
        )
    if not archive.filled[cell := int(np.ravel_multi_index(place, archive.shape))]:
        filled = np.argwhere(archive.filled.reshape(archive.shape))
        nearest = sorted(filled.tolist(), key=lambda other: np.square(np.subtract(other, place)).sum())[:1]
        hint = "".join(f" The nearest that is filled is {PREFIX}{','.join(map(str, each))}." for each in nearest)
        raise UsageError(f"No policy has reached {name}.{hint}")
    return cell
