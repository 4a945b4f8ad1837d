"""Twin delayed DDPG (Fujimoto et al. 2018). Noise is in units of half the action's range."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal.algorithms.off_policy import Agent, Batch, OffPolicy, StreamSettings, UpdateSettings, alive_mean
from shoal.contracts.types import EnvSpec, Metrics, TimeStep, Tree, Weights
from shoal.networks.policies import DeterministicPolicy
from shoal.ops.optimiser import Learner
from shoal.settings.sections import Config, Count, NonNegative


class TD3UpdateSettings(UpdateSettings):
    exploration_noise: NonNegative = 0.1
    """Deviation of the noise on the actor's actions, in half-ranges."""
    target_noise: NonNegative = 0.2
    """Deviation of the noise on the target's action, in half-ranges."""
    target_noise_clip: NonNegative = 0.5
    """Limit on that noise."""
    critics: Count = 2
    """How many critics. The target uses their minimum."""
    actor_follows: Literal["first", "min"] = "first"
    """Whether the actor climbs the first critic or the minimum of all."""


class TD3Settings(TD3UpdateSettings, StreamSettings):
    pass


def smoothed(action: Array, noise: Array, deviation: float, limit: float) -> Array:
    """clip(a + clip(sigma e, -c, c), -1, 1): equation 14 of Fujimoto et al. 2018."""
    return jnp.clip(action + jnp.clip(deviation * noise, -limit, limit), -1, 1)


class TD3(OffPolicy):
    Settings = TD3Settings
    deterministic = True
    actor_steps = 1

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        assert isinstance(config.algo, TD3UpdateSettings)
        super().__init__(config, spec, DeterministicPolicy(config, spec), config.algo.critics)

    def init_agent(self, weights: Weights) -> Agent:
        networks = {name: weights[name] for name in ("actor", "critics")}
        return Agent(Learner.of(weights["actor"]), Learner.of(weights["critics"]), targets=networks)

    def exploration_noise(self) -> float:
        return self.settings.exploration_noise

    def action(self, actor: Tree, statistics: Weights, timestep: TimeStep) -> Float[Array, "batch agent size"]:
        return jnp.tanh(self.policy.forward({"actor": actor, **statistics}, timestep).heads["head"])

    def next_value(
        self, agent: Agent, statistics: Weights, after: TimeStep, noise: Array
    ) -> Float[Array, "batch agent"]:
        """min Q'(s', a'), with a' the target actor's action plus noise."""
        action = self.action(agent.targets["actor"], statistics, after)
        action = smoothed(action, noise, self.settings.target_noise, self.settings.target_noise_clip)
        return self.critics.values(agent.targets["critics"], statistics, after, action).min(0)

    def actor_loss(self, actor: Tree, agent: Agent, statistics: Weights, batch: Batch) -> Array:
        """-Q_i(s, pi(o_i), a_-i), where the teammates' actions are replayed."""
        critics = agent.critics.params[:1] if self.settings.actor_follows == "first" else agent.critics.params
        action = self.action(actor, statistics, batch.before)
        value = self.critics.values_if(critics, statistics, batch.before, batch.action, action).min(0)
        return -alive_mean(value, batch.before.alive)

    def update_actor(self, agent: Agent, statistics: Weights, batch: Batch, noise: Array) -> tuple[Agent, Metrics]:
        loss, gradient = jax.value_and_grad(self.actor_loss)(agent.actor.params, agent, statistics, batch)
        return self.follow(self.step_actor(agent, gradient)), {"actor_loss": loss}
