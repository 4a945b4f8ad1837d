"""PPO that is curious: random network distillation (Burda et al. 2019), simplified.

A predictor learns to copy a fixed random network. It does worst on what the agent has seen least, and that is rewarded.
Unlike the paper, both rewards share one critic and end with the episode, and the error is scaled by its mean over
each rollout. So the bonus also pays for staying alive, until its weight has fallen to zero.

shoal train examples/distillation.py:RND gymnax/DeepSea-bsuite preset=ppo env.size=16 steps=5e5
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import shoal
from shoal import ops
from shoal.algorithms import PPOSettings
from shoal.networks import Architecture, Head, Network
from shoal.settings import Horizon, NonNegative, Positive


class RNDSettings(PPOSettings):
    curiosity: NonNegative = 0.01
    """Weight of the predictor's error, in units of its mean over the rollout."""
    curious_steps: Horizon = 400_000
    """The weight falls to zero over this many steps, so that the policy can settle."""
    predictor_lr: Positive = 0.01
    """Adam's learning rate for the predictor."""


class Distillation(NamedTuple):
    target: shoal.Tree
    predictor: ops.TrainState
    statistics: shoal.Moments


class RND(shoal.PPO):
    Settings = RNDSettings
    settings: RNDSettings

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.features = Network(Architecture(hidden=(64,)), [Head("features", 32)], spec.observation, spec.num_agents)

    def init_intrinsic(self, key):
        target, predictor = map(self.features.init, jax.random.split(key))
        predictor = ops.Optimiser(self.settings.predictor_lr).init(predictor)
        return Distillation(target, predictor, ops.empty_moments(self.spec.observation))

    def intrinsic_reward(self, state, rollout, clock):
        reached, alive = rollout.after.observation, rollout.before.alive
        statistics = ops.update_moments(state.statistics, reached, alive)
        seen = ops.standardise(reached, self.spec.observation, statistics)
        wanted = self.features.apply(state.target, seen).heads["features"]

        def loss(params):
            errors = jnp.mean((self.features.apply(params, seen).heads["features"] - wanted) ** 2, axis=-1)
            return ops.masked_mean(errors, alive), errors

        (mean_error, errors), gradient = ops.value_and_grad(loss, has_aux=True)(state.predictor.params)
        predictor = ops.Optimiser(self.settings.predictor_lr).step(state.predictor, gradient)
        weight = self.settings.curiosity * jnp.maximum(0, 1 - clock.step / jnp.maximum(self.settings.curious_steps, 1))
        reward = weight * alive * errors / (mean_error + 1e-8)
        return Distillation(state.target, predictor, statistics), reward, {"predictor_loss": mean_error}
