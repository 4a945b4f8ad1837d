"""What environments, policies, collectors and algorithms say to each other.

Axes have the same names and order everywhere: `member time env agent`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

from shoal.contracts.actions import as_held, from_parts, own_shape, within_rounding
from shoal.contracts.layout import Layout
from shoal.contracts.spaces import ActionSpace, ArraySpec, leaves
from shoal.contracts.stored import stored_as
from shoal.support.errors import UsageError

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

Tree = Any
"""Arrays, nested in dictionaries, tuples and whatever else JAX can map over."""
Weights = dict[str, Tree]
"""A policy's networks and observation statistics, by name."""
Carry = dict[str, Any]
"""What a policy remembers between the steps of an episode. It is empty for a feed-forward policy."""
Metrics = dict[str, Any]
"""Each value is a `Mean`, a `Latest`, or a scalar to be averaged over iterations."""


@stored_as("observation", "reward", "terminated", "truncated", "alive", "action_mask", "global_state", "info", "acting")
class TimeStep(NamedTuple):
    """What an environment reports after a reset or a step. Only `observation` is required.

    Args:
        observation: Arrays with a leading agent axis, nested in any way.
        reward: One for each agent, or one number for the whole team.
        terminated: The episode is over, and nothing more could have been earned.
        truncated: The episode was cut short, so its future still has value.
        alive: For each agent, whether it can still act.
        action_mask: For each agent, the legal choices.
        global_state: What a centralised critic sees. Without it, the critic sees every agent's observation.
        info: Named values for recordings, metrics and an algorithm's `info_keys`. Policies never see them.
        acting: In a game of turns, for each agent, whether it is its turn. The actions and masks of those who wait
            are ignored, and their rewards still count.
        history: Not for an environment to give. In a batch that is replayed to networks with a core, it holds the
            steps before, from which they work out their carries.

    Example:
        >>> shoal.TimeStep(jnp.zeros((2, 3)), reward=1.0, truncated=True).done
        True
    """

    observation: Tree
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    alive: Any = None
    action_mask: Any = None
    global_state: Tree = None
    info: Tree = None
    acting: Any = None
    history: Tree = None

    @property
    def done(self) -> Any:
        """Whether the episode has ended in either way."""
        return self.terminated | self.truncated

    @property
    def choosing(self) -> Any:
        """For each agent, whether its action counts: it is alive, and is not waiting for its turn."""
        return self.alive if self.acting is None else self.alive & self.acting


ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
"""The keys of an observation that make its task one with goals."""
SUCCESS = "is_success"
"""The key of the info that says whether the goal is reached."""


class GoalTask(Protocol):
    """What a task would have made of steps, had their goals been others."""

    says_termination: bool

    def outcome(self, achieved: Tree, desired: Tree, info: Tree) -> tuple[Float[Array, " row"], Bool[Array, " row"]]:
        """The reward of each row, and if it `says_termination`, whether its episode would have ended."""


