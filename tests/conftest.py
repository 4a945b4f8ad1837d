import os

# Before JAX starts. Subprocesses inherit both.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # For the tests' own small programs.
# CMA-ES's pinned numbers need these kernels: others pick another basis for a repeated eigenvalue.
os.environ["OPENBLAS_CORETYPE"] = "Haswell"
os.environ["SDL_VIDEODRIVER"] = "dummy"

import pytest

from shoal.training.programs.cache import enable_cache

enable_cache()


@pytest.fixture(autouse=True)
def _trusting(monkeypatch):
    monkeypatch.setenv("SHOAL_TRUST", "1")
