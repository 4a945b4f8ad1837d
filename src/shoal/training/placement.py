"""Which devices a run uses, and how its state lies on them."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shoal.console import say
from shoal.errors import UsageError
from shoal.ops import parallel, trees
from shoal.types import PerEnv, Tree


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def offer_cpu_devices(count: int) -> None:
    """Presents the CPU as `count` devices, unless the user has chosen a number or JAX has already started.

    XLA barely threads the small products of RL, so one device to a core is much faster than one for all.
    """
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if not chosen:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def find_devices(wanted: int | None, earlier: int | None = None) -> int:
    """How many devices are worth using: those `wanted`, or as many as a resumed run had `earlier`, or all."""
    offer_cpu_devices(max(cores(), wanted or earlier or 1))
    present = jax.device_count()
    if jax.process_count() > 1:
        if wanted not in (None, present):
            raise UsageError(f"Several processes use all of their {present} devices. Leave out devices={wanted}.")
        return present
    if wanted and wanted > present:
        raise UsageError(
            f"devices={wanted}, but JAX has only {present}. On a CPU it can have more only if shoal trains before "
            "anything else uses JAX, or if JAX_NUM_CPU_DEVICES is set."
        )
    if earlier and not wanted and earlier > present:
        say(f"This run had {earlier} devices, and continues on the {present} here.")
    elif not wanted and present < cores() and jax.default_backend() == "cpu":
        say(f"JAX started with {present} CPU device(s). JAX_NUM_CPU_DEVICES={cores()} would give one to each core.")
    return min(present, max(cores(), wanted or earlier or 1)) if jax.default_backend() == "cpu" else present


def check_memory(shapes: Tree, replay: Tree, devices: int, seeds: int) -> None:
    """Refuses a state that cannot fit, before any of it is allocated. `replay` is the part that is replay buffers."""
    needed, buffers = (trees.size_in_bytes(part) * max(seeds, devices) for part in (shapes, replay))
    accelerator = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    room = accelerator * devices if accelerator else psutil.virtual_memory().available
    if needed > room:
        what, remedy = ("training state", "num_envs, num_seeds or the size of the networks")
        if buffers > needed / 2:
            what, remedy = "replay buffer", "algo.buffer_size"
        raise UsageError(
            f"The {what} needs {needed / 1e9:,.1f} GB, but {room / 1e9:,.1f} GB of memory is free. Lower {remedy}."
        )


@dataclass(frozen=True)
class Placement:
    """One seed splits its environments over the devices. Several seeds gain a leading axis, and that is split."""

    devices: int
    seeds: int

    @property
    def _axis(self) -> str:
        return "seed" if self.seeds > 1 else parallel.AXIS

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(jax.devices()[: self.devices]), (self._axis,))

    def _specs(self, state: Tree) -> Tree:
        def spec(node: Any) -> Any:
            split = self.seeds > 1 or isinstance(node, PerEnv)
            return jax.tree.map(lambda _: PartitionSpec(self._axis) if split else PartitionSpec(), node)

        return jax.tree.map(spec, state, is_leaf=lambda node: isinstance(node, PerEnv))

    def each_seed(self, function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
        """Maps `function` over the seeds of its first argument. The `shared` arguments after it are common to all."""
        return jax.vmap(function, (0,) + (None,) * shared) if self.seeds > 1 else function

    def spread(self, function: Callable[..., tuple[Tree, Tree]]) -> Callable[..., tuple[Tree, Tree]]:
        """Runs `function(state, *shared) -> (state, report)`, written for one seed, on every seed and device."""

        def everywhere(state: Tree, *shared: Any) -> tuple[Tree, Tree]:
            mapped = self.each_seed(function, len(shared))
            if self._mesh.size == 1:
                return mapped(state, *shared)
            specs, report = self._specs(state), self._specs(0)
            # Its default checks refuse some suites' code, and would sum gradients unasked. `ops.parallel` reduces.
            return jax.shard_map(
                mapped,
                mesh=self._mesh,
                in_specs=(specs, *[PartitionSpec()] * len(shared)),
                out_specs=(specs, report),
                check_vma=False,
            )(state, *shared)

        return everywhere

    def put(self, states: Sequence[Tree]) -> Tree:
        """One state for each seed, placed on the devices."""
        state = jax.tree.map(lambda *leaves: np.stack(leaves), *states) if self.seeds > 1 else states[0]

        def place(leaf: Any, spec: PartitionSpec) -> Any:
            if self._mesh.size == 1:
                return jax.device_put(leaf, self._mesh.devices[0], may_alias=isinstance(leaf, jax.Array))
            return jax.make_array_from_callback(
                leaf.shape, NamedSharding(self._mesh, spec), lambda at: np.array(np.asarray(leaf)[at])
            )

        return jax.tree.map(place, state, self._specs(state))

    def fetch(self, tree: Tree) -> list[Tree]:
        """Each seed's part of `tree`, as NumPy arrays, on every process."""

        def whole(leaf: Any) -> np.ndarray:
            here = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
            return np.asarray(leaf if here else multihost_utils.process_allgather(leaf, tiled=True))

        tree = jax.tree.map(whole, tree)
        return [trees.take(tree, (seed, ...)) for seed in range(self.seeds)] if self.seeds > 1 else [tree]