@dataclass(frozen=True)
class EnvSpec:
    """An environment's description. It declares the first four fields and `teams`, and shoal works out the others.

    Args:
        num_agents: How many act at each step.
        action: Each agent's `Discrete`, `MultiDiscrete` or `Box`. An environment may declare a dictionary or tuple of
            them, which algorithms see as one space.
        time_limit: Steps after which an episode is truncated.
        metrics: Keys of `info` whose values at the end of an episode are logged by evaluation.
        observation: The `shape` and `dtype` of each array that one agent sees.
        global_state: Likewise, if there is one.
        layout: How a suite arranges the same values.
        teams: If agents oppose each other: for each team's name, the indices of its agents.
        turns: Whether its time steps say who is `acting`.
        info: The `shape` and `dtype` of each of the algorithm's `info_keys`.
        frame_stack: The setting of that name: an axis and a count, if each image is a stack of the latest frames.
        goals: The task's own reward for any goal, where a learner replays steps with other goals. It is not stored.

    Example:
        >>> shoal.EnvSpec(2, shoal.Discrete(5), time_limit=100).full_mask.shape
        (2, 5)
    """

    num_agents: int
    action: ActionSpace
    time_limit: int = 1000
    metrics: tuple[str, ...] = ()
    observation: Tree = None
    global_state: Tree = None
    layout: Layout | None = None
    teams: dict[str, tuple[int, ...]] | None = None
    turns: bool = False
    info: dict[str, ArraySpec] | None = None
    frame_stack: tuple[int, ...] = ()
    goals: GoalTask | None = field(default=None, compare=False, repr=False)

    @property
    def full_mask(self) -> np.ndarray:
        """The team's action mask when nothing is forbidden."""
        return self.layout.pack_mask(None) if self.layout else np.stack([self.action.full_mask] * self.num_agents)

    def action_keys(self, key: str) -> list[str]:
        """The keys of an info that has an action under `key`: that, or one for each part if the action is nested."""
        return [path for path, _ in leaves(self._own_action, key)]

    def action_in(self, info: Tree, key: str, mask: Any) -> tuple[Any, Any]:
        """The actions under `key` in a batch's info, counted from 0 and joined, and for each whether it is legal.

        They are given as the environment takes them. Agents that differ by more than the size of
        one choice give them as shoal holds them.
        """
        batch, own = mask.shape[: mask.ndim - self.full_mask.ndim], self._own_action

        def part(path: str, kind: Any) -> Any:
            wanted = (self.num_agents, *own_shape(kind))
            if math.prod(shape := info[path].shape[len(batch) :]) != math.prod(wanted):
                raise UsageError(f"The info's '{path}' has shape {shape}, but the agents' actions have {wanted}.")
            return info[path].reshape(*batch, *wanted)

        parts = tuple(part(path, kind) for path, kind in leaves(own, key))
        action = within_rounding(from_parts(own, parts, self.action, mask.__array_namespace__()), self.action)
        if self.layout and own is self.action:  # Each has one choice, of its own size and numbering.
            action -= np.array([sum(np.ravel(part.start)) for each in self.layout.actions for _, part in leaves(each)])
        legal = self.action.allows(action, mask).reshape(*batch, self.num_agents, -1).all(-1)
        return action.astype(self.action.action_dtype), legal

    @property
    def _own_action(self) -> Any:
        alike = self.layout and all(each == self.layout.actions[0] for each in self.layout.actions)
        return self.layout.actions[0] if self.layout and alike else as_held(self.action)


class Env(Protocol):
    """One instance of a JAX environment, as pure functions. It never resets itself."""

    spec: EnvSpec

    def reset(self, key: Array) -> tuple[Tree, TimeStep]: ...

    def step(self, state: Tree, action: Array, key: Array) -> tuple[Tree, TimeStep]: ...


class Control(NamedTuple):
    """How a policy departs from its greedy action. A field left as `None` costs nothing.

    Args:
        noise: A stochastic policy samples if this is given. A deterministic one adds Normal noise of this size to
            continuous actions.
        epsilon: The chance of a uniformly random legal action.
        context: Anything else that the policy should be told, as a pytree of scalars.
        intervene: A function that the policy applies to its core's new carry, before anything reads that. Without a
            core it is given `{"hidden": ...}`. `shoal.evaluate` sets it. An algorithm's `ask` cannot.
        quiet: If this is given, a core leaves out its `net.core_noise`.
        dropout: If this is given, an encoder's dropout applies, and its keys are the extra `dropout`.
        seed: An integer from which a `NetworkPolicy` draws for `epsilon`, in place of the step's key. While it stays
            the same, so does a random action.

    Example:
        >>> policy = shoal.DeterministicPolicy(networks.Architecture(hidden=(2,)), spec)
        >>> control = shoal.Control(intervene=lambda carry: {"hidden": jnp.zeros_like(carry["hidden"])})
        >>> policy.act(policy.init(key), {}, timestep, key, control)[2]["hidden"].tolist()
        [[0.0, 0.0]]
    """

    noise: Any = None
    epsilon: Any = None
    context: Tree = None
    intervene: Any = None
    quiet: Any = None
    dropout: Any = None
    seed: Any = None


