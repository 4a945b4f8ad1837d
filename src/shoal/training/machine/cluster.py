"""Several processes training one run through `jax.distributed`. With a single process, every function is trivial."""

import collections
import contextlib
import ipaddress
import json
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from shoal.support.errors import UsageError
from shoal.training.machine import slurm
from shoal.training.machine.devices import has_cuda_plugin, nvidia_gpus, offer_cpu_devices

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
            return cls(None, slurm.tasks(), None) if slurm.tasks() > 1 else None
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
        """Joins the other processes. On CPUs, each process offers its share of `devices`, or one device."""
        if devices and devices % self.processes:
            raise UsageError(f"devices={devices} does not divide over {self.processes} processes.")
        if jax.distributed.is_initialized():
            return
        index = slurm.index() if self.index is None else self.index
        coordinator = self.coordinator or _slurm_coordinator()
        # JAX's coordinator has no authentication, and unless it is told otherwise it listens on every address.
        bind_address = self._bind_address(coordinator) if index == 0 else coordinator
        offer_cpu_devices((devices or self.processes) // self.processes)
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
        jax.distributed.initialize(
            coordinator,
            self.processes,
            index,
            local_device_ids=self._own_gpus(index) if self.coordinator else slurm.devices(self.processes),
            coordinator_bind_address=bind_address,
            cluster_detection_method="deactivate" if self.coordinator else "slurm",
            heartbeat_timeout_seconds=_SILENCE_SECONDS,
        )

    def _own_gpus(self, index: int) -> list[int] | None:
        """This process's share of the GPUs, if a coordinator on loopback shows that all processes are on one machine.

        With `None` it takes all that it can see, or those in `JAX_LOCAL_DEVICE_IDS`.
        """
        on_one_machine = re.fullmatch(r"(localhost|127\.[\d.]+|\[?::1\]?):\d+", str(self.coordinator))
        chosen = os.environ.get("JAX_LOCAL_DEVICE_IDS") or "CUDA_VISIBLE_DEVICES" in os.environ
        gpus = nvidia_gpus() if jax.config.values["jax_platforms"] != "cpu" else 0
        if chosen or not (on_one_machine and gpus and has_cuda_plugin()):
            return None
        if gpus < self.processes:
            raise UsageError(
                f"{self.processes} processes on this machine need a GPU each, but it has {gpus}. Use one process, or "
                "set JAX_PLATFORMS=cpu."
            )
        share = gpus // self.processes
        return list(range(index * share, (index + 1) * share))

    def _bind_address(self, coordinator: str) -> str:
        """The one address that process 0 listens on."""
        host, _, port = coordinator.rpartition(":")
        problem = f"On process 0's machine, {host} stands for a loopback address, which other machines cannot reach."
        if self.coordinator:
            if _hides_loopback(host):
                raise UsageError(f"{problem} Give the coordinator as an IP address, which on one machine is 127.0.0.1.")
            return coordinator
        if chosen := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
            return chosen
        if not _hides_loopback(host) or len(nodes := slurm.nodes()) == 1:
            return coordinator
        if facing := _address_facing(nodes[1], int(port)):
            return f"{facing}:{port}"
        raise UsageError(
            f"{problem} Nor is there a route to {nodes[1]}. Set JAX_COORDINATOR_BIND_ADDRESS=ADDRESS:{port}, with the "
            f"IP address at which the other nodes reach {host}, and JAX_COORDINATOR_PORT={port}."
        )


def _slurm_coordinator() -> str:
    """Where the tasks of a step find task 0. If they share one node, no other machine need reach it."""
    if chosen := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return chosen
    first, *others = slurm.nodes()
    return f"{first if others else '127.0.0.1'}:{slurm.port()}"


def _hides_loopback(host: str) -> bool:
    """Whether a machine's name resolves to loopback, as Debian's own does. An address, or `localhost`, is meant so."""
    if re.fullmatch(r"[\d.]+|.*:.*", host) or re.search("localhost|loopback", host, re.IGNORECASE):
        return False
    with contextlib.suppress(OSError):  # JAX reports a name that does not resolve.
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    return False


def _address_facing(host: str, port: int) -> str | None:
    """This machine's address on its route to `host`. Connecting a datagram socket finds that, and sends nothing."""
    try:
        routes = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, address in routes:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            own = ipaddress.ip_address(probe.getsockname()[0])
            if not own.is_loopback:
                return f"[{own}]" if own.version == 6 else str(own)
    return None


def check_agreement(facts: Mapping[str, str]) -> None:
    """Refuses, in every process, unless they all have the same `facts` and equally many devices."""
    if jax.process_count() == 1:
        return
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:  # Nothing can be exchanged then.
        _refuse_together(f"The processes have unequal numbers of devices: {list(counts.values())}.")
    first, *others = map(json.loads, _from_each(json.dumps(dict(facts)).encode()))
    for index, theirs in enumerate(others, 1):
        differences = [
            f"{key} is {first.get(key, 'not set')} in process 0 and {theirs.get(key, 'not set')} in process {index}"
            for key in first | theirs
            if first.get(key) != theirs.get(key)
        ]
        if differences:
            _refuse_together(f"The processes differ: {'; '.join(differences[:5])}.")


def _from_each(message: bytes) -> list[bytes]:
    """Every process's message, in their order, padded with spaces to one length."""
    (length,) = largest(len(message))
    rows = multihost_utils.process_allgather(np.frombuffer(message.ljust(length), np.uint8))
    return [row.tobytes() for row in rows]


def _refuse_together(cause: str) -> NoReturn:
    jax.distributed.shutdown()  # Otherwise the first to exit would end the others before they had said why.
    raise UsageError(
        f"{cause} They train one run, so they need the same command, code and devices, and a file system that they "
        "share. To run separate trainings in one Slurm step, pass --num-processes 1."
    )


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
