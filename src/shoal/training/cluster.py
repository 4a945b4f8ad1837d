"""Agreement between the processes of one run. With a single process, every function is trivial."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_primary() -> bool:
    """Whether this is the process that writes the logs."""
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes, which all wait here for one another."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()
