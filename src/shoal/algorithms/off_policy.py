"""What off-policy actor-critics share: replay, the warm-up, and the schedule of updates."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal import (
    Algorithm,
    Behaviour,
    Box,
    Clock,
    Control,
    EnvSpec,
    Latest,
    Metrics,
    Moments,
    Steps,
    TimeStep,
    Transition,
    Tree,
    UsageError,
    Weights,
    ops,
    stored_as,
)
from shoal.networks import Architecture, Network, NetworkPolicy, QCritic
from shoal.settings import ActivitySettings, Config, Count, DecaySettings, Fraction, Horizon, Positive, Whole

_LARGE_CRITIC = 2**14
_MOST_COPIED_BYTES = 2**30


def _has_core(config: Config) -> bool:
    return config.net.core != "none" or config.critic.core != "none"


class LearnerSettings(ActivitySettings, DecaySettings):
    """The `algo.*` settings of any `Learner`.

    Example:
        >>> shoal.algorithms.LearnerSettings(tau=0.005).actor_delay
        2
    """

    replays_histories: ClassVar[bool] = False
    """Whether its batches can hold the earlier steps that a core needs."""

    centralised: bool = False
    """Critics see the global state and the joint action, rather than one agent's observation and action."""
    buffer_size: Count = 1_000_000
    """Transitions that replay holds."""
    updates: Count = 8
    """Critic updates in each iteration."""
    batch_size: Count = 128
    """Transitions in each update."""
    actor_delay: Count = 2
    """Critic updates between turns of the actor, counted over the whole run."""
    lr: Positive = 1e-3
    """The actor's learning rate."""
    critic_lr: Positive = 2e-3
    """The critics' learning rate."""
    max_grad_norm: Positive | None = None
    """Clip on the gradient norm of the actor, and of the critics together."""
    gamma: Fraction = 0.99
    """Discount factor."""
    n_step: Count = 1
    """Rewards in a target before it bootstraps."""
    tau: Fraction = 0.01
    """How far target networks move toward the trained ones at each of their updates."""

    def rate_share_at(self, clock: Clock) -> Array:
        """What to multiply the learning rates by at that time."""
        return self.rate_share(clock.step)

    def check_run(self, config: Config, spec: EnvSpec) -> None:
        super().check_run(config, spec)
        if _has_core(config) and not self.replays_histories:
            raise UsageError(
                f"{config.algorithm} replays single steps, so it cannot train a core. Use net.core=none, or rec_sac."
            )


class OffPolicySettings(LearnerSettings):
    """`LearnerSettings`, and how `OffPolicy` collects steps.

    Example:
        >>> shoal.algorithms.OffPolicySettings().warmup_steps
        2000
    """

    replays_histories: ClassVar[bool] = True
    critic_name: ClassVar[str | None] = "critics"

    burn_in: Whole = 8
    """With a core: steps at the start of a replayed sequence that only warm up the carries."""
    trace: Count = 16
    """Steps after those, which are trained. A batch has `algo.batch_size` over this many sequences."""
    rollout_length: Count = 1
    """Steps in each environment in each iteration."""
    warmup_steps: Horizon = 2000
    """Steps of uniformly random actions before learning starts."""
    hindsight: Fraction = 0.8
    """On a task with goals: the share of replayed steps whose goal is replaced by one that was achieved later."""
    hold: Count = 1
    """The most iterations for which an environment keeps a random action of the warm-up. Long holds are rare."""
    side_by_side: bool = True
    """On two devices, the actor takes its turn while the critics take theirs, and so meets their earlier weights."""

    def check_run(self, config: Config, spec: EnvSpec) -> None:
        super().check_run(config, spec)
        iteration = config.num_envs * self.rollout_length
        needed = max(self.warmup_steps, iteration)
        if _has_core(config):
            self._check_core(config)
            needed = math.ceil(max(needed, config.num_envs * self._sequence_length) / iteration) * iteration
        if self.buffer_size < needed:
            raise UsageError(
                f"algo.buffer_size must hold the warm-up, algo.warmup_steps={self.warmup_steps}, and at least one "
                f"iteration's steps. Raise it to {needed:,}."
            )

    def _check_core(self, config: Config) -> None:
        if config.net.core == "rnn" and config.net.core_noise:
            raise UsageError(f"{config.algorithm} cannot replay a core's noise. Use net.core_noise=0, or rec_ppo.")
        if self.rollout_length > self.trace:
            raise UsageError(
                f"algo.rollout_length={self.rollout_length} is over algo.trace={self.trace}, so some steps would never "
                "be trained."
            )

    @property
    def _sequence_length(self) -> int:
        return self.burn_in + self.trace + self.n_step - 1

    def unused_keys(self, config: Config) -> dict[str, str]:
        of_a_core = {} if _has_core(config) else dict.fromkeys(["algo.burn_in", "algo.trace"], "no network has a core")
        return super().unused_keys(config) | of_a_core

    def notices(self, config: Config) -> Iterator[str]:
        yield from super().notices(config)
        if self.warmup_steps >= config.steps:
            yield f"Nothing will be learnt: algo.warmup_steps={self.warmup_steps} takes the whole budget."

    def gpu_factor(self, config: Config) -> int:
        rollout = config.num_envs * (self.rollout_length + self._sequence_length * _has_core(config))
        return self.gpu_factor_for_replay(self.buffer_size, max(self.warmup_steps, rollout))

    def widened_values(self, config: Config, spec: EnvSpec, wider: float, larger: int) -> dict[str, Any]:
        turns = round(self.updates * wider / larger / self.actor_delay)
        return super().widened_values(config, spec, wider, larger) | {
            "algo.batch_size": self.batch_size * larger,
            "algo.updates": max(self.updates, turns * self.actor_delay),
            "algo.warmup_steps": self.warmup_steps * larger,
        }

    def replay_buffer(self, config: Config, spec: EnvSpec) -> ops.ReplayBuffer | ops.HistoryBuffer:
        """The buffer that these settings describe."""
        sizes = self.buffer_size, config.num_envs, self.rollout_length
        options: dict[str, Any] = {
            "global_state": self.centralised or bool(config.privileged_critic),
            "frames_once": config.frames_once,
            "hindsight": self.hindsight,
        }
        if not _has_core(config):
            return ops.ReplayBuffer(spec, *sizes, **options, n_step=self.n_step)
        carry = jax.eval_shape(Network(Architecture.of(config), [], spec.observation, spec.num_agents).initial_carry)
        options |= {"burn_in": self.burn_in, "first_trained": self.burn_in}
        return ops.HistoryBuffer(spec, carry, *sizes, self._sequence_length, **options, n_step=self.n_step)

    def useful_devices(self, config: Config, spec: EnvSpec, available: int) -> int:
        """Two, where a second core can take the actor's turns. That pays with large networks, but copies the replay."""
        divides = self.updates % self.actor_delay == 0 and config.num_envs % 2 == 0
        suited = self.side_by_side and divides and spec.action.continuous
        if not (available > 1 and suited and jax.default_backend() == "cpu"):
            return 1

        critic = QCritic(Architecture.of(config, "critic"), spec, self.centralised)
        replay_bytes = ops.trees.size_in_bytes(jax.eval_shape(self.replay_buffer(config, spec).init))
        return 2 if critic.network.size >= _LARGE_CRITIC and replay_bytes <= _MOST_COPIED_BYTES else 1


