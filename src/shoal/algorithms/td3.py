"""Twin delayed DDPG (Fujimoto et al. 2018). Noise is in units of half the action's range."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from shoal import EnvSpec, Metrics, TimeStep, Tree, Weights, ops, stored_as
from shoal.algorithms import Learner, LearnerSettings, OffPolicy, OffPolicySettings
from shoal.networks import Architecture, DeterministicPolicy, QCritic
from shoal.settings import Config, Count, NonNegative


class TD3LearnerSettings(LearnerSettings):
    """The `algo.*` settings of any algorithm that has a `TD3Learner`.

    Example:
        >>> shoal.algorithms.TD3LearnerSettings().target_noise
        0.2
    """

    exploration_noise: NonNegative = 0.1
    """Deviation of the noise on the actor's actions, in half-ranges."""
    target_noise: NonNegative = 0.2
    """Deviation of the noise on the target's action, in half-ranges."""
    target_noise_clip: NonNegative = 0.5
    """The largest size of the noise on the target's action."""
    critics: Count = 2
    """How many critics. The target uses their minimum."""
    actor_follows: Literal["first", "min"] = "first"
    """Whether the actor climbs the first critic or the minimum of all."""


class TD3Settings(TD3LearnerSettings, OffPolicySettings):
    """The `algo.*` settings of TD3.

    Example:
        >>> ddpg = shoal.algorithms.TD3Settings(critics=1, actor_delay=1, target_noise=0)
    """


@stored_as("actor", "critics", "targets")
class Agent(NamedTuple):
    actor: ops.TrainState
    critics: ops.TrainState
    targets: Weights


def smoothed(action: Array, noise: Array, deviation: float, limit: float) -> Array:
    """Equation 14: clip(a + clip(sigma e, -c, c), -1, 1)."""
    return jnp.clip(action + jnp.clip(deviation * noise, -limit, limit), -1, 1)


class TD3Learner(Learner):
    """The updates of TD3 (Fujimoto et al. 2018).

    Args:
        policy: The actor, a `DeterministicPolicy`.
        critic: Its critics.
        settings: `TD3LearnerSettings`, as for any `Learner`.

    Example:
        >>> policy = networks.DeterministicPolicy(networks.Architecture(), spec)
        >>> critic = networks.QCritic(networks.Architecture(), spec)
        >>> learner = shoal.algorithms.TD3Learner(policy, critic, shoal.algorithms.TD3LearnerSettings())
        >>> sorted(jax.eval_shape(lambda: learner.init(learner.init_weights(key))).targets)
        ['actor', 'critics']
    """

    settings: TD3LearnerSettings

    def init(self, weights: Weights) -> Agent:
        return Agent(
            actor=self.actor_optimiser.init(weights["actor"]),
            critics=self.critic_optimiser.init(weights["critics"]),
            targets={"actor": weights["actor"], "critics": weights["critics"]},
        )

    def action(self, weights: Weights, timestep: TimeStep) -> Float[Array, "batch agent size"]:
        """The actor's action pi(o), in [-1, 1]."""
        return jnp.tanh(self.policy.forward(weights, timestep).heads["head"])

    def critic_target(self, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array) -> Array:
        """The target r + gamma min Q'(s', a'), with a' the target actor's action plus noise."""
        settings, targets, after = self.settings, agent.targets | statistics | {"critic_dropout": None}, batch.after
        action = smoothed(self.action(targets, after), noise, settings.target_noise, settings.target_noise_clip)
        return batch.target(self.critic.values(targets, after, action).min(0), settings.gamma)

    def update_critics(
        self, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array
    ) -> tuple[Agent, Metrics]:
        target = self.critic_target(statistics, agent, batch, noise)

        def loss(critics: Tree) -> tuple[Array, Metrics]:
            q = self.critic.values({"critics": critics, **statistics}, batch.before, batch.action)
            return ops.critic_regression(q, target)

        gradient, metrics = ops.grad(loss, has_aux=True)(agent.critics.params)
        return agent._replace(critics=self.critic_optimiser.step(agent.critics, gradient)), metrics

    def followed_value(self, statistics: Weights, agent: Agent, batch: ops.Batch, action: Array) -> Array:
        """Q_i(s, a_i, a_-i) by the critics that the actor follows, where the teammates' actions are replayed."""
        critics = agent.critics.params[:1] if self.settings.actor_follows == "first" else agent.critics.params
        return self.critic.values_if({"critics": critics, **statistics}, batch.before, batch.action, action).min(0)

    def actor_loss(self, actor: Tree, statistics: Weights, agent: Agent, batch: ops.Batch) -> Array:
        """The loss -Q_i(s, pi(o_i), a_-i)."""
        weights = {"actor": actor, **statistics}
        q = self.followed_value(statistics, agent, batch, self.action(weights, batch.before))
        return self.activity_loss(weights, batch.before) - ops.masked_mean(q, batch.before.alive)

    def update_actor(self, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array) -> tuple[Agent, Metrics]:
        loss, gradient = ops.value_and_grad(self.actor_loss)(agent.actor.params, statistics, agent, batch)
        actor = self.actor_optimiser.step(agent.actor, gradient)
        trained = {"actor": actor.params, "critics": agent.critics.params}
        targets = optax.incremental_update(trained, agent.targets, self.settings.tau)
        return agent._replace(actor=actor, targets=targets), {"actor_loss": loss}


class TD3(OffPolicy):
    """Twin delayed DDPG (Fujimoto et al. 2018): a deterministic actor that explores with Normal noise.

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> shoal.make_algorithm(shoal.algorithms.TD3, "gymnax/Pendulum-v1").exploration_noise()
        0.1
    """

    Settings = TD3Settings
    deterministic = True
    settings: TD3Settings

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.policy = DeterministicPolicy(Architecture.of(config), spec)
        self.critic = QCritic(Architecture.of(config, "critic"), spec, self.settings.centralised, self.settings.critics)

    def learner(self) -> TD3Learner:
        return TD3Learner(self.policy, self.critic, self.settings)

    def exploration_noise(self) -> float:
        return self.settings.exploration_noise
