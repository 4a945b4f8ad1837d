"""Recurrent replay distributed DQN (Kapturowski et al. 2019): what it adds to DQN on sequences."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from shoal import Clock, Tree, ops
from shoal.algorithms import DQN, DQNSettings
from shoal.settings import Config, Fraction


class R2D2Settings(DQNSettings):
    """The `algo.*` settings of R2D2.

    Example:
        >>> paper = {"algo.burn_in": 40, "algo.trace": 80, "algo.period": 40, "algo.gamma": 0.997}
        >>> shoal.make_algorithm("r2d2", "gymnax/CartPole-v1", paper).settings.sequence_length
        120
    """

    epsilon: Fraction = 0.4
    """The first environment's chance of a random action."""
    epsilon_min: Fraction = 0.01
    """The last environment's. Those between are spaced logarithmically."""
    priority_exponent: Fraction = 0.9
    """Sequences are sampled in proportion to their priority to this power."""
    importance_exponent: Fraction = 0.6
    """How fully importance weights correct for that."""
    priority_max_weight: Fraction = 0.9
    """The share of a priority that is its sequence's largest error. The rest is the mean error."""

    @property
    def sequence_length(self) -> int:
        """Steps in a replayed sequence. It ends with the trace, so the last steps have fewer than n rewards."""
        return self.burn_in + self.trace

    def unused_keys(self, config: Config) -> dict[str, str]:
        return super().unused_keys(config) | {"algo.epsilon_steps": "each environment keeps its own epsilon"}


class R2D2(DQN):
    """Recurrent Q-learning from prioritised sequences, with stored carries and a burn-in (Kapturowski et al. 2019).

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> sorted(shoal.make_algorithm(shoal.algorithms.R2D2, "gymnax/CartPole-v1").policy.initial_carry())
        ['cell', 'hidden', 'previous_action']
    """

    Settings = R2D2Settings
    defaults = DQN.defaults | {
        "net.hidden": [64],
        "net.core": "lstm",
        "net.post": [64],
        "algo.duelling": True,
        "algo.previous_action_reward": True,
        "algo.burn_in": 8,
        "algo.trace": 16,
        "algo.period": 8,
        "algo.n_step": 5,
        "algo.batch_size": 32,
        "algo.updates_per_step": 1 / 64,
    }
    settings: R2D2Settings

    def epsilon(self, clock: Clock) -> Array:
        """Each environment has its own, for good (Horgan et al. 2018)."""
        place = jnp.linspace(0, 1, self.config.num_envs)
        return self.settings.epsilon ** (1 - place) * self.settings.epsilon_min**place

    def sample(self, replay: Tree, priorities: Array, key: Array) -> tuple[Array, Array]:
        """The indices of a batch of sequences, drawn by priority, and their importance weights."""
        settings = self.settings
        return self.buffer.sample(
            priorities, key, settings.batch_size, settings.priority_exponent, settings.importance_exponent
        )

    def reprioritised(self, priorities: Array, indices: Array, errors: Float[Array, "time sequence agent"]) -> Array:
        """The priorities, with eta max|error| + (1 - eta) mean|error| for the sequences at those indices."""
        size, eta = jnp.abs(errors), self.settings.priority_max_weight
        priority = eta * size.max((0, 2)) + (1 - eta) * size.mean((0, 2)) + 1e-8
        # A sequence may be drawn twice. Taking the larger priority does not depend on the order of writes.
        return priorities.at[indices].set(0).at[indices].max(priority)

    def rescale(self, returns: Array) -> Array:
        """Compresses returns into the network's units, by the function h of Pohlen et al. 2018."""
        return ops.signed_hyperbolic(returns)

    def unscale(self, values: Array) -> Array:
        """Expands values into the reward's units, by the inverse of h."""
        return ops.signed_parabolic(values)
