"""PPO with another loss and one new setting: a penalty on divergence, in place of the clip.

shoal train examples/penalty_ppo.py:PenaltyPPO gymnax/CartPole-v1 preset=ppo steps=2e5 algo.penalty=2
"""

import jax.numpy as jnp

import shoal
from shoal.algorithms import PPOSettings
from shoal.settings import NonNegative


class PenaltySettings(PPOSettings):
    penalty: NonNegative = 1.0
    """Weight of the KL divergence from the policy that collected the rollout."""


class PenaltyPPO(shoal.PPO):
    Settings = PenaltySettings
    settings: PenaltySettings  # For editors and type checkers.

    def policy_loss(self, ratio, advantage):
        return -ratio * advantage + self.settings.penalty * (ratio - 1 - jnp.log(ratio))
