"""Compiled programs."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax

from shoal.ops import precision
from shoal.settings.sections import Config
from shoal.training.machine import memory

_COMPILERS = ThreadPoolExecutor(thread_name_prefix="shoal-compiler")
_BESIDE = ThreadPoolExecutor(1, "shoal-learner")
_UNFINISHED: set[Future[Any]] = set()
_DETERMINISTIC = ContextVar("deterministic", default=False)


@contextlib.contextmanager
def numerics(config: Config) -> Iterator[None]:
    """Whatever is traced and compiled in here follows `matmul_precision` and `deterministic_kernels`."""
    with contextlib.ExitStack() as stack:
        stack.callback(_DETERMINISTIC.reset, _DETERMINISTIC.set(config.deterministic_kernels))
        stack.enter_context(precision.of_products(config.matmul_precision))
        yield


def is_busy() -> bool:
    """Whether any program is being compiled."""
    return bool(_UNFINISHED)


def _in_background(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    _UNFINISHED.add(future := _COMPILERS.submit(work, *arguments))
    future.add_done_callback(_UNFINISHED.discard)
    return future


def gpu_options(hot: bool = True) -> dict[str, Any]:
    """XLA's options for a GPU.

    Autotuning is most of the compiling, so only a `hot` program has it, and deterministic kernels rule it out, since
    two processes could choose kernels that round differently. Processes do not share it out, since one that finds the
    program in its cache would never do its share.
    """
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if _DETERMINISTIC.get() else {}
    options |= {"xla_gpu_autotune_level": 0} if _DETERMINISTIC.get() or not hot else {}
    return options | ({"xla_gpu_shard_autotuning": False} if jax.process_count() > 1 else {})


def _quick_to_compile() -> dict[str, Any]:
    older_emitters = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 1, **older_emitters}


def quick_to_run(threads: bool) -> dict[str, Any]:
    """XLA's CPU options for a program that training spends its time in.

    Without the region analysis, a replay buffer is copied at every iteration. Threads, and the YNN library that
    uses them, cost more than they give unless the products are large and cores are idle.
    """
    plain = {"xla_cpu_multi_thread_eigen": False, "xla_cpu_experimental_ynn_fusion_type": ""}
    always = {"xla_cpu_copy_insertion_use_region_analysis": True, "xla_cpu_prefer_vector_width": 512}
    return always | ({} if threads else plain)


def _unless_flagged(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that the user has chosen in `XLA_FLAGS`, which these would otherwise override."""
    flagged = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in options.items() if name not in flagged}


class Program:
    """A function compiled for the shapes of its first call. Other shapes are an error, never a silent recompilation."""

    _seconds_compiling = 0.0

    @staticmethod
    def working_clock() -> float:
        """Seconds on a clock that stands still while a call waits for its program to compile."""
        return time.perf_counter() - Program._seconds_compiling

    def __init__(
        self, function: Callable[..., Any], hot: dict[str, Any] | None = None, platform: str | None = None
    ) -> None:
        """A `hot` program takes those options on a CPU, and consumes its first argument.

        Give the `platform` if its arguments will not be on JAX's default backend.
        """
        self._hot, self._platform = hot, platform
        self._jitted = jax.jit(function, donate_argnums=(0,) if hot else ())
        self._compiling: Future[Any] | None = None
        self._compiled: Any = None

    @property
    def ready(self) -> bool:
        return self._compiled is not None

    def __call__(self, *arguments: Any) -> Any:
        self.compile(*arguments)
        return self._compiled(*arguments)

    def start(self, *arguments: Any) -> Future[Any]:
        """Starts a call on another thread. On a CPU, JAX runs the programs of one thread one after another."""
        self.compile(*arguments)
        return _BESIDE.submit(self._compiled, *arguments)

    def compile(self, *arguments: Any) -> None:
        """Compiles the function for these arguments, unless it has been, and waits for that."""
        if not self.ready:
            started = time.perf_counter()
            compiled = self.prepare(*arguments).result()
            memory.check_program(compiled)
            self._compiled = compiled
            Program._seconds_compiling += time.perf_counter() - started

    def prepare(self, *arguments: Any) -> Future[Any]:
        """Traces it now, and compiles it in the background. The arguments may be only shapes, with their sharding."""
        if self._compiling is None:
            for_cpu = {"xla_cpu_parallel_codegen_split_count": 4} | (self._hot or _quick_to_compile())
            each = {"cpu": for_cpu, "gpu": gpu_options(bool(self._hot))}
            options = _unless_flagged(each.get(self._platform or jax.default_backend(), {}))
            self._compiling = _in_background(self._jitted.lower(*arguments).compile, options)
        return self._compiling

    def shapes(self, *arguments: Any) -> Any:
        return self._jitted.eval_shape(*arguments)
