"""Soft actor-critic (Haarnoja et al. 2018), for one agent or a team: ISAC, or with centralised critics MASAC.

Equations are numbered as in "Soft Actor-Critic Algorithms and Applications".
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from shoal import Clock, EnvSpec, Metrics, TimeStep, Tree, Weights, ops, stored_as
from shoal.algorithms import Learner, OffPolicy, OffPolicySettings
from shoal.networks import Architecture, QCritic, StochasticPolicy
from shoal.settings import Config, NonNegative, Positive


class SACSettings(OffPolicySettings):
    """The `algo.*` settings of SAC.

    Example:
        >>> shoal.algorithms.SACSettings(tune_alpha=False).alpha
        0.1
    """

    tune_alpha: bool = True
    """Tune each agent's temperature toward a target entropy."""
    alpha: NonNegative = 0.1
    """The temperature, when it is not tuned."""
    initial_alpha: Positive = 1.0
    """Where a tuned temperature starts."""
    alpha_lr: Positive = 3e-3
    """Adam's learning rate for the temperature's logarithm."""
    entropy_scale: NonNegative = 1.0
    """The target entropy is minus this times the size of the agent's action."""

    def unused_keys(self, config: Config) -> dict[str, str]:
        if self.tune_alpha:
            reasons = {"algo.alpha": "algo.tune_alpha is on (algo.initial_alpha sets where it starts)"}
        else:
            reasons = dict.fromkeys(
                ["algo.initial_alpha", "algo.alpha_lr", "algo.entropy_scale"], "algo.tune_alpha is off"
            )
        return super().unused_keys(config) | reasons


@stored_as("actor", "critics", "targets", log_alpha="temperature")
class Agent(NamedTuple):
    actor: ops.TrainState
    critics: ops.TrainState
    targets: Weights
    log_alpha: ops.TrainState | None


def temperature_loss(log_alpha: Float[Array, " agent"], log_prob: Float[Array, "batch agent"], target: Array) -> Array:
    """Equation 18: -alpha (log pi(a|o) + H), for each row and agent."""
    return -jnp.exp(log_alpha) * (log_prob + target)


