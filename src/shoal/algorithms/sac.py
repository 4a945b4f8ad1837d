"""Soft actor-critic (Haarnoja et al. 2018), for one agent or a team: ISAC, or with centralised critics MASAC."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.algorithms.off_policy import Agent, Batch, OffPolicy, StreamSettings, alive_mean
from shoal.contracts.types import EnvSpec, Metrics, TimeStep, Tree, Weights
from shoal.networks.policies import StochasticPolicy
from shoal.ops.distributions import TanhNormal
from shoal.ops.optimiser import Learner
from shoal.settings.sections import Config, NonNegative, Positive


class SACSettings(StreamSettings):
    tune_alpha: bool = True
    """Tune each agent's temperature toward a target entropy."""
    alpha: NonNegative = 0.1
    """The temperature, when it is not tuned."""
    initial_alpha: Positive = 1.0
    """Where a tuned temperature starts."""
    alpha_lr: Positive = 3e-3
    """The learning rate of the temperature's logarithm."""
    entropy_scale: NonNegative = 1.0
    """The target entropy is minus this times the size of the agent's action."""


def temperature_loss(log_alpha: Float[Array, " agent"], log_prob: Float[Array, "batch agent"], target: Array) -> Array:
    """-alpha (log pi(a|o) + H): equation 18 of Haarnoja et al. 2018, for each row and agent."""
    return -jnp.exp(log_alpha) * (log_prob + target)


class SAC(OffPolicy):
    Settings = SACSettings
    settings: SACSettings
    policy: StochasticPolicy

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec, StochasticPolicy(config, spec, state_dependent_spread=True), critics=2)
        self.actor_steps = self.settings.actor_delay

    def init_agent(self, weights: Weights) -> Agent:
        log_alpha = jnp.full(self.spec.num_agents, jnp.log(self.settings.initial_alpha))
        temperature = Learner.of(log_alpha) if self.settings.tune_alpha else None
        return Agent(
            Learner.of(weights["actor"]), Learner.of(weights["critics"]), {"critics": weights["critics"]}, temperature
        )

    def exploration_noise(self) -> float:
        return 1.0

    def alpha(self, agent: Agent) -> Float[Array, " agent"]:
        return jnp.exp(agent.temperature.params) if agent.temperature else jnp.asarray(self.settings.alpha)

    def sample(self, actor: Tree, statistics: Weights, timestep: TimeStep, noise: Array) -> tuple[Array, Array]:
        """A reparameterised action in [-1, 1], and its log-probability."""
        heads = self.policy.forward({"actor": actor, **statistics}, timestep).heads
        distribution = self.policy.distribution(heads, jnp.asarray(self.spec.full_mask))
        assert isinstance(distribution, TanhNormal)
        sample = distribution.from_noise(noise)
        return jnp.tanh(sample), distribution.log_prob(sample)

    def next_value(
        self, agent: Agent, statistics: Weights, after: TimeStep, noise: Array
    ) -> Float[Array, "batch agent"]:
        """min Q'(s', a') - alpha log pi(a'|o'). A dead agent earns nothing for its entropy."""
        action, log_prob = self.sample(agent.actor.params, statistics, after, noise)
        value = self.critics.values(agent.targets["critics"], statistics, after, action).min(0)
        return value - self.alpha(agent) * jnp.where(after.alive, log_prob, 0)

    def update_critics(self, agent: Agent, statistics: Weights, batch: Batch, noise: Array) -> tuple[Agent, Metrics]:
        agent, metrics = super().update_critics(agent, statistics, batch, noise)
        return self.follow(agent), metrics

    def actor_loss(
        self, actor: Tree, agent: Agent, statistics: Weights, batch: Batch, noise: Array
    ) -> tuple[Array, Array]:
        """alpha log pi(a_i|o_i) - min Q_i(s, a_i, a_-i), where a_i is fresh and its teammates' actions are replayed."""
        action, log_prob = self.sample(actor, statistics, batch.before, noise)
        value = self.critics.values_if(agent.critics.params, statistics, batch.before, batch.action, action).min(0)
        return alive_mean(self.alpha(agent) * log_prob - value, batch.before.alive), log_prob

    def update_actor(self, agent: Agent, statistics: Weights, batch: Batch, noise: Array) -> tuple[Agent, Metrics]:
        settings, alive = self.settings, batch.before.alive
        (loss, log_prob), gradient = jax.value_and_grad(self.actor_loss, has_aux=True)(
            agent.actor.params, agent, statistics, batch, noise
        )
        agent = self.step_actor(agent, gradient)
        metrics = {"actor_loss": loss, "entropy": -alive_mean(log_prob, alive), "alpha": self.alpha(agent).mean()}
        if agent.temperature is None:
            return agent, metrics
        target = -settings.entropy_scale * jnp.asarray(self.spec.full_mask.sum(-1))
        metrics["alpha_loss"], gradient = jax.value_and_grad(
            lambda log_alpha: alive_mean(temperature_loss(log_alpha, log_prob, target), alive)
        )(agent.temperature.params)
        return agent._replace(temperature=agent.temperature.step(gradient, settings.alpha_lr)), metrics

    def unused(self) -> dict[str, str]:
        if self.settings.tune_alpha:
            return {"algo.alpha": "algo.tune_alpha is on (algo.initial_alpha sets where it starts)"}
        return dict.fromkeys(["algo.initial_alpha", "algo.alpha_lr", "algo.entropy_scale"], "algo.tune_alpha is off")
