"""ERL-ES (Khadka and Tumer 2018; Zheng et al. 2025): canonical ES and k TD3 learners that share one replay buffer.

The members and the actors play whole episodes, every real step enters replay, the actors join the selection with the
weights that they played, and then each learner trains on its own batches.
"""

import math
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from shoal.algorithms import es
from shoal.algorithms.off_policy import Agent, Replay
from shoal.algorithms.strategies import Canonical
from shoal.algorithms.td3 import TD3, TD3UpdateSettings
from shoal.contracts.algorithm import Algorithm
from shoal.contracts.spaces import Box
from shoal.contracts.types import (
    Behaviour,
    Clock,
    Control,
    EnvSpec,
    Episodes,
    Latest,
    Mean,
    Metrics,
    Transition,
    Weights,
    WholeEpisodes,
)
from shoal.ops import normalisation, ranking, trees
from shoal.settings.sections import Config, Count, Horizon, NonNegative
from shoal.support.errors import UsageError


class ERLSettings(TD3UpdateSettings, es.PopulationSettings):
    # What the ES and the TD3 inside it read, and ERL leaves no choice in.
    strategy: ClassVar[str] = "canonical"
    freeze_statistics: ClassVar[bool] = False
    rollout_length: ClassVar[int] = 1

    actors: Count = 1
    """TD3 learners, each with its own critics."""
    actor_episodes: Count = 1
    """Episodes that each actor plays in a generation."""
    member_noise: NonNegative = 0.0
    """Deviation of the noise on the members' actions, in half-ranges."""
    mix: Literal["always", "compete"] = "always"
    """Whether the actors are always among the elites, or only when their fitness earns it."""
    warmup_generations: Horizon = 10
    """Generations that only fill the buffer and evolve the members."""


class ERLState(NamedTuple):
    evolution: es.ESState
    agents: Agent
    """With a leading axis of learners."""
    replay: Replay


