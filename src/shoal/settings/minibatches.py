"""The `algo.*` settings of an algorithm that learns from each rollout in shuffled minibatches, and then drops it."""

import math
from typing import TYPE_CHECKING, Any

from shoal.settings.fields import Count
from shoal.settings.sections import AlgoSettings, Config
from shoal.support.errors import UsageError

if TYPE_CHECKING:
    from shoal.contracts.types import EnvSpec

_FEWEST_ROWS = 128
"""The fewest rows of a minibatch on each device. With fewer, the exchange costs more than the split saves."""


class MinibatchSettings(AlgoSettings):
    """`AlgoSettings` for `ops.cut_sequences` and `ops.shuffled_minibatches`.

    Example:
        >>> config = shoal.make_algorithm("rec_ppo", "gymnax/CartPole-v1").config
        >>> shoal.settings.MinibatchSettings(chunk_length=8).sequence_length(config)
        8
    """

    rollout_length: Count = 32
    """Steps in each environment between updates."""
    chunk_length: Count | None = None
    """Train recurrent networks on consecutive pieces of this many steps. Default: the whole rollout."""
    epochs: Count = 4
    """Passes over each rollout."""
    minibatches: Count = 4
    """Gradient steps in each pass."""

    def recurrent(self, config: Config) -> bool:
        """Whether any network remembers."""
        return config.net.core != "none" or config.critic.core != "none"

    def sequence_length(self, config: Config) -> int:
        """Steps in each of the pieces that minibatches are made of."""
        return (self.chunk_length or self.rollout_length) if self.recurrent(config) else 1

    def _sequences(self, config: Config) -> int:
        return config.num_envs * self.rollout_length // self.sequence_length(config)

    def check_run(self, config: Config, spec: "EnvSpec") -> None:
        super().check_run(config, spec)
        length, sequences, devices = self.sequence_length(config), self._sequences(config), config.devices or 1
        if self.rollout_length % length:
            raise UsageError(f"algo.chunk_length={length} must divide algo.rollout_length={self.rollout_length}.")
        if sequences % (self.minibatches * devices):
            raise UsageError(
                f"A rollout gives {sequences} {'sequences' if self.recurrent(config) else 'steps'}, which do not "
                f"divide into algo.minibatches={self.minibatches} on {devices} device(s). "
                "Change num_envs, algo.minibatches or devices."
            )

    def unused_keys(self, config: Config) -> dict[str, str]:
        reasons = {} if self.recurrent(config) else {"algo.chunk_length": "no network is recurrent"}
        return super().unused_keys(config) | reasons

    def gpu_factor(self, config: Config) -> int:
        return self.gpu_factor_for_width(config.num_envs)

    def widened_values(self, config: Config, spec: "EnvSpec", wider: float, larger: int) -> dict[str, Any]:
        teams = len(spec.teams or config.teams)
        # A side has a whole number of environments for each of its seatings, whichever of the teams learn.
        parts = 2 * math.lcm(*range(1, teams + 1)) if config.selfplay.pool else 1
        parts *= (config.devices or 1) if config.num_seeds == 1 else 1
        pieces = config.num_envs if teams else self._sequences(config)

        wanted = range(self.minibatches, int(self.minibatches * wider / larger) + 1)
        count = max((each for each in wanted if pieces % (each * parts) == 0), default=self.minibatches)
        return super().widened_values(config, spec, wider, larger) | {"algo.minibatches": count}

    def useful_devices(self, config: Config, spec: "EnvSpec", available: int) -> int:
        per_minibatch = self._sequences(config) // self.minibatches
        rows = per_minibatch * self.sequence_length(config) * spec.num_agents
        fitting = (n for n in range(1, available + 1) if per_minibatch % n == 0 and config.num_envs % n == 0)
        return max(n for n in fitting if n == 1 or rows // n >= _FEWEST_ROWS)
