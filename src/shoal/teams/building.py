"""From settings to the algorithm that the loop trains: the user's own, or with several teams a match of them."""

from shoal.contracts.algorithm import Algorithm
from shoal.contracts.types import EnvSpec, Policy, Steps
from shoal.settings.sections import Config
from shoal.teams.evolving import EvolvingMatch
from shoal.teams.match import Entrants, Match
from shoal.teams.sides import Side, build_sides
from shoal.teams.stepping import SteppingMatch
from shoal.training import contract
from shoal.training.playing.evaluation import Scoring


def build(kind: type[Algorithm], config: Config, spec: EnvSpec, entrants: Entrants) -> Algorithm:
    return (
        match(config, spec, build_sides(kind, config, spec), entrants)
        if spec.teams
        else contract.build(kind, config, spec)
    )


def match(config: Config, spec: EnvSpec, sides: list[Side], entrants: Entrants) -> Match:
    kind = SteppingMatch if isinstance(sides[0].algorithm.rollout, Steps) else EvolvingMatch
    return kind(config, spec, sides, entrants)


def learner(algorithm: Algorithm) -> Algorithm:
    """An instance of the class that the user named."""
    return algorithm.sides[0].algorithm if isinstance(algorithm, Match) else algorithm


def shown(algorithm: Algorithm) -> Policy:
    """The policy that is evaluated and recorded."""
    return algorithm.shown if isinstance(algorithm, Match) else algorithm.policy


def scoring(algorithm: Algorithm) -> Scoring | None:
    return algorithm.scoring if isinstance(algorithm, Match) else None