class ERL(Algorithm):
    Settings = ERLSettings
    defaults = {
        "algo.population": 16,
        "algo.sigma": 0.02,
        "algo.updates": 512,
        "algo.warmup_generations": 2,
    }
    actions = (Box,)
    deterministic = True
    replays = True
    settings: ERLSettings
    rollout: WholeEpisodes

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        self.es, self.td3 = es.ES(config, spec), TD3(config, spec)
        self.policy = self.td3.policy
        settings = self.settings
        self._episodes = settings.population * settings.episodes + settings.actors * settings.actor_episodes
        # The collector gives all weights equally many episodes, so those that need more are passed more than once.
        each = math.gcd(settings.episodes, settings.actor_episodes)
        self.rollout = WholeEpisodes(self._episodes // each, each, transitions=True)

    @cached_property
    def _player(self) -> np.ndarray:
        """For each environment, who plays in it: the members, and then the actors."""
        settings = self.settings
        episodes = np.repeat([settings.episodes, settings.actor_episodes], [settings.population, settings.actors])
        return np.repeat(np.arange(len(episodes)), episodes)

    @property
    def _is_actor(self) -> np.ndarray:
        return self._player >= self.settings.population

    def init_weights(self, key: Array) -> Weights:
        return self.td3.init_weights(key)

    def init(self, weights: Weights, key: Array) -> ERLState:
        """The centre and every actor start from `weights`: the centre moves to a weighted mean of the actors, and a
        mean of unrelated networks does what none of them does. Each learner has its own critics."""
        others = [self.td3.init_weights(jax.random.fold_in(key, index)) for index in range(1, self.settings.actors)]
        agents = [self.td3.init_agent(own | {"actor": weights["actor"]}) for own in (weights, *others)]
        return ERLState(
            self.es.init(weights, key),
            jax.tree.map(lambda *leaves: jnp.stack(leaves), *agents),
            self.td3.empty_replay(self._episodes, self._episodes * (self.spec.time_limit + 1)),
        )

    def policies(self, state: ERLState) -> dict[str, Weights]:
        networks = {"actor": state.agents.actor.params, "critics": state.agents.critics.params}
        learners = {
            f"rl:{index}": trees.take(networks, index) | state.evolution.statistics
            for index in range(self.settings.actors)
        }
        return {"centre": learners["rl:0"] | self.es.policies(state.evolution)["centre"], **learners}

    def ask(self, state: ERLState, clock: Clock) -> tuple[ERLState, Behaviour]:
        settings = self.settings
        evolution, members = self.es.ask(state.evolution, clock)
        everyone = jax.tree.map(
            lambda *parts: jnp.concatenate(parts), members.weights["actor"], state.agents.actor.params
        )
        weights = {
            "actor": trees.take(everyone, self._player[:: self.rollout.each]),
            **trees.repeat(evolution.statistics, self.rollout.members),
        }
        noise = jnp.where(self._is_actor, settings.exploration_noise, settings.member_noise)
        own_episode = np.arange(len(self._player)) - np.searchsorted(self._player, self._player)
        return state._replace(evolution=evolution), Behaviour(
            weights, Control(noise), jnp.asarray(own_episode) if settings.share_seeds else None
        )

    def tell(self, state: ERLState, behaviour: Behaviour, episodes: Episodes, clock: Clock) -> tuple[ERLState, Metrics]:
        settings, steps = self.settings, episodes.transitions
        assert steps is not None
        real = (jnp.arange(len(steps.first))[:, None] < episodes.lengths) & episodes.sound
        replay = self.td3.store(state.replay, steps, real)
        statistics = normalisation.observe(
            state.evolution.statistics, steps.before._replace(alive=steps.before.alive & real[..., None])
        )

        played_by_each = np.bincount(self._player)
        fitness = jax.ops.segment_sum(episodes.returns, self._player, len(played_by_each)) / played_by_each
        members, actors = jnp.split(fitness, [settings.population])
        weights = self.selection(members, jnp.where(clock.iteration >= settings.warmup_generations, actors, jnp.nan))
        first_played = np.searchsorted(self._player, np.arange(len(fitness))) // self.rollout.each
        played = self.es.to_vectors(trees.take(behaviour.weights["actor"], first_played))
        search = Canonical(settings).move(state.evolution.search, played, weights)

        ready = (replay.additions > settings.warmup_generations) & (replay.size > 0)
        learners = (state.agents, jax.random.split(clock.key, settings.actors))
        agents, learning = jax.lax.map(lambda own: self.td3.learn(own[0], statistics, replay, own[1], ready), learners)

        metrics = es.fitness_metrics(members) | {
            "sigma": Latest(search.std),
            "generations": Latest(clock.iteration + 1),
            "buffer_size": Latest(replay.usable),
            "actor_step_share": Mean((episodes.lengths * self._is_actor).sum(), episodes.lengths.sum()),
            "actor_elite_rate": Mean(
                (weights[settings.population :] > 0).sum(),
                settings.actors * (clock.iteration >= settings.warmup_generations),
            ),
        }
        for index, earned in enumerate(actors):
            own = trees.take(learning, index) | {"return": Mean(jnp.nan_to_num(earned), jnp.isfinite(earned))}
            metrics |= {f"rl:{index}/{name}": value for name, value in own.items()}
        return ERLState(es.ESState(search, statistics), agents, replay), metrics

    def selection(self, members: ranking.Fitness, actors: ranking.Fitness) -> ranking.Fitness:
        """The weight of each member, and then of each actor, in the centre's update."""
        assert self.settings.elites
        if self.settings.mix == "always":
            return ranking.elite_weights_with(members, actors, self.settings.elites)
        return ranking.elite_weights(jnp.concatenate([members, actors]), self.settings.elites)

    def value(self, weights: Weights, episode: Transition) -> Array:
        return self.td3.value(weights, episode)

    def derived(self) -> dict[str, Any]:
        return {"algo.elites": self.settings.elites or max(1, self.settings.population // 4)}

    def check(self) -> None:
        settings, generation = self.settings, self._episodes * self.spec.time_limit
        self.es.check()
        self.td3.check_networks()
        if settings.actors > (settings.elites or 0):
            raise UsageError(
                f"algo.actors={settings.actors} is more than algo.elites={settings.elites}. "
                "Lower one or raise the other."
            )
        if settings.buffer_size < generation:
            raise UsageError(f"algo.buffer_size must hold one generation's steps. Raise it to at least {generation:,}.")

    def unused(self) -> dict[str, str]:
        return self.es.unused_by_population()