class Policy(Protocol):
    """Acts for one team in one environment. Any object with these two methods will do.

    Two more are used if it has them. `recorded_layers(weights, step)` gives arrays that a recording may hold, as
    `Algorithm.recorded_layers` does. `remember(carry, action)` gives the carry after an action that was forced on it.

    Example:
        >>> class Proportional:
        ...     def initial_carry(self):
        ...         return {}
        ...
        ...     def act(self, weights, carry, timestep, key, control):
        ...         return carry, weights["gain"] * timestep.observation[:, :1], {}
        >>> policy: shoal.Policy = Proportional()
    """

    def initial_carry(self) -> Carry:
        """What the team remembers when an episode starts."""

    def act(
        self, weights: Weights, carry: Carry, timestep: TimeStep, key: Array, control: Control
    ) -> tuple[Carry, Array, dict[str, Array]]:
        """Returns the next carry, the action in the environment's units, and named extras such as `hidden`."""


@runtime_checkable
class Critic(Protocol):
    """What a recording takes its `value` from, a piece of an episode at a time."""

    def initial_carry(self) -> Carry: ...

    def estimate(self, weights: Weights, steps: Transition, carry: Carry | None) -> tuple[Array, Carry]: ...


@dataclass(frozen=True)
class Steps:
    """A `rollout` in `num_envs` environments whose episodes run on between iterations. `tell` gets a `Transition`.

    Args:
        length: Steps in each environment.

    Example:
        >>> shoal.make_algorithm("ppo", "gymnax/CartPole-v1").rollout
        Steps(length=64)
    """

    length: int
    whole_episodes: ClassVar[bool] = False
    descriptors: ClassVar[tuple[str, ...]] = ()

    def environments(self, num_envs: int) -> int:
        """How many environments play, given the run's `num_envs`."""
        return num_envs

    def kept_steps(self, time_limit: int) -> int:
        """How many steps of each environment are held in memory at once."""
        return self.length


@dataclass(frozen=True)
class WholeEpisodes:
    """A `rollout` in which several policies play from a reset to the end. `tell` gets `Episodes`.

    Args:
        members: How many policies.
        each: Episodes that each plays.
        transitions: Also keep every step.
        moments: Also measure the observations, for `ops.update_statistics`.
        descriptors: Keys of the info, whose last values describe each episode. `KEY.N` is entry N of an array.

    Example:
        >>> shoal.make_algorithm("es", "gymnax/CartPole-v1").rollout
        WholeEpisodes(members=128, each=1, transitions=False, moments=False, descriptors=())
    """

    members: int
    each: int = 1
    transitions: bool = False
    moments: bool = False
    descriptors: tuple[str, ...] = ()
    whole_episodes: ClassVar[bool] = True

    def environments(self, num_envs: int) -> int:
        """How many environments play: one for each episode, whatever the run's `num_envs`."""
        return self.members * self.each

    def kept_steps(self, time_limit: int) -> int:
        """How many steps of each environment are held in memory at once."""
        return time_limit if self.transitions else 1


@dataclass(frozen=True)
class Updates:
    """A `rollout` in which nothing is played. `tell` gets no experience, and learns from the algorithm's `data`.

    Args:
        count: Gradient steps in each iteration. The run's `steps` count these.

    Example:
        >>> shoal.algorithms.BC.rollout
        Updates(count=8)
    """

    count: int
    whole_episodes: ClassVar[bool] = False
    descriptors: ClassVar[tuple[str, ...]] = ()

    def environments(self, num_envs: int) -> int:
        """How many environments play."""
        return 0

    def kept_steps(self, time_limit: int) -> int:
        """How many steps of each environment are held in memory at once."""
        return 0


Rollout = Steps | WholeEpisodes | Updates


class Behaviour(NamedTuple):
    """What an algorithm wants played next.

    Args:
        weights: For its policy, with a leading member axis for `WholeEpisodes`.
        control: Its `noise`, `epsilon` and `context` are scalars, or have one entry for each environment.
        starts: For `WholeEpisodes`: environments with the same number share a seed. By default none do.

    Example:
        >>> weights = shoal.DeterministicPolicy(networks.Architecture(), spec).init(key)
        >>> behaviour = shoal.Behaviour(weights, shoal.Control(epsilon=jnp.array([0.4, 0.01])))
    """

    weights: Weights
    control: Control = Control()
    starts: Int[Array, " env"] | None = None