class Learner(ABC):
    """The updates of an actor and its critics from replay.

    What it trains is an *agent*: a named tuple with the `TrainState`s `actor` and `critics`, and whatever else it
    needs. An agent holds no replay, so several can share one buffer.

    Args:
        policy: The actor.
        critic: Its critics.
        settings: Inside `init` and `tell`, give it the algorithm's, whose floats are then traced.

    Example:
        >>> learner = shoal.make_algorithm("td3", "gymnax/Pendulum-v1").learner()
        >>> isinstance(learner, shoal.algorithms.Learner), learner.actor_optimiser.learning_rate
        (True, 0.001)
    """

    actor_steps = 1
    """Gradient steps in each of the actor's turns."""

    def __init__(self, policy: NetworkPolicy, critic: QCritic, settings: LearnerSettings) -> None:
        self.policy, self.critic, self.settings = policy, critic, settings
        optimiser = partial(
            ops.Optimiser,
            method=settings.optimiser,
            max_grad_norm=settings.max_grad_norm,
            weight_decay=settings.weight_decay,
        )
        self.actor_optimiser = optimiser(settings.lr, separate=policy.network.separate)
        self.critic_optimiser = optimiser(settings.critic_lr, separate=critic.network.separate)

    def at(self, clock: Clock, actor_share: Array | float = 1) -> Self:
        """This learner, with the rates that `algo.lr_decay` leaves at that time, and only that share of the actor's."""
        later, share = copy.copy(self), self.settings.rate_share_at(clock)
        later.actor_optimiser, later.critic_optimiser = (
            replace(each, learning_rate=each.learning_rate * share * own)
            for each, own in ((self.actor_optimiser, actor_share), (self.critic_optimiser, 1))
        )
        return later

    def init_weights(self, key: Array) -> Weights:
        """A new actor, critics and statistics."""
        actor_key, critic_key = jax.random.split(key)
        return self.policy.init(actor_key) | self.critic.init(critic_key)

    @abstractmethod
    def init(self, weights: Weights) -> Any:
        """An agent that starts from those weights."""

    @abstractmethod
    def update_critics(self, statistics: Weights, agent: Any, batch: ops.Batch, noise: Array) -> tuple[Any, Metrics]:
        """Takes one gradient step of the critics. `noise` is standard Normal, and shaped like the batch's actions."""

    @abstractmethod
    def update_actor(self, statistics: Weights, agent: Any, batch: ops.Batch, noise: Array) -> tuple[Any, Metrics]:
        """Takes one gradient step of the actor. `noise` is standard Normal, and shaped like the batch's actions."""

    def activity_loss(self, weights: Weights, timestep: TimeStep) -> Array | float:
        """What `algo.activity_penalty` adds to the actor's loss."""
        if self.settings.activity_penalty is None:
            return 0.0
        return ops.masked_mean(
            self.settings.activity_cost(self.policy.forward(weights, timestep).hidden), timestep.alive
        )

    def learn(self, statistics: Weights, agent: Any, replay: Tree, key: Array, ready: Array) -> tuple[Any, Metrics]:
        """One iteration's updates, or none unless `ready`. Each metric is a mean over the updates that ran."""

        def with_dropout(update: Any, *names: str) -> Any:
            def updated(agent: Any, batch: ops.Batch, noise: Array) -> tuple[Any, Metrics]:
                own = jax.random.fold_in(key, noise.ravel()[0].view(jnp.uint32))  # Each update's noise is fresh.
                keys = dict(zip(names, jax.random.split(own, len(names)), strict=True))
                return update(statistics | keys, agent, batch, noise)

            return updated

        agent, metrics = ops.delayed_updates(
            with_dropout(self.update_critics, "critic_dropout"),
            with_dropout(self.update_actor, "critic_dropout", "dropout"),
            agent,
            replay,
            key,
            ready=ready,
            updates=self.settings.updates,
            batch_size=self.settings.batch_size,
            actor_delay=self.settings.actor_delay,
            actor_steps=self.actor_steps,
            side_by_side=getattr(self.settings, "side_by_side", False),
        )
        counts = {"critic_updates": Latest(agent.critics.steps), "actor_updates": Latest(agent.actor.steps)}
        return agent, {**metrics, **counts}


