"""The agents' own observations as a network takes them, and the statistics that standardise them."""

from shoal.contracts.types import EnvSpec, TimeStep, Tree, Weights
from shoal.networks.architecture import Architecture
from shoal.ops import normalisation


def init_statistics(architecture: Architecture, spec: EnvSpec) -> Weights:
    """A policy's `statistics`, or nothing if observations are not normalised."""
    return {"statistics": normalisation.empty_moments(spec.observation)} if architecture.normalise_observations else {}


def standardised(architecture: Architecture, spec: EnvSpec, weights: Weights, timestep: TimeStep) -> Tree:
    """The observation, by the `statistics` among the weights. Without any, bytes are only scaled."""
    statistics = weights.get("statistics")
    return normalisation.standardise(timestep.observation, spec.observation, statistics, architecture.any_unit)
