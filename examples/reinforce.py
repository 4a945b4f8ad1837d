"""A whole new algorithm: REINFORCE (Williams 1992), with the batch's mean return as its baseline.

shoal train examples/reinforce.py:Reinforce gymnax/CartPole-v1 steps=3e5
"""

import jax.numpy as jnp

import shoal
from shoal import ops
from shoal.networks import Architecture, StochasticPolicy
from shoal.settings import AlgoSettings, Fraction, Positive


class ReinforceSettings(AlgoSettings):
    lr: Positive = 3e-3
    """Adam's learning rate."""
    gamma: Fraction = 0.98
    """Discount factor."""

    def unused_keys(self, config):
        return {"critic": "there is none"}


class Reinforce(shoal.Algorithm):
    Settings = ReinforceSettings
    settings: ReinforceSettings
    policy: StochasticPolicy

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.policy = StochasticPolicy(Architecture.of(config), spec)
        self.rollout = shoal.Steps(128)

    def init_weights(self, key):
        return self.policy.init(key)

    def init(self, weights, key):
        actor = ops.Optimiser(self.settings.lr).init(weights["actor"])
        return {"actor": actor, "statistics": ops.statistics_in(weights)}

    def policies(self, state):
        return {"policy": {"actor": state["actor"].params, **state["statistics"]}}

    def ask(self, state, clock):
        return state, shoal.Behaviour(self.policies(state)["policy"], shoal.Control(noise=1.0))

    def tell(self, state, behaviour, steps, clock):
        before, after, zero = steps.before, steps.after, jnp.zeros_like(steps.after.reward)
        # With no critic and lambda = 1, the advantage is the discounted return.
        returns = ops.gae(after.reward, zero, zero, after.terminated, after.done, self.settings.gamma, 1.0)

        def loss(actor):
            weights, carry = {"actor": actor, **state["statistics"]}, ops.trees.take(steps.carry, 0)
            heads = self.policy.forward(weights, before, carry, steps.first, noise=steps.extras.get("core_noise")).heads
            log_prob = self.policy.distribution(heads, before.action_mask).log_prob(steps.extras["sample"])
            return -ops.masked_mean(log_prob * (returns - returns.mean(1, keepdims=True)), before.alive)

        value, gradient = ops.value_and_grad(loss)(state["actor"].params)
        actor = ops.Optimiser(self.settings.lr).step(state["actor"], gradient)
        return {"actor": actor, "statistics": ops.update_statistics(state["statistics"], before)}, {"loss": value}
