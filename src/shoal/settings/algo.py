"""Groups of `algo.*` settings that several algorithms share."""

from collections.abc import Iterator
from typing import Annotated, Any

from shoal.settings.fields import Horizon, NamesCode, NonNegative
from shoal.settings.sections import AlgoSettings, Config

OptimiserName = Annotated[str, NamesCode(("adam", "adamw", "radam", "sgd"))]
"""A `method` of `ops.Optimiser`."""
DECAY_HORIZONS = {"algo.decay_steps": "steps", "algo.decay_episodes": "episodes"}
"""The lengths of a learning rate's decay, each with the budget that it follows."""


class GradientSettings(AlgoSettings):
    """`AlgoSettings` with a choice of optimiser, for `ops.Optimiser`.

    Example:
        >>> settings = shoal.settings.GradientSettings(optimiser="adamw", weight_decay=0.1)
        >>> optimiser = ops.Optimiser(1e-3, settings.optimiser, weight_decay=settings.weight_decay)
    """

    optimiser: OptimiserName = "adam"
    """The optimiser's name, or `file.py:name` of a function from the learning rate to an optax transformation."""
    weight_decay: NonNegative = 1e-4
    """Decoupled weight decay, for `adamw`."""

    def unused_keys(self, config: Config) -> dict[str, str]:
        takes = {"adam": ["adam_epsilon"], "radam": ["adam_epsilon"], "adamw": ["adam_epsilon", "weight_decay"]}
        ignored = [name for name in takes["adamw"] if name not in takes.get(self.optimiser, ())]
        return super().unused_keys(config) | {f"algo.{name}": f"algo.optimiser is {self.optimiser}" for name in ignored}


class ActivitySettings(AlgoSettings):
    """`AlgoSettings` with a cost of activity, for a learner that adds `activity_cost` to its loss.

    Example:
        >>> shoal.settings.ActivitySettings(activity_penalty=0.5).activity_cost(np.array([[1.0, 3.0]])).tolist()
        [2.5]
    """

    activity_penalty: NonNegative | None = None
    """Weight of the mean squared activity of the policy's `hidden` units in its loss."""

    def activity_cost(self, hidden: Any) -> Any:
        """The penalty for each vector of `hidden` units, or `None` if there is no penalty."""
        return None if self.activity_penalty is None else self.activity_penalty * (hidden**2).mean(-1)


class DecaySettings(GradientSettings):
    """`GradientSettings` with learning rates that can fall to zero over the run.

    Example:
        >>> shoal.settings.DecaySettings(lr_decay=True, decay_steps=1000).rate_share(250)
        0.75
    """

    lr_decay: bool = False
    """Lower the networks' learning rates linearly to zero over `algo.decay_steps`."""
    decay_steps: Horizon = 0
    """The length of that decay. 0 stands for the budget, and follows it if the run is extended."""

    def rate_share(self, step: Any) -> Any:
        """What to multiply a learning rate by at that step, which may be traced."""
        left = 1 - step / self.decay_steps if self.lr_decay else 1
        return left * (left > 0)

    def notices(self, config: Config) -> Iterator[str]:
        yield from super().notices(config)
        _, end = config.schedule.get("algo.decay_steps", [[0, self.decay_steps]])[-1]
        if self.lr_decay and end < config.steps:
            yield f"The learning rate reaches zero at algo.decay_steps={end}, before the budget ends."

    def unused_keys(self, config: Config) -> dict[str, str]:
        return super().unused_keys(config) | ({} if self.lr_decay else {"algo.decay_steps": "algo.lr_decay is off"})

    def derived_values(self, config: Config) -> dict[str, Any]:
        return super().derived_values(config) | {"algo.decay_steps": self.decay_steps or config.steps}
