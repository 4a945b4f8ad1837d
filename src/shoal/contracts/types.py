"""What environments, policies, collectors and algorithms say to each other.

Axes have the same names and order everywhere: `member time env agent`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from shoal.contracts.layout import Layout
from shoal.contracts.spaces import ActionSpace
from shoal.contracts.stored import stored_as

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

Tree = Any
Weights = dict[str, Tree]
"""A policy's networks and observation statistics, by name."""
Carry = dict[str, Any]
"""What a policy remembers between steps: zeros when an episode starts, and empty for a feed-forward policy."""


@stored_as("observation", "reward", "terminated", "truncated", "alive", "action_mask", "global_state", "info")
class TimeStep(NamedTuple):
    """What an environment reports after a reset or a step. Only `observation` is required."""

    observation: Tree
    """Arrays with a leading agent axis, nested in any way."""
    reward: Any = 0.0
    """One for each agent, or one number for the whole team."""
    terminated: Any = False
    """The episode is over, and nothing more could have been earned."""
    truncated: Any = False
    """The episode was cut short, so its future still has value."""
    alive: Any = None
    """For each agent, whether it can still act."""
    action_mask: Any = None
    """For each agent, the legal choices."""
    global_state: Tree = None
    """What a centralised critic sees. Without it, the critic sees every agent's observation."""
    info: Tree = None
    """Named values for recordings and metrics. Policies never see them."""

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated


@dataclass(frozen=True)
class EnvSpec:
    """An environment's description. It declares the first four fields, and shoal works out the others."""

    num_agents: int
    action: ActionSpace
    time_limit: int = 1000
    metrics: tuple[str, ...] = ()
    """Keys of `info` whose values at the end of an episode are logged by evaluation."""
    observation: Tree = None
    global_state: Tree = None
    layout: Layout | None = None

    @property
    def full_mask(self) -> np.ndarray:
        """The team's action mask when nothing is forbidden."""
        return self.layout.pack_mask(None) if self.layout else np.stack([self.action.full_mask] * self.num_agents)


class Env(Protocol):
    """One instance of a JAX environment, as pure functions. It never resets itself."""

    spec: EnvSpec

    def reset(self, key: Array) -> tuple[Tree, TimeStep]: ...

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, TimeStep]: ...


@dataclass(frozen=True)
class LastInfo:
    """Asks a Python environment for the latest value in its episode of each of these info keys, or NaN."""

    keys: tuple[str, ...]


class Control(NamedTuple):
    """How a policy departs from its greedy action. A field left as `None` costs nothing."""

    noise: Any = None
    """A stochastic policy samples if this is given. A deterministic one adds Normal noise of this size."""
    epsilon: Any = None
    """The chance of a uniformly random legal action."""
    silence: Any = None
    """For each hidden unit, whether it is held at zero."""


class Policy(Protocol):
    """Acts for one team in one environment."""

    def initial_carry(self) -> Carry: ...

    def act(
        self, weights: Weights, carry: Carry, timestep: TimeStep, key: Array, control: Control
    ) -> tuple[Carry, Array, dict[str, Array]]:
        """Returns the next carry, the action in the environment's units, and named extras such as `hidden`."""


@dataclass(frozen=True)
class Steps:
    """Asks for `length` steps in each of `num_envs` environments, whose episodes run on between iterations."""

    length: int


@dataclass(frozen=True)
class WholeEpisodes:
    """Asks that each of `members` policies play `each` episodes from a reset."""

    members: int
    each: int = 1
    transitions: bool = False
    moments: bool = False


class Behaviour(NamedTuple):
    """What an algorithm wants played next."""

    weights: Weights
    """With a leading member axis for `WholeEpisodes`."""
    control: Control = Control()
    """Each field is a scalar or has one entry per environment."""
    starts: Int[Array, " env"] | None = None
    """For `WholeEpisodes`: environments with the same number share a seed. By default none do."""


class Transition(NamedTuple):
    """One step, with leading axes `time env` once collected."""

    before: TimeStep
    first: Any
    """Whether `before` began an episode."""
    carry: Carry
    """The policy's carry before it saw `before`."""
    action: Any
    extras: dict[str, Any]
    after: TimeStep
    """What followed the action. At the end of an episode it holds the final observation, not a reset's."""

    def without_global_state(self) -> Transition:
        before, after = (timestep._replace(global_state=None) for timestep in (self.before, self.after))
        return self._replace(before=before, after=after)


@stored_as("count", "mean", "variance")
class Moments(NamedTuple):
    count: Any
    mean: Tree
    variance: Tree


class Episodes(NamedTuple):
    """The outcome of `WholeEpisodes`. Member m played environments `m * each` to `(m + 1) * each - 1`."""

    returns: Float[Array, " env"]
    """NaN where the episode met a non-finite number."""
    lengths: Int[Array, " env"]
    moments: Moments | None
    """Of each episode's observations."""
    transitions: Transition | None
    """Padded to the time limit."""
    stuck: Bool[Array, " env"] | None = None
    """Where an agent was left no legal action."""

    @property
    def sound(self) -> Bool[Array, " env"]:
        return abs(self.returns) < np.inf


class Clock(NamedTuple):
    """Where a run stands when `ask` or `tell` is called."""

    key: Array
    """Fresh for each call, and the same on every device."""
    iteration: Int[Array, ""]
    step: Float[Array, ""]
    """Environment steps before this iteration."""


class Mean(NamedTuple):
    """A metric logged as `sum(total) / sum(count)` over the interval, and left out if nothing was counted."""

    total: Any
    count: Any


class Latest(NamedTuple):
    """A metric logged as its most recent value. A vector becomes a histogram, for loggers that take one."""

    value: Any


@stored_as("value")
class PerEnv(NamedTuple):
    """Marks state with a leading environment axis, which is split over devices."""

    value: Tree


Metrics = dict[str, Any]
"""Each value is a `Mean`, a `Latest`, or a scalar to be averaged over iterations."""


def counted(metrics: Metrics) -> Metrics:
    """With each bare scalar as a `Mean` of one value."""
    return {name: value if isinstance(value, Mean | Latest) else Mean(value, 1) for name, value in metrics.items()}
