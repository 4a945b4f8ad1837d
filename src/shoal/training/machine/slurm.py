"""What Slurm tells a task of its job step: the nodes, its own place, and its GPUs."""

import math
import os
import re
import zlib

from shoal.support.console import say
from shoal.support.errors import UsageError

_FIRST_PORT, _PORTS = 61440, 4096
"""The ports that JAX chooses from, for which a site may have opened its firewall."""


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise UsageError(
            f"This is one of several Slurm tasks, but {name} is not set. Pass Slurm's variables on to shoal, or give "
            "--coordinator, --num-processes and --process-id."
        )
    return os.environ[name]


def tasks() -> int:
    """How many tasks this step has, or 1 outside `srun`."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def index() -> int:
    """This task's place among them."""
    return int(_variable("SLURM_PROCID"))


def nodes() -> list[str]:
    """The names of the step's nodes, from a list like `gpu[08-10,12],login`. Task 0 runs on the first."""
    patterns = re.findall(r"(?:\[[^]]*]|[^,[])+", _variable("SLURM_STEP_NODELIST"))
    return [name for pattern in patterns for name in _expanded(pattern)]


def _expanded(pattern: str) -> list[str]:
    if not (found := re.fullmatch(r"(.*?)\[(.*?)](.*)", pattern)):
        return [pattern]
    prefix, ranges, rest = found.groups()
    numbers: list[str] = []
    for first, _, last in (each.partition("-") for each in ranges.split(",")):
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)]
    return [f"{prefix}{number}{ending}" for number in numbers for ending in _expanded(rest)]


def port() -> int:
    """The coordinator's port. It depends on the step too, so that two steps on one node do not join each other."""
    step = f"{_variable('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID', 0)}"
    return int(os.environ.get("JAX_COORDINATOR_PORT") or _FIRST_PORT + zlib.crc32(step.encode()) % _PORTS)


def devices(processes: int) -> list[int] | None:
    """This task's share of the GPUs that it can see, where an empty list is all of them.

    With `None` JAX chooses: those in `JAX_LOCAL_DEVICE_IDS`, or else only the one at the task's place on its node.
    """
    variables = os.environ
    if variables.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    # Like 2(x3),1. Processes need equally many devices, so the fullest node sets the share.
    layout = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get("SLURM_TASKS_PER_NODE", "")
    nodes = int(variables.get("SLURM_STEP_NUM_NODES", 1))
    tasks = max(map(int, re.findall(r"(?:^|,)(\d+)", layout)), default=math.ceil(processes / nodes))
    listed = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("ROCR_VISIBLE_DEVICES")
    on_node = int(variables.get("SLURM_GPUS_ON_NODE", 0))
    visible = len(listed.split(",")) if listed else on_node
    divided_by_slurm = listed and ("SLURM_GPUS_PER_TASK" in variables or visible < max(tasks, on_node))
    if tasks == 1 or divided_by_slurm:
        return list(range(visible))
    if visible < tasks:
        return None
    share, place = visible // tasks, int(variables.get("SLURM_LOCALID", 0))
    if visible % tasks and place == 0:
        say(f"{visible} GPUs do not divide over {tasks} tasks, so {visible % tasks} on this node will be idle.")
    return list(range(place * share, (place + 1) * share))
