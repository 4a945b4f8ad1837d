import os

# Before JAX starts. Subprocesses inherit both.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")

import pytest

from shoal.training.compiling import enable_cache

enable_cache()


@pytest.fixture(autouse=True)
def _trusting(monkeypatch):
    monkeypatch.setenv("SHOAL_TRUST", "1")
