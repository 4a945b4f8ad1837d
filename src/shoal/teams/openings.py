"""Random first moves, which make two players that use no chance play many different games."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.contracts.types import Carry, Control, TimeStep, Weights
from shoal.ops import trees
from shoal.teams.lineup import Lineup


@dataclass(frozen=True)
class RandomOpening:
    """A lineup in which each agent's first moves are uniform among the legal ones.

    They depend on the episode's key and not on the seating, so players that swap seats meet the same opening.
    """

    lineup: Lineup

    @staticmethod
    def weights(players: Weights, moves: int) -> Weights:
        """The number of random moves is data, so that one compiled program serves any."""
        return {"players": players, "moves": np.int32(moves)}

    def initial_carry(self) -> Carry:
        return {"players": self.lineup.initial_carry(), "moves": jnp.zeros(self.lineup.spec.num_agents, jnp.int32)}

    def act(
        self, weights: Weights, carry: Carry, timestep: TimeStep, key: Array, control: Control
    ) -> tuple[Carry, Array, dict[str, Any]]:
        players, action, extras = self.lineup.act(weights["players"], carry["players"], timestep, key, control)
        opening_key, mask = jax.random.fold_in(key, len(self.lineup.players)), timestep.action_mask
        at_random = self.lineup.spec.action.random_action(mask, jax.random.uniform(opening_key, mask.shape))
        action = trees.select(carry["moves"] < weights["moves"], at_random, action)
        return {"players": players, "moves": carry["moves"] + timestep.choosing}, action, extras
