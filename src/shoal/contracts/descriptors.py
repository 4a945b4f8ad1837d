"""The numbers that describe an episode, read from its last info. This does not import JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.support.errors import UsageError, unknown


def descriptor(info: Mapping[str, Any], key: str, agents: int) -> Any:
    """Its value for each agent, from a flat info of arrays. `KEY.N` is entry N of an array's last axis."""
    name, _, entry = key.rpartition(".")
    if key in info:
        values = info[key]
    elif name in info and entry.isdecimal() and int(entry) < sum(info[name].shape[-1:]):
        values = info[name][..., int(entry)]
    else:
        offered = [f"{each} {info[each].shape}" if info[each].size > 1 else each for each in info]
        remedy = f"The info has: {', '.join(offered)}." if info else "The environment's info has no numbers."
        raise unknown("descriptor", key, info, f"{remedy} These algorithms need none: es, openes, ars, cma_es, ppo.")
    if values.shape not in ((), (1,), (agents,)):
        raise UsageError(
            f"The descriptor '{key}' has shape {values.shape}, but should be one number, or one for each agent. "
            f"Name an entry of its last axis, as in {key}.0"
        )
    return values.astype("float32") * np.ones(agents, np.float32)