class Transition(NamedTuple):
    """One step, with leading axes `time env` once collected.

    Args:
        before: What the agents saw.
        first: Whether `before` began an episode.
        carry: The policy's carry before it saw `before`.
        action: In the environment's units.
        extras: What the policy gave beside the action.
        after: What followed. At the end of an episode it holds the final observation, not a reset's.

    Example:
        >>> isinstance(steps, shoal.Transition), steps.first.shape, steps.after.reward.shape
        (True, (4, 2), (4, 2, 1))
    """

    before: TimeStep
    first: Any
    carry: Carry
    action: Any
    extras: dict[str, Any]
    after: TimeStep

    def without_info(self) -> Transition:
        """The same steps, with no info."""
        return self._replace(before=self.before._replace(info=None), after=self.after._replace(info=None))


@stored_as("count", "mean", "variance")
class Moments(NamedTuple):
    """Running statistics, as `ops.update_moments` keeps them.

    Args:
        count: How many values there have been.
        mean: Nested as one value is.
        variance: Likewise.

    Example:
        >>> isinstance(ops.empty_moments(spec.observation), shoal.Moments)
        True
    """

    count: Any
    mean: Tree
    variance: Tree


class Episodes(NamedTuple):
    """The outcome of `WholeEpisodes`. Member m played environments `m * each` to `(m + 1) * each - 1`.

    Args:
        returns: The mean over agents, or NaN where the episode met a non-finite number.
        lengths: In steps.
        moments: Of each episode's observations, if they were asked for.
        transitions: Padded to the time limit, if they were asked for.
        descriptors: By key, those that were asked for.

    Example:
        >>> shoal.Episodes(jnp.array([3.0, jnp.nan]), jnp.array([3, 1]), None, None).finite.tolist()
        [True, False]
    """

    returns: Float[Array, " env"]
    lengths: Int[Array, " env"]
    moments: Moments | None
    transitions: Transition | None
    descriptors: dict[str, Float[Array, " env"]] = {}

    @property
    def finite(self) -> Bool[Array, " env"]:
        """Which episodes met no NaN or inf."""
        return abs(self.returns) < np.inf


class Clock(NamedTuple):
    """Where a run stands when `ask` or `tell` is called. A schedule is a function of it.

    Args:
        key: Fresh for each call, and the same on every device.
        iteration: How many have ended.
        step: Environment steps before this iteration, as a float.

    Example:
        >>> clock = shoal.Clock(key, jnp.uint32(2), jnp.float32(250))
        >>> float(jnp.maximum(0.05, 1 - clock.step / 1000))
        0.75
    """

    key: Array
    iteration: Int[Array, ""]
    step: Float[Array, ""]


class Mean(NamedTuple):
    """A metric logged as `sum(total) / sum(count)` over the interval, and left out if nothing was counted.

    Args:
        total: A scalar.
        count: How many values it is the sum of.

    Example:
        >>> ended = steps.after.done
        >>> metrics = {"final_reward": shoal.Mean((steps.after.reward[..., 0] * ended).sum(), ended.sum())}
    """

    total: Any
    count: Any


class Latest(NamedTuple):
    """A metric logged as its most recent value.

    Args:
        value: A scalar, or a vector, which becomes a histogram for loggers that take one.

    Example:
        >>> metrics = {"updates": shoal.Latest(jnp.int32(12))}
    """

    value: Any


@stored_as("value")
class PerEnv(NamedTuple):
    """Marks state with a leading environment axis. A `data_parallel` algorithm sees only its device's part.

    Args:
        value: Any pytree of such arrays.

    Example:
        >>> state = {"discounted_return": shoal.PerEnv(jnp.zeros((16, spec.num_agents)))}
    """

    value: Tree


class Shared(NamedTuple):
    """Marks weights that all the members of a `Behaviour` have in common, and that so have no member axis.

    The policy is given them unmarked. The members' products with such a matrix are computed as one.

    Args:
        value: Any pytree of arrays.

    Example:
        >>> behaviour = shoal.Behaviour({"actor": shoal.Shared(jnp.eye(3)), "offset": jnp.zeros((16, 3))})
    """

    value: Tree


def counted(metrics: Metrics) -> Metrics:
    """The metrics, with each bare scalar as a `Mean` of one value."""
    return {name: value if isinstance(value, Mean | Latest) else Mean(value, 1) for name, value in metrics.items()}
