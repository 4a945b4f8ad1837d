"""Several processes training one run through `jax.distributed`. With a single process, every function is trivial."""

import contextlib
import ipaddress
import math
import os
import re
import socket
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils

from shoal.support.console import say
from shoal.support.errors import UsageError
from shoal.training.machine.devices import offer_cpu_devices

_SILENCE_SECONDS = 30
"""A process that has been silent for this long is taken for dead, and the others end."""


@dataclass(frozen=True)
class Cluster:
    """Where this process stands among the others. Under `srun`, Slurm supplies whatever is left as `None`."""

    coordinator: str | None
    processes: int
    index: int | None

    @classmethod
    def find(cls, coordinator: str | None, processes: int | None, index: int | None) -> "Cluster | None":
        if (coordinator, processes, index) == (None, None, None):
            tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
            return cls(None, tasks, None) if tasks > 1 else None
        if processes == 1:
            return None
        if coordinator is None or processes is None or index is None:
            raise UsageError("Give --coordinator, --num-processes and --process-id together.")
        if not 0 <= index < processes:
            raise UsageError(f"--process-id must be from 0 to {processes - 1}, one less than --num-processes.")
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UsageError(f"--coordinator must be process 0's address as host:port, not '{coordinator}'.")
        return cls(coordinator, processes, index)

    def join(self, devices: int | None) -> None:
        """Waits for the others. On CPUs, each process offers its share of `devices`, or one device."""
        if devices and devices % self.processes:
            raise UsageError(f"devices={devices} does not divide over {self.processes} processes.")
        if jax.distributed.is_initialized():
            return
        offer_cpu_devices((devices or self.processes) // self.processes)
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
        jax.distributed.initialize(
            self.coordinator,
            self.processes,
            self.index,
            local_device_ids=None if self.coordinator else _slurm_devices(self.processes),
            coordinator_bind_address=self._bind_address(),
            cluster_detection_method="deactivate" if self.coordinator else "slurm",
            heartbeat_timeout_seconds=_SILENCE_SECONDS,
        )

    def _bind_address(self) -> str | None:
        """Process 0 listens only on the address that it was given. With `None`, it listens on all of its addresses."""
        if self.coordinator and self.index == 0 and _hides_loopback(host := self.coordinator.rpartition(":")[0]):
            say(
                f"On this machine {host} stands for a loopback address, which others cannot reach, so the coordinator "
                "listens on all addresses. To choose one, give --coordinator as an IP address."
            )
            return None
        return self.coordinator


def _hides_loopback(host: str) -> bool:
    """Whether a machine's name resolves to loopback, as Debian's own does. An address, or `localhost`, is meant so."""
    if re.fullmatch(r"[\d.]+|.*:.*", host) or re.search("localhost|loopback", host, re.IGNORECASE):
        return False
    with contextlib.suppress(OSError):  # JAX reports a name that does not resolve.
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    return False


def _slurm_devices(processes: int) -> list[int] | None:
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


def is_primary() -> bool:
    """Whether this is the process that writes the logs."""
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def wait_for_all() -> None:
    largest(0)
