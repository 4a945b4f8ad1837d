"""The teams that learn. A *side* is one learning algorithm with the team that it plays, or in self-play, the teams."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.spaces import ArraySpec
from shoal.contracts.types import Carry, Control, EnvSpec, TimeStep, Transition, Weights
from shoal.settings import rosters, schema
from shoal.settings.sections import Config
from shoal.support.errors import UsageError
from shoal.teams.players import Player
from shoal.teams.team import Team, difference
from shoal.training import contract

SHARED = "shared"
"""The name of the one side in self-play."""


@dataclass(frozen=True)
class Side:
    name: str
    teams: tuple[Team, ...]
    algorithm: Algorithm
    own: dict[str, Any]
    """The settings that its team has for itself."""

    def player(self, team: Team, seat: int) -> Player:
        """A player for `team` that acts as this side does in that seat."""
        return Player(team, _Seated(self, seat), self.name, control=None)

    def view(self, steps: Transition, seat: int) -> Transition:
        """Steps of the whole game, as those of the team in that seat. The policy's own parts stay as they are."""
        team = self.teams[seat]
        before, after = (each and self.told(team.view(each), seat) for each in (steps.before, steps.after))
        return steps._replace(before=before, action=team.own_action(steps.action), after=after)

    def views(self, steps: Transition) -> list[Transition]:
        """For each seat, the `view` of steps that were played in training, with that player's own carry and extras."""
        return [
            self.view(steps, seat)._replace(carry=steps.carry[team.name], extras=steps.extras[team.name])
            for seat, team in enumerate(self.teams)
        ]

    def told(self, timestep: TimeStep, seat: int) -> TimeStep:
        """The time step with the seat's number in it, since seats may look alike and call for different play."""
        if not _tells_seats(self.algorithm.config, len(self.teams)):
            return timestep
        which = jnp.broadcast_to(jax.nn.one_hot(seat, len(self.teams)), (*timestep.alive.shape, len(self.teams)))
        return timestep._replace(observation={"observation": timestep.observation, "seat": which})


@dataclass(frozen=True)
class _Seated:
    side: Side
    seat: int

    def initial_carry(self) -> Carry:
        return self.side.algorithm.policy.initial_carry()

    def act(self, weights: Weights, carry: Carry, timestep: TimeStep, key: Array, control: Control) -> Any:
        return self.side.algorithm.policy.act(weights, carry, self.side.told(timestep, self.seat), key, control)


def _tells_seats(config: Config, seats: int) -> bool:
    return seats > 1 and config.algo.agent_id


def teams_of(spec: EnvSpec) -> list[Team]:
    return [Team(name, agents, spec) for name, agents in (spec.teams or {}).items()]


def group_size(config: Config) -> int:
    """How many seatings environments take turns at. With a pool, half have a single learner, and half have all."""
    return 2 * len(rosters.learning(config)) if config.selfplay.pool else 1


def check_groups(config: Config) -> None:
    """Refuses a number of continuing environments that would leave a device with part of a group of seatings."""
    if config.num_envs % (group := group_size(config) * (config.devices or 1)):
        raise UsageError(f"With this pool and these devices, num_envs must be a multiple of {group}.")


class SideSettings(NamedTuple):
    """What a side is built from."""

    name: str
    teams: tuple[Team, ...]
    config: Config
    """The run's settings, with the team's own in their place."""
    spec: EnvSpec
    own: dict[str, Any]
    """The settings that its team has for itself."""


def side_settings(config: Config, spec: EnvSpec) -> list[SideSettings]:
    """The settings of each side: one for each team that learns, or in self-play one for them all."""
    learning = [team for team in teams_of(spec) if team.name in rosters.learning(config)]
    if not config.selfplay.shared:
        return [_settings_of(config, team.name, (team,)) for team in learning]

    for team in learning:
        if reason := difference(learning[0].spec, team.spec):
            raise UsageError(
                f"One policy cannot play both {learning[0].name} and {team.name}: for the latter, {reason}. "
                "Set selfplay.shared=false."
            )
    return [_settings_of(config, SHARED, tuple(learning))]


def _settings_of(config: Config, name: str, teams: tuple[Team, ...]) -> SideSettings:
    own, spec = rosters.own_settings(config, teams[0].name), teams[0].spec
    if _tells_seats(config, len(teams)):
        spec = dataclasses.replace(
            spec, observation={"observation": spec.observation, "seat": ArraySpec((len(teams),))}
        )
    # Each seat that it plays is one of its environments. With a pool, a past version often sits there.
    seatings = group_size(config)
    envs = len(teams) * max(1, config.num_envs // seatings) * (seatings // 2 + 1)
    try:
        config = schema.updated(config, rosters.with_critic(config, own) | {"num_envs": envs})
    except UsageError as error:
        raise UsageError(f"For the team {name}: {error}") from error
    return SideSettings(name, teams, config.model_copy(update={"teams": {}}), spec, own)


def build_sides(kind: type[Algorithm], config: Config, spec: EnvSpec) -> list[Side]:
    return [
        Side(side.name, side.teams, contract.build(kind, side.config, side.spec), side.own)
        for side in side_settings(config, spec)
    ]


def whole_side(algorithm: Algorithm) -> Side:
    """The one side of a run in which all agents are one team."""
    team = Team.everyone(algorithm.spec)
    return Side(team.name, (team,), algorithm, {})


@dataclass(frozen=True)
class Frozen:
    """A trained run as an opponent or a partner. It explores as it did in its evaluations."""

    name: str
    sides: list[Side]
    weights: dict[str, Weights]
    """Each side's weights, by name."""

    def player(self, team: Team) -> Player:
        """A player for `team`: the run's team of the same name if it has one, and else any that fits."""
        seats = [(side, seat, own) for side in self.sides for seat, own in enumerate(side.teams)]
        seats = [each for each in seats if each[2].name == team.name] or seats
        for view in (team, Team.everyone(team.game)):  # A run that was trained as one team also plays part of it.
            for side, seat, own in seats:
                if not difference(own.spec, view.spec):
                    control = Control(noise=None if side.algorithm.config.eval.greedy else 1.0)
                    return Player(view, _Seated(side, seat), weights=self.weights[side.name], control=control)
        raise UsageError(f"{self.name} cannot play {team.name}: {difference(seats[0][2].spec, team.spec)}.")
