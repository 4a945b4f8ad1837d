"""Compiles each family's chunk for an H100, on a machine with no GPU: python benchmarks/gpu_compile.py [NAME ...]

It needs JAX's CUDA plugin, which `make gpu-compile` installs. Each row is of the defaults that a GPU gets. It fails if
the host decides anything inside a step or an update, or if a replay buffer is copied. It gives no timings.
"""

import math
import os
import re
import sys
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from shoal.ops import kernels
from shoal.runs import planning
from shoal.runs.environments import RunEnvironments
from shoal.runs.tracking import snapshot
from shoal.settings import syntax
from shoal.setup import requests
from shoal.training.cycle import Cycle, wide
from shoal.training.machine.placement import Placement
from shoal.training.playing.compiled_collector import CompiledCollector
from shoal.training.programs import compiling
from shoal.training.trainer import Trainer

FAMILIES = {
    "ppo": "ppo gymnax/CartPole-v1",
    "rec_ippo": "rec_ippo lbf/2s-8x8-2p-2f-coop",
    "sac": "sac gymnax/Pendulum-v1",
    "masac": "masac jaxmarl/MPE_simple_spread_v3",
    "dqn": "dqn gymnax/CartPole-v1",
    "pqn": "pqn gymnax/CartPole-v1",
    "openes": "openes gymnax/Pendulum-v1",
    "r2d2": "r2d2 gymnax/Breakout-MinAtar",
    "cleaner": "ppo jumanji/Cleaner-v0",
    "two_gpus": "ppo gymnax/CartPole-v1 num_envs=8192 devices=2",
}
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "while", "conditional", "call"}
"""Instructions that launch no kernel."""
LARGE_BYTES = 2**20


class Instruction(NamedTuple):
    name: str
    kind: str
    scope: str
    shapes: list[tuple[int, tuple[int, ...]]]
    """The bytes of an element, and the shape, of each array that it gives."""
    host_decides: bool
    loops: tuple[str, ...]
    """The bodies of the loops that it lies in. The first is the chunk's."""


def instructions(text):
    """Those of a compiled program that run as they stand, and so not those inside a fused kernel."""
    bodies = {found[2]: found[3] for found in re.finditer(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)}

    def walk(name, loops):
        for line in bodies[name].splitlines():
            if not (found := re.match(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(", line)):
                continue
            kind, scope = found[3], "".join(re.findall(r'op_name="([^"]*)"', line))
            shapes = [
                (max(1, int(bits or 8) // 8), tuple(map(int, filter(None, sizes.split(",")))))
                for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", found[2])
            ]
            decides = kind == "conditional" or (kind == "while" and "known_trip_count" not in line)
            yield Instruction(found[1], kind, scope, shapes, decides, loops)
            if kind == "while":
                body = re.search(r"body=%([\w.-]+)", line)[1]
                yield from walk(body, (*loops, body))
            elif kind in ("call", "conditional"):
                called = re.search(r"(?:to_apply|branch_computations|true_computation)=(.*?)(?:, metadata|$)", line)
                for each in re.findall(r"%([\w.-]+)", called[1]):
                    yield from walk(each, loops)

    return [each for each in walk(re.search(r"^ENTRY %(\S+)", text, re.M)[1], ()) if each.loops]


def compiled_chunk(command):
    """The program, and the numbers of rows in its replay buffers."""
    algorithm, env, *words = command.split()
    request = requests.request({"algorithm": algorithm, "environment": env} | syntax.read_words(words))
    environments = RunEnvironments(request, env)
    plan = planning.plan(request, environments, available=request.config.devices or 1)
    collector = CompiledCollector(environments.training, plan.algorithm.policy)
    shapes = Trainer(plan.algorithm, {0: collector}).shapes()

    gpus = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x2").devices

    class OnH100(Placement):
        @property
        def _mesh(self):
            return Mesh(np.array(gpus[: self.devices]), (self._axis,))

    placement = OnH100(plan.devices, 1)
    chunk = jax.jit(placement.everywhere(Cycle(plan.algorithm, collector).chunk), donate_argnums=0)
    with compiling.numerics(plan.algorithm.config):
        lowered = chunk.lower(placement.shapes(shapes), wide(0), np.int32(0))
    compiled = lowered.compile(compiling.gpu_options() | {"xla_gpu_autotune_level": 0})
    return compiled, {ring.capacity for ring in snapshot.rings(shapes)}


def report(name):
    """A row of the table, and the rules that the program breaks."""
    compiled, capacities = compiled_chunk(FAMILIES[name])
    every = instructions(compiled.as_text())
    launches = [each for each in every if each.kind not in FREE]
    gradients = [each.loops for each in launches if "/tell/" in each.scope and "transpose(" in each.scope]
    depth = min(map(len, gradients), default=0)  # A core's own loop lies deeper.
    updates = [loops[-1] for loops in gradients if len(loops) == depth]
    update = max(set(updates), key=updates.count, default=None)

    decided = [each for each in every if each.host_decides]
    own = [each for each in decided if "env_step" in each.scope or "env_reset" in each.scope]
    inside = [
        each
        for each in decided
        if (each not in own or "env_reset" in each.scope)
        and ("/step/" in each.scope or ("/tell/" in each.scope and len(each.loops) > 1))
    ]
    copies = [each.shapes[0] for each in launches if "copy" in each.name]  # Plain, or as a fused kernel.
    large = [size * math.prod(shape) for size, shape in copies if size * math.prod(shape) >= LARGE_BYTES]
    of_replay = [shape for _, shape in copies if capacities & set(shape)]
    memory = compiled.memory_analysis()
    cells = [
        f"`{FAMILIES[name]}`",
        sum("/step/" in each.scope for each in launches),
        sum(each.loops[-1] == update for each in launches) or "",
        len(inside),
        len(decided) - len(own),
        len(own),
        f"{len(large)} ({sum(large) / 1e6:.0f} MB)" if large else 0,
        sum(each.kind.startswith(("all-", "collective")) and not each.kind.endswith("-done") for each in launches),
        f"{(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e6:,.0f}",
    ]
    faults = [f"{name}: the host decides {each.scope}" for each in inside]
    return cells, faults + [f"{name}: replay of shape {shape} is copied" for shape in of_replay]


if __name__ == "__main__":
    names = sys.argv[1:] or list(FAMILIES)
    if not FAMILIES.keys() >= set(names):
        sys.exit(f"Choose from: {' '.join(FAMILIES)}")
    kernels.on_cpu = lambda: False

    print(
        "| Command | Kernels in a step | In an update | Host's decisions inside those | Between them "
        "| In the environment | Copies of 1 MB or more | Collectives | MB |\n|---|" + "--:|" * 8
    )
    broken = []
    for name in names:
        cells, faults = report(name)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        broken += faults
    sys.exit("\n".join(broken) or 0)
