"""A match between learners of whole episodes. Each side's members meet the other sides' leading policies."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.contracts.types import (
    Behaviour,
    Clock,
    Control,
    EnvSpec,
    Episodes,
    Mean,
    Metrics,
    Shared,
    Tree,
    WholeEpisodes,
)
from shoal.ops import normalisation, population, trees
from shoal.ops.archive import archives_in, state_shapes
from shoal.settings.sections import Config
from shoal.support.errors import UsageError
from shoal.teams.match import Entrants, Match, MatchState, for_side, other
from shoal.teams.sides import Side
from shoal.training.playing.collector import Seats


class EvolvingMatch(Match):
    """Each side has a block of the environments. In self-play, its members change seats with each episode."""

    rollout: WholeEpisodes

    def __init__(self, config: Config, spec: EnvSpec, sides: list[Side], entrants: Entrants) -> None:
        super().__init__(config, spec, sides, entrants)
        self._rollouts = {
            side.name: side.algorithm.rollout for side in sides if isinstance(side.algorithm.rollout, WholeEpisodes)
        }
        counts = [rollout.members * rollout.each for rollout in self._rollouts.values()]
        ends = np.cumsum(counts).tolist()
        self._blocks = {
            side.name: slice(end - count, end) for side, end, count in zip(sides, ends, counts, strict=True)
        }
        each = math.gcd(*(rollout.each for rollout in self._rollouts.values()))
        kept = any(rollout.transitions or rollout.moments for rollout in self._rollouts.values())
        described = sorted({key for rollout in self._rollouts.values() for key in rollout.descriptors})
        self.rollout = WholeEpisodes(ends[-1] // each, each, transitions=kept, descriptors=tuple(described))
        self.policy = self._lineup(self._earlier_self, joined=False)

    def check_rollouts(self) -> None:
        if len(self.seats) > 1 and self.rollout.descriptors and archives_in(state_shapes(self.sides[0].algorithm)):
            raise UsageError(
                "An archive keeps the scores that its elites first earned, which go stale when their rivals learn too. "
                "Let one team learn, and fix the others with teams.NAME.policy."
            )

    def ask(self, state: MatchState, clock: Clock) -> tuple[MatchState, Behaviour]:
        rivals = self._leading(state)
        if state.pool:
            state, past = self._past(state, clock)
            meets_past = clock.iteration // len(self.seats) % 2 == 1  # After a turn in each seat.
            rivals = trees.select(meets_past, past, rivals)
        sides, weights, controls, seatings, starts = {}, {}, dict[str, Control](), [], []
        for index, side, algorithm in self.each_side():
            sides[side.name], asked = algorithm.ask(state.sides[side.name], for_side(clock, index))
            block = self._blocks[side.name]
            count, each = block.stop - block.start, self._rollouts[side.name].each
            # Outside its block a side's own players are not seated, so any of its values will do there.
            own = np.clip(np.arange(self.rollout.members * self.rollout.each) - block.start, 0, count - 1)
            weights[side.name] = population.take(asked.weights, own[:: self.rollout.each] // each)
            rival = {name: part for name, part in rivals[side.name].items() if name in asked.weights}
            weights[other(side.name)] = Shared(rival)
            control = trees.take(_for_each(asked.control, count), own)
            controls |= {team.name: control for team in side.teams}
            seatings.append(index + self._seats(side, clock))
            starts.append(block.start + (jnp.arange(count) if asked.starts is None else asked.starts))
        seats = Seats(jnp.concatenate(seatings), controls)
        return state._replace(sides=sides), Behaviour(weights, seats.control, jnp.concatenate(starts))

    def tell(self, state: MatchState, behaviour: Behaviour, episodes: Episodes, clock: Clock) -> tuple[Tree, Metrics]:
        assert behaviour.starts is not None
        sides, returns, metrics = {}, {}, Metrics()
        for index, side, algorithm in self.each_side():
            block, seats = self._blocks[side.name], self._seats(side, clock)
            members = np.arange(block.start, block.stop, self._rollouts[side.name].each) // self.rollout.each
            asked = Behaviour(
                population.take(behaviour.weights[side.name], members),
                trees.take(behaviour.control.context.controls[side.teams[0].name], block),
                behaviour.starts[block] - block.start,
            )
            played = self._episodes(side, seats, episodes)
            sides[side.name], own = algorithm.tell(state.sides[side.name], asked, played, for_side(clock, index))
            metrics |= self._named(side, own)
            for seat, team in enumerate(side.teams):
                counted = played.finite & (seats == seat)
                returns[team.name] = Mean(jnp.where(counted, played.returns, 0).sum(), counted.sum())
        return state._replace(sides=sides), metrics | self._return_metrics(returns)

    def _seats(self, side: Side, clock: Clock) -> Array:
        """The side's seat in each of its environments. All members get the same ones, so that their returns compare."""
        rollout = self._rollouts[side.name]
        return (jnp.int32(clock.iteration) + np.tile(np.arange(rollout.each), rollout.members)) % len(side.teams)

    def _episodes(self, side: Side, seats: Array, episodes: Episodes) -> Episodes:
        block, wanted = self._blocks[side.name], self._rollouts[side.name]
        own = trees.take(episodes._replace(moments=None, transitions=None), block)
        if episodes.transitions is None:
            return own
        views = side.views(trees.take(episodes.transitions, (slice(None), block)))
        steps = views[0]
        for seat, view in enumerate(views[1:], 1):
            steps = trees.select((seats == seat)[None], view, steps)
        if wanted.moments:
            valid = steps.before.choosing & (jnp.arange(len(steps.first))[:, None] < own.lengths)[..., None]
            own = own._replace(moments=jax.vmap(normalisation.measure, 1)(steps.before.observation, valid))
        return own._replace(transitions=steps if wanted.transitions else None)


def _for_each(control: Tree, count: int) -> Tree:
    return jax.tree.map(lambda value: jnp.broadcast_to(value, count), control)