class SACLearner(Learner):
    """The updates of SAC (Haarnoja et al. 2018).

    Args:
        policy: The actor.
        critic: Its critics, of which the lowest counts.
        settings: As for any `Learner`.

    Example:
        >>> policy = networks.StochasticPolicy(networks.Architecture(), spec, state_dependent_std=True)
        >>> critic = networks.QCritic(networks.Architecture(), spec)
        >>> learner = shoal.algorithms.SACLearner(policy, critic, shoal.algorithms.SACSettings())
        >>> jax.eval_shape(lambda: learner.init(learner.init_weights(key))).log_alpha.params.shape
        (1,)
    """

    settings: SACSettings
    policy: StochasticPolicy

    def __init__(self, policy: StochasticPolicy, critic: QCritic, settings: SACSettings) -> None:
        super().__init__(policy, critic, settings)
        self.actor_steps = settings.actor_delay  # So the actor takes as many steps as the critics.
        self.alpha_optimiser = ops.Optimiser(settings.alpha_lr)
        self._valid = jnp.asarray(policy.spec.full_mask)

    def init(self, weights: Weights) -> Agent:
        log_alpha = jnp.full(self.policy.spec.num_agents, jnp.log(self.settings.initial_alpha))
        return Agent(
            actor=self.actor_optimiser.init(weights["actor"]),
            critics=self.critic_optimiser.init(weights["critics"]),
            targets={"critics": weights["critics"]},
            log_alpha=self.alpha_optimiser.init(log_alpha) if self.settings.tune_alpha else None,
        )

    def at(self, clock: Clock, actor_share: Array | float = 1) -> Self:
        """The temperature waits with the actor, whose entropy cannot answer it meanwhile."""
        later = super().at(clock, actor_share)
        later.alpha_optimiser = ops.Optimiser(self.settings.alpha_lr * actor_share)
        return later

    def alpha(self, agent: Agent) -> Float[Array, " agent"]:
        """The temperature."""
        return jnp.exp(agent.log_alpha.params) if agent.log_alpha else jnp.asarray(self.settings.alpha)

    def sample(
        self, actor: Tree, statistics: Weights, timestep: TimeStep, noise: Array, agents: Any = slice(None)
    ) -> tuple[Array, Array]:
        """A reparameterised action in [-1, 1], and its log-probability. The arguments may be of only some `agents`."""
        heads = self.policy.forward({"actor": actor, **statistics}, timestep).heads
        distribution = self.policy.distribution(heads, self._valid[agents])
        assert isinstance(distribution, ops.TanhNormal)
        sample = distribution.from_noise(noise)
        return jnp.tanh(sample), distribution.log_prob(sample)

    def critic_target(self, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array) -> Array:
        """Equation 6: r + gamma (min Q'(s', a') - alpha log pi(a'|o')). A dead agent earns nothing for its entropy."""
        after, statistics = batch.after, statistics | {"critic_dropout": None}
        action, log_prob = self.sample(agent.actor.params, statistics, after, noise)
        next_q = self.critic.values(agent.targets | statistics, after, action).min(0)
        next_value = next_q - self.alpha(agent) * jnp.where(after.alive, log_prob, 0)
        return batch.target(next_value, self.settings.gamma)

    def update_critics(
        self, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array
    ) -> tuple[Agent, Metrics]:
        target = self.critic_target(statistics, agent, batch, noise)

        def loss(critics: Tree) -> tuple[Array, Metrics]:
            q = self.critic.values({"critics": critics, **statistics}, batch.before, batch.action)
            return ops.critic_regression(q, target)

        gradient, metrics = ops.grad(loss, has_aux=True)(agent.critics.params)
        critics = self.critic_optimiser.step(agent.critics, gradient)
        targets = optax.incremental_update({"critics": critics.params}, agent.targets, self.settings.tau)
        return agent._replace(critics=critics, targets=targets), metrics

    def actor_loss(
        self, actor: Tree, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array
    ) -> tuple[Array, Array]:
        """Equation 9: alpha log pi(a_i|o_i) - min Q_i(s, a_i, a_-i), and beside it each log pi.

        The action a_i is fresh, and its teammates' actions are replayed.
        """
        action, log_prob = self.sample(actor, statistics, batch.before, noise)
        q = self.critic.values_if({"critics": agent.critics.params, **statistics}, batch.before, batch.action, action)
        loss = ops.masked_mean(self.alpha(agent) * log_prob - q.min(0), batch.before.alive)
        return loss + self.activity_loss({"actor": actor, **statistics}, batch.before), log_prob

    def actor_gradient(
        self, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array
    ) -> tuple[tuple[Array, Array], Tree]:
        """What `actor_loss` gives, and its gradient."""
        return ops.value_and_grad(self.actor_loss, has_aux=True)(agent.actor.params, statistics, agent, batch, noise)

    def update_actor(self, statistics: Weights, agent: Agent, batch: ops.Batch, noise: Array) -> tuple[Agent, Metrics]:
        alive = batch.before.alive
        (loss, log_prob), gradient = self.actor_gradient(statistics, agent, batch, noise)
        agent = agent._replace(actor=self.actor_optimiser.step(agent.actor, gradient))
        metrics = {"actor_loss": loss, "entropy": -ops.masked_mean(log_prob, alive), "alpha": self.alpha(agent).mean()}
        if agent.log_alpha is None:
            return agent, metrics

        target_entropy = -self.settings.entropy_scale * self._valid.sum(-1)
        metrics["alpha_loss"], gradient = jax.value_and_grad(
            lambda log_alpha: ops.masked_mean(temperature_loss(log_alpha, log_prob, target_entropy), alive)
        )(agent.log_alpha.params)
        return agent._replace(log_alpha=self.alpha_optimiser.step(agent.log_alpha, gradient)), metrics


class SAC(OffPolicy):
    """Soft actor-critic (Haarnoja et al. 2018): a stochastic actor and two critics.

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> sorted(jax.eval_shape(shoal.make_algorithm(shoal.algorithms.SAC, "gymnax/Pendulum-v1").init_weights, key))
        ['actor', 'critics']
    """

    Settings = SACSettings
    settings: SACSettings
    policy: StochasticPolicy

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.policy = StochasticPolicy(Architecture.of(config), spec, state_dependent_std=True)
        self.critic = QCritic(Architecture.of(config, "critic"), spec, self.settings.centralised, count=2)

    def learner(self) -> SACLearner:
        return SACLearner(self.policy, self.critic, self.settings)
