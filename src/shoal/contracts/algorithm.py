"""The contract between an algorithm and the run loop."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from jaxtyping import Array

from shoal.contracts.spaces import Box, Discrete, MultiDiscrete
from shoal.contracts.types import (
    Behaviour,
    Clock,
    EnvSpec,
    Metrics,
    Policy,
    Steps,
    Transition,
    Tree,
    Weights,
    WholeEpisodes,
)
from shoal.settings.sections import TRACED, AlgoSettings, Config


class Algorithm(ABC):
    """A learning rule, as pure functions of its state. It knows nothing of suites, files, seeds or evaluation.

    The loop repeats one cycle: `ask` for a behaviour, play it as `rollout` says, and `tell` what happened.
    Inside `init`, `ask` and `tell`, the float fields of `self.settings` are traced values: compute with them, but
    do not branch on them in Python.
    """

    Settings: ClassVar[type[AlgoSettings]] = AlgoSettings
    defaults: ClassVar[dict[str, Any]] = {}
    """Dotted settings that replace shoal's general defaults."""
    actions: ClassVar[tuple[type, ...]] = (Discrete, MultiDiscrete, Box)
    """The kinds of action space that it can learn."""
    data_parallel: ClassVar[bool] = False
    """For shoal's own algorithms: `tell` sees only its device's environments, and sums over devices itself."""
    deterministic: ClassVar[bool] = False
    """Whether its policy has no distribution to sample from."""
    replays: ClassVar[bool] = False
    """Whether its state holds a replay buffer."""

    policy: Policy
    rollout: Steps | WholeEpisodes

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        """Sets `policy` and `rollout`. Loading a policy also calls this, so it must allocate nothing large."""
        self.config = config
        self.settings: Any = config.algo
        self.spec = spec

    @abstractmethod
    def init_weights(self, key: Array) -> Weights:
        """New networks and statistics. `init.run` may replace them before `init` sees them."""

    @abstractmethod
    def init(self, weights: Weights, key: Array) -> Tree:
        """The whole training state, which is checkpointed."""

    @abstractmethod
    def ask(self, state: Tree, clock: Clock) -> tuple[Tree, Behaviour]: ...

    @abstractmethod
    def tell(self, state: Tree, behaviour: Behaviour, experience: Any, clock: Clock) -> tuple[Tree, Metrics]:
        """Learns from a `Transition` (for `Steps`) or from `Episodes`. A non-finite metric stops the run."""

    @abstractmethod
    def policies(self, state: Tree) -> dict[str, Weights]:
        """What to evaluate and save, by name, each shaped like `init_weights`."""

    def check(self) -> None:  # noqa: B027
        """Raises `UsageError` for settings that cannot be trained with."""

    def unused(self) -> dict[str, str]:
        """Settings, or groups of them, that have no effect here, each with the reason. Giving one is an error."""
        return {}

    def derived(self) -> dict[str, Any]:
        """Definite values for settings whose defaults depend on others. They are stored when the run is created."""
        return {}

    def useful_devices(self, available: int) -> int:
        """How many devices to use when the user does not say."""
        return 1

    def value(self, weights: Weights, episode: Transition) -> Array | None:
        """The critic's estimate along episodes played from their start, with axes `time env agent`, for recordings."""
        return None

    def coefficients(self) -> dict[str, float]:
        """The settings that are passed to compiled code as data, so that changing one compiles nothing."""
        fields = type(self.settings).model_fields
        return {
            name: float(value)
            for name, value in self.settings
            if isinstance(value, float) or (value is not None and TRACED in fields[name].metadata)
        }

    def with_coefficients(self, coefficients: dict[str, Array]) -> Self:
        traced = copy.copy(self)
        traced.settings = self.settings.model_copy(update=coefficients)
        for name, part in vars(self).items():
            if isinstance(part, Algorithm):  # One that this is composed from.
                setattr(traced, name, part.with_coefficients(coefficients))
        return traced
