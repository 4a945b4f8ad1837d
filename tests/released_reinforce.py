"""The first release's example, which must keep working as it is."""

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

import shoal


class Reinforce(shoal.Algorithm):
    class Settings(shoal.Algorithm.Settings):
        lr: float = Field(3e-3, gt=0)
        """Adam's learning rate."""
        gamma: float = Field(0.98, ge=0, le=1)
        """Discount factor."""

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.policy = shoal.StochasticPolicy(config, spec)
        self.rollout = shoal.Steps(128)

    def init_weights(self, key):
        return self.policy.init(key)

    def init(self, weights, key):
        return {"weights": weights, "adam": optax.adam(self.settings.lr).init(weights)}

    def policies(self, state):
        return {"policy": state["weights"]}

    def ask(self, state, clock):
        return state, shoal.Behaviour(state["weights"], shoal.Control(noise=1.0))

    def tell(self, state, behaviour, steps, clock):
        def discount(later, after):
            total = after.reward + self.settings.gamma * ~after.done[:, None] * later
            return total, total

        _, returns = jax.lax.scan(discount, jnp.zeros_like(steps.after.reward[0]), steps.after, reverse=True)

        def loss(weights):
            carry = jax.tree.map(lambda rows: rows[0], steps.carry)
            heads = self.policy.forward(weights, steps.before, carry, steps.first).heads
            log_prob = self.policy.distribution(heads, steps.before.action_mask).log_prob(steps.extras["sample"])
            return -jnp.mean(steps.before.alive * log_prob * (returns - returns.mean(1, keepdims=True)))

        value, gradient = jax.value_and_grad(loss)(state["weights"])
        updates, adam = optax.adam(self.settings.lr).update(gradient, state["adam"])
        return {"weights": optax.apply_updates(state["weights"], updates), "adam": adam}, {"loss": value}

    def unused(self):
        return {"critic": "there is none", "algo.normalise_observations": "no statistics are gathered"}
