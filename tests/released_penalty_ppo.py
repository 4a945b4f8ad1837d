"""The first release's example, which must keep working as it is."""

import jax.numpy as jnp
from pydantic import Field

import shoal


class PenaltyPPO(shoal.PPO):
    class Settings(shoal.PPO.Settings):
        penalty: float = Field(1.0, ge=0)
        """Weight of the KL divergence from the policy that collected the rollout."""

    def policy_loss(self, ratio, advantage):
        return -ratio * advantage + self.settings.penalty * (ratio - 1 - jnp.log(ratio))
