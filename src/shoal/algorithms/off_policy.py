"""What SAC and TD3 share: replay, warm-up, an ensemble of Q critics, and the schedule of delayed actor updates."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.spaces import ArraySpec, Box
from shoal.contracts.types import (
    Behaviour,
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
    Weights,
)
from shoal.networks.critics import QCritics
from shoal.networks.policies import NetworkPolicy
from shoal.ops import frames, normalisation, trees
from shoal.ops.frames import FrameReplay, Frames
from shoal.ops.optimiser import Learner, repeat
from shoal.ops.replay import Ring
from shoal.settings.sections import AlgoSettings, Config, Count, Fraction, Horizon, Positive
from shoal.support.errors import UsageError


class UpdateSettings(AlgoSettings):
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
    tau: Fraction = 0.01
    """How far target networks move toward the trained ones at each of their updates."""


class StreamSettings(UpdateSettings):
    rollout_length: Count = 1
    """Steps in each environment in each iteration."""
    warmup_steps: Horizon = 2000
    """Steps of uniformly random actions before learning starts."""


class Batch(NamedTuple):
    """Replayed transitions. Actions are scaled to [-1, 1], and `after` is from before any reset."""

    before: TimeStep
    action: Float[Array, "batch agent size"]
    after: TimeStep


class Agent(NamedTuple):
    """Everything that learns. It holds no replay, so several can share one buffer."""

    actor: Learner
    critics: Learner
    targets: Weights
    temperature: Learner | None = None


Replay = Ring | FrameReplay


class OffPolicyState(NamedTuple):
    agent: Agent
    statistics: dict[str, Moments]
    replay: Replay


def td_target(after: TimeStep, next_value: Float[Array, "batch agent"], gamma: float) -> Float[Array, "batch agent"]:
    """r + gamma (1 - terminated) V(s'). A truncation keeps its future."""
    return after.reward + gamma * jnp.where(after.terminated[:, None], 0, next_value)


def alive_mean(values: Float[Array, "batch agent"], alive: Array) -> Array:
    return jnp.where(alive, values, 0).sum() / jnp.maximum(alive.sum(), 1)


class OffPolicy(Algorithm):
    defaults = {"steps": 100_000, "num_envs": 8}
    actions = (Box,)
    replays = True
    policy: NetworkPolicy
    actor_steps: int
    """Gradient steps in each of the actor's turns."""

    def __init__(self, config: Config, spec: EnvSpec, policy: NetworkPolicy, critics: int) -> None:
        super().__init__(config, spec)
        self.policy = policy
        self.critics = QCritics(config, spec, self.settings.centralised, critics)
        self.rollout = Steps(self.settings.rollout_length)

    @abstractmethod
    def init_agent(self, weights: Weights) -> Agent: ...

    @abstractmethod
    def exploration_noise(self) -> Any: ...

    @abstractmethod
    def next_value(
        self, agent: Agent, statistics: Weights, after: TimeStep, noise: Array
    ) -> Float[Array, "batch agent"]:
        """The estimate of V(s') that the critics bootstrap from. `noise` is standard Normal, shaped like an action."""

    @abstractmethod
    def update_actor(self, agent: Agent, statistics: Weights, batch: Batch, noise: Array) -> tuple[Agent, Metrics]: ...

    def update_critics(self, agent: Agent, statistics: Weights, batch: Batch, noise: Array) -> tuple[Agent, Metrics]:
        target = td_target(batch.after, self.next_value(agent, statistics, batch.after, noise), self.settings.gamma)

        def loss(params: Tree) -> tuple[Array, Metrics]:
            values = self.critics.values(params, statistics, batch.before, batch.action)
            losses = [jnp.mean((value - target) ** 2) for value in values]
            metrics = {f"critic_{number}_loss": loss for number, loss in enumerate(losses, 1)}
            metrics |= {f"critic_{number}_value": value.mean() for number, value in enumerate(values, 1)}
            return sum(losses, jnp.zeros(())), metrics

        gradient, metrics = jax.grad(loss, has_aux=True)(agent.critics.params)
        rate, max_norm, separate = self.settings.critic_lr, self.settings.max_grad_norm, self.critics.network.separate
        return agent._replace(critics=agent.critics.step(gradient, rate, max_norm, separate=separate)), metrics

    def step_actor(self, agent: Agent, gradient: Tree) -> Agent:
        rate, max_norm, separate = self.settings.lr, self.settings.max_grad_norm, self.policy.network.separate
        return agent._replace(actor=agent.actor.step(gradient, rate, max_norm, separate=separate))

    def follow(self, agent: Agent) -> Agent:
        """Polyak averaging of the target networks."""
        trained = {name: getattr(agent, name).params for name in agent.targets}
        return agent._replace(targets=optax.incremental_update(trained, agent.targets, self.settings.tau))

    def learn(
        self, agent: Agent, statistics: Weights, replay: Replay, key: Array, ready: Array
    ) -> tuple[Agent, Metrics]:
        """One iteration's updates, or none unless `ready`. Each metric is a mean over the updates that really ran."""
        settings = self.settings
        sample_key, noise_key = jax.random.split(key)
        places = replay.sample(sample_key, (settings.updates, settings.batch_size))
        # Drawn at once, which is much faster: a row for each critic update, then one for each actor step.
        most_actor_steps = -(-settings.updates // settings.actor_delay) * self.actor_steps
        noise = jax.random.normal(
            noise_key, (settings.updates + most_actor_steps, settings.batch_size, *self.spec.full_mask.shape)
        )

        def update(index: Array, agent: Agent) -> tuple[Agent, Metrics]:
            batch = replay.take(places[index])
            agent, metrics = self.update_critics(agent, statistics, batch, noise[index])
            due = agent.critics.adam.count % settings.actor_delay == 0
            first_row = settings.updates + index // settings.actor_delay * self.actor_steps

            def actor_step(step: Array, agent: Agent) -> tuple[Agent, Metrics]:
                return self.update_actor(agent, statistics, batch, noise[first_row + step])

            agent, actor_metrics = repeat(actor_step, due * self.actor_steps, agent)
            return agent, metrics | actor_metrics

        agent, metrics = repeat(update, ready * settings.updates, agent)
        counts = {"critic_updates": Latest(agent.critics.adam.count), "actor_updates": Latest(agent.actor.adam.count)}
        return agent, metrics | counts

    def empty_replay(self, envs: int, frames_at_once: int) -> Replay:
        agents = self.spec.num_agents
        seen = TimeStep(
            jax.tree.map(lambda leaf: ArraySpec((agents, *leaf.shape), leaf.dtype), self.spec.observation),
            ArraySpec((agents,)),
            ArraySpec((), "bool"),
            alive=ArraySpec((agents,), "bool"),
            global_state=self.spec.global_state if self.settings.centralised else None,
        )
        action, size = ArraySpec(self.spec.full_mask.shape), self.settings.buffer_size
        if self.config.conventions == 1 or not frames.has_images((self.spec.observation, seen.global_state)):
            return Ring.empty(self._kept(seen, action, seen), size)
        numbered = frames.numbered(seen, frames.NUMBER)
        return FrameReplay(
            Ring.empty(self._kept(numbered, action, numbered), size),
            Frames.empty(seen, envs, size, self.spec.time_limit, frames_at_once),
        )

    def store(self, replay: Replay, steps: Transition, real: Array | None = None) -> Replay:
        """Adds collected steps, or only those that are `real`."""
        if not self.settings.centralised:
            steps = steps.without_global_state()
        kept = None if real is None else real.ravel()
        if isinstance(replay, Ring):
            return replay.add(self._rows(steps), kept)
        stored, steps = replay.frames.add(steps, real)
        return FrameReplay(replay.steps.add(self._rows(steps), kept), stored)

    def _rows(self, steps: Transition) -> Batch:
        assert isinstance(self.spec.action, Box)
        return trees.merge_axes(self._kept(steps.before, self.spec.action.to_unit(steps.action), steps.after), 2)

    def _kept(self, before: TimeStep, action: Any, after: TimeStep) -> Batch:
        dropped: Any = dict.fromkeys(["truncated", "action_mask", "info"])
        return Batch(before._replace(reward=None, terminated=None, **dropped), action, after._replace(**dropped))

    def init_weights(self, key: Array) -> Weights:
        actor_key, critic_key = jax.random.split(key)
        return self.policy.init(actor_key) | {"critics": self.critics.init(critic_key)} | self.critics.init_statistics()

    def init(self, weights: Weights, key: Array) -> OffPolicyState:
        replay = self.empty_replay(self.config.num_envs, 2 * self.config.num_envs * self.settings.rollout_length)
        return OffPolicyState(self.init_agent(weights), normalisation.statistics_in(weights), replay)

    def policies(self, state: OffPolicyState) -> dict[str, Weights]:
        return {
            "policy": {"actor": state.agent.actor.params, "critics": state.agent.critics.params, **state.statistics}
        }

    def ask(self, state: OffPolicyState, clock: Clock) -> tuple[OffPolicyState, Behaviour]:
        control = Control(noise=self.exploration_noise(), epsilon=jnp.float32(clock.step < self.settings.warmup_steps))
        return state, Behaviour({"actor": state.agent.actor.params, **state.statistics}, control)

    def tell(
        self, state: OffPolicyState, behaviour: Behaviour, steps: Transition, clock: Clock
    ) -> tuple[OffPolicyState, Metrics]:
        replay = self.store(state.replay, steps)
        statistics = normalisation.observe(state.statistics, steps.before)
        agent, metrics = self.learn(
            state.agent, statistics, replay, clock.key, replay.size >= self.settings.warmup_steps
        )
        return OffPolicyState(agent, statistics, replay), metrics | {"buffer_size": Latest(replay.usable)}

    def value(self, weights: Weights, episode: Transition) -> Array:
        assert isinstance(self.spec.action, Box)
        return self.critics.values(
            weights["critics"], weights, episode.before, self.spec.action.to_unit(episode.action)
        ).min(0)

    def check(self) -> None:
        self.check_networks()
        needed = max(self.settings.warmup_steps, self.config.num_envs * self.settings.rollout_length)
        if self.settings.buffer_size < needed:
            raise UsageError(
                f"algo.buffer_size must hold the warm-up and one iteration's steps. Raise it to at least {needed:,}."
            )

    def check_networks(self) -> None:
        if self.config.net.core != "none" or self.config.critic.core != "none":
            raise UsageError(
                f"{self.config.algorithm} replays single steps, so it cannot train a core. "
                "Use net.core=none, or rec_ppo."
            )
