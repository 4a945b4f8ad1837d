"""A match between learners of continuing steps. Each seat that a side plays is one of its environments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.contracts.types import Behaviour, Clock, Control, EnvSpec, Mean, Metrics, PerEnv, Transition, Tree, Weights
from shoal.ops import parallel, trees
from shoal.settings.sections import Config
from shoal.support.errors import UsageError
from shoal.teams.match import Entrants, Match, MatchState, for_side, other
from shoal.teams.sides import Side, check_groups, group_size
from shoal.training.playing.collector import Seats, last_before_a_drop
from shoal.training.reports import running_totals


class SteppingMatch(Match):
    """Environments come in groups with the same pattern of seatings, so that any device's share has that pattern."""

    def __init__(self, config: Config, spec: EnvSpec, sides: list[Side], entrants: Entrants) -> None:
        super().__init__(config, spec, sides, entrants)
        vars(self).update(data_parallel=sides[0].algorithm.data_parallel)
        self.rollout = sides[0].algorithm.rollout
        self.policy = self._lineup(self._earlier_self if config.selfplay.pool else None, joined=False)
        self._pattern = np.minimum(np.arange(group_size(config)), len(self.policy.scored) - 1)
        """The seating of each environment in a group."""
        self._plays = {
            team.name: np.isin(self._pattern, [list(self.seats).index(team.name), self._pattern[-1]])
            if team.name in self.seats
            else np.ones(len(self._pattern), bool)
            for team in self.teams
        }
        """Where in a group each team is not played by a past version."""

    def check_rollouts(self) -> None:
        if len({side.algorithm.rollout for side in self.sides}) > 1:
            raise UsageError("The teams play together, so their rollouts must be equally long. Set that for them all.")
        check_groups(self.config)

    def init(self, weights: Weights, key: Array) -> MatchState:
        return super().init(weights, key)._replace(returns=PerEnv(jnp.zeros((self.config.num_envs, len(self.teams)))))

    def ask(self, state: MatchState, clock: Clock) -> tuple[MatchState, Behaviour]:
        sides, weights, controls = {}, {}, dict[str, Control]()
        for index, side, algorithm in self.each_side():
            sides[side.name], asked = algorithm.ask(state.sides[side.name], for_side(clock, index))
            weights[side.name] = asked.weights
            controls |= {team.name: self._scattered(side, seat, asked.control) for seat, team in enumerate(side.teams)}
        state = state._replace(sides=sides)
        if state.pool:
            state, past = self._past(state, clock)
            weights |= {other(name): own for name, own in past.items()}
        seats = Seats(np.resize(self._pattern, self.config.num_envs), controls)
        return state, Behaviour(weights, seats.control)

    def tell(self, state: MatchState, behaviour: Behaviour, steps: Transition, clock: Clock) -> tuple[Tree, Metrics]:
        assert state.returns
        sides, (returns, metrics) = {}, self._returns(state.returns, steps)
        for index, side, algorithm in self.each_side():
            views = side.views(steps)
            controls = [behaviour.control.context.controls[team.name] for team in side.teams]
            asked = Behaviour(behaviour.weights[side.name], self._gathered(side, controls, axis=0))
            sides[side.name], own = algorithm.tell(
                state.sides[side.name], asked, self._gathered(side, views, axis=1), for_side(clock, index)
            )
            metrics |= self._named(side, own)
        return state._replace(sides=sides, returns=returns), metrics

    def _gathered(self, side: Side, by_seat: list[Tree], axis: int) -> Tree:
        """Joins each seat's tree over the game's environments into one over the side's. Scalars stay as they are."""

        def gather(*leaves: Array) -> Array:
            if not jnp.ndim(leaves[0]):
                return leaves[0]
            before, after = leaves[0].shape[:axis], leaves[0].shape[axis + 1 :]
            played = [
                jnp.take(leaf.reshape(*before, -1, len(self._pattern), *after), self._places(team.name), axis + 1)
                for leaf, team in zip(leaves, side.teams, strict=True)
            ]
            return jnp.concatenate(played, axis + 1).reshape(*before, -1, *after)

        return jax.tree.map(gather, *by_seat)

    def _scattered(self, side: Side, seat: int, control: Any) -> Any:
        """The inverse of `_gathered`, for one seat."""
        places = self._places(side.teams[seat].name)

        def scatter(values: Array) -> Array:
            if jnp.size(values) == 1:
                return jnp.reshape(values, ())
            own = values.reshape(-1, len(side.teams), len(places))[:, seat]
            return jnp.zeros((len(own), len(self._pattern)), own.dtype).at[:, places].set(own).ravel()

        return jax.tree.map(scatter, control)

    def _places(self, team: str) -> np.ndarray:
        return np.flatnonzero(self._plays[team])

    def _returns(self, so_far: PerEnv, steps: Transition) -> tuple[PerEnv, Metrics]:
        rewards = trees.stack([team.view(steps.after).reward.mean(-1) for team in self.teams])
        last, running = running_totals(so_far.value, steps.first, jnp.moveaxis(rewards, 0, -1))
        learners_meet = np.resize(self._pattern == self._pattern[-1], len(last))  # No past version plays there.
        ended = (steps.after.done & ~last_before_a_drop(steps) & learners_meet)[..., None]
        totals, count = parallel.sum_over_devices((jnp.where(ended, running, 0).sum((0, 1)), ended.sum(dtype=float)))
        each = {team.name: Mean(totals[index], count) for index, team in enumerate(self.teams)}
        return PerEnv(last), self._return_metrics(each)