@stored_as("agent", "statistics", "replay", "held")
class OffPolicyState(NamedTuple):
    agent: Any
    statistics: dict[str, Moments]
    replay: Tree
    held: ops.HeldDraws | None = None


class OffPolicy(Algorithm):
    """Fills a replay buffer, at first with random actions, and has one `Learner` train on it.

    A subclass sets `policy` and `critic`, and says which `learner` and how much `exploration_noise`.

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> class TenCritics(shoal.algorithms.OffPolicy):
        ...     Settings = shoal.algorithms.SACSettings
        ...
        ...     def __init__(self, config, spec):
        ...         super().__init__(config, spec)
        ...         self.policy = networks.StochasticPolicy(config, spec, state_dependent_std=True)
        ...         self.critic = networks.QCritic(networks.Architecture.of(config, "critic"), spec, count=10)
        ...
        ...     def learner(self):
        ...         return shoal.algorithms.SACLearner(self.policy, self.critic, self.settings)
        >>> len(jax.eval_shape(shoal.make_algorithm(TenCritics, "gymnax/Pendulum-v1").init_weights, key)["critics"])
        10
    """

    Settings = OffPolicySettings
    defaults = {"steps": 100_000, "num_envs": 8}
    actions = (Box,)
    replays = True
    tolerates_lag = True
    settings: OffPolicySettings
    policy: NetworkPolicy
    critic: QCritic

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.rollout = Steps(self.settings.rollout_length)
        self.buffer = self.settings.replay_buffer(config, spec)

    @abstractmethod
    def learner(self) -> Learner:
        """The learner, made from `self.settings` at each call, so that it sees their traced values."""

    def exploration_noise(self) -> Any:
        """The `noise` of the policy's `Control`."""
        return 1.0

    def init_weights(self, key: Array) -> Weights:
        return self.learner().init_weights(key)

    def init(self, weights: Weights, key: Array) -> OffPolicyState:
        agent, statistics = self.learner().init(weights), ops.statistics_in(weights, self.data)
        held = ops.HeldDraws.empty(self.config.num_envs) if self.settings.hold > 1 else None
        return OffPolicyState(agent, statistics, self.buffer.init(), held)

    def policies(self, state: OffPolicyState) -> dict[str, Weights]:
        return {
            "policy": {"actor": state.agent.actor.params, "critics": state.agent.critics.params, **state.statistics}
        }

    def ask(self, state: OffPolicyState, clock: Clock) -> tuple[OffPolicyState, Behaviour]:
        at_random = (clock.step < self.settings.warmup_steps) & (not self.config.init.critic_warmup)
        held = state.held and state.held.advanced(clock.key, self.settings.hold)
        control = Control(noise=self.exploration_noise(), epsilon=jnp.float32(at_random), seed=held and held.seed)
        return state._replace(held=held), Behaviour({"actor": state.agent.actor.params, **state.statistics}, control)

    def tell(
        self, state: OffPolicyState, behaviour: Behaviour, steps: Transition, clock: Clock
    ) -> tuple[OffPolicyState, Metrics]:
        replay = self.buffer.add(state.replay, steps)
        frozen = self.config.init.holds_statistics(clock.step)
        statistics = ops.update_statistics(state.statistics, self.buffer.as_replayed(steps.before), frozen)
        batches = self.buffer.batches(replay, self.data)
        ready = batches.size >= jnp.maximum(self.settings.warmup_steps, 1)
        learner = self.learner().at(clock, self.config.init.actor_share(clock.step))
        agent, metrics = learner.learn(statistics, state.agent, batches, clock.key, ready)
        return OffPolicyState(agent, statistics, replay, state.held), metrics | {"buffer_size": Latest(batches.usable)}
