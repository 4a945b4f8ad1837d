"""Train agents by gradient, by evolution or by both, and record what their networks did.

These names are the whole public API. Each is imported when it is first used, so that `import shoal` is instant.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "api.training": ("train", "resume"),
    "api.loading": ("load",),
    "api.evaluating": ("evaluate",),
    "api.recording": ("record",),
    "api.inspecting": ("inspect",),
    "api.reporting": ("report",),
    "analysis.activity": ("principal_components", "event_average", "tuning", "decode"),
    "api.environments": ("make_env",),
    "support.errors": ("UsageError", "TrainingError"),
    "contracts.spaces": ("Discrete", "MultiDiscrete", "Box"),
    "contracts.types": ("EnvSpec", "TimeStep", "Steps", "WholeEpisodes", "Behaviour", "Control", "Mean", "Latest"),
    "contracts.algorithm": ("Algorithm",),
    "algorithms.ppo": ("PPO",),
    "networks.policies": ("StochasticPolicy", "DeterministicPolicy"),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shoal' has no attribute '{name}'")
    return getattr(importlib.import_module(f"shoal.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
