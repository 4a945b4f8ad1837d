"""Algorithms and cores that break their contract, each in one way."""

import flax.linen as nn
import jax.numpy as jnp

import shoal


class Sound(shoal.Algorithm):
    class Settings(shoal.Algorithm.Settings):
        rate: float = 0.5

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.policy, self.rollout = shoal.StochasticPolicy(config, spec), shoal.Steps(2)

    def init_weights(self, key):
        return self.policy.init(key)

    def init(self, weights, key):
        return {"weights": weights, "seen": jnp.zeros(())}

    def ask(self, state, clock):
        return state, shoal.Behaviour(state["weights"])

    def tell(self, state, behaviour, steps, clock):
        return state | {"seen": state["seen"] + steps.after.observation.mean()}, {}

    def policies(self, state):
        return {"policy": state["weights"]}


def changed(**methods):
    return type("Mine", (Sound,), methods | {"__module__": __name__})


def with_attributes(**attributes):
    def __init__(self, config, spec):
        Sound.__init__(self, config, spec)
        vars(self).update(attributes)

    return changed(__init__=__init__)


def telling(function):
    return changed(tell=lambda self, state, behaviour, steps, clock: function(self, state, steps))


class Unfinished(shoal.Algorithm):
    init_weights, init, ask, policies = Sound.init_weights, Sound.init, Sound.ask, Sound.policies


class OneAction:
    def init(self, key):
        return {}

    def initial_carry(self):
        return {}

    def act(self, weights, carry, timestep, key, control):
        return carry, jnp.int32(0), {}


class Branches(Sound):
    def tell(self, state, behaviour, steps, clock):
        return state, {"big": 1.0 if self.settings.rate > 1 else 0.0}


class NoAgentAxis(shoal.PPO):
    def intrinsic_reward(self, state, rollout, clock):
        return state, jnp.ones(rollout.first.shape), {}


class BadProduct(shoal.PPO):
    def auxiliary_loss(self, params, hidden, batch):
        return hidden @ jnp.ones((5, 7))


class WideLoss(shoal.PPO):
    def policy_loss(self, ratio, advantage):
        return ratio[..., None] * advantage[..., None]


class Growing(nn.SimpleCell):
    def __call__(self, carry, inputs):
        return jnp.concatenate([carry, inputs], -1), carry


class Noisy(nn.SimpleCell):
    def __call__(self, carry, inputs):
        return carry + self.make_rng("noise")[0], carry
