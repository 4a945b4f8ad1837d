"""ERL-ES (Khadka and Tumer 2018; Zheng et al. 2025): canonical ES and k TD3 learners that share one replay buffer.

The members and the actors play whole episodes, every real step enters replay, the actors join the selection with the
weights that they played, and then each learner trains on its own batches.
"""

import math
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from shoal import (
    Algorithm,
    Behaviour,
    Box,
    Clock,
    Control,
    EnvSpec,
    Episodes,
    Latest,
    Mean,
    Metrics,
    Moments,
    Tree,
    UsageError,
    Weights,
    WholeEpisodes,
    ops,
    stored_as,
)
from shoal.algorithms import PopulationSettings, TD3Learner, TD3LearnerSettings
from shoal.networks import Architecture, DeterministicPolicy, QCritic
from shoal.ops import trees
from shoal.settings import Config, Count, Fraction, Horizon, NonNegative

Fitness = Float[Array, " player"]


class ERLSettings(TD3LearnerSettings, PopulationSettings):
    """The `algo.*` settings of ERL-ES.

    Example:
        >>> shoal.algorithms.ERLSettings(population=10, actors=2, actor_episodes=3).generation_episodes
        16
    """

    actors: Count = 1
    """TD3 learners, each with its own critics."""
    actor_episodes: Count = 1
    """Episodes that each actor plays in a generation."""
    actor_averaging: Fraction = 1.0
    """How far each actor moves toward the actors' mean before its updates. At 0 they drift apart."""
    member_noise: NonNegative = 0.0
    """Deviation of the noise on the members' actions, in half-ranges."""
    mix: Literal["always", "compete"] = "always"
    """Whether the actors are always among the elites, or only when their fitness earns it."""
    warmup_generations: Horizon = 10
    """Generations that only fill the buffer and evolve the members."""

    @property
    def generation_episodes(self) -> int:
        """How many are played in a generation."""
        return self.population * self.episodes + self.actors * self.actor_episodes

    def derived_values(self, config: Config) -> dict[str, Any]:
        # The actors may take an elite place each. Unless one is left for a member, nothing evolves.
        elites = min(self.population, max(self.population // 4, self.actors + 1))
        return super().derived_values(config) | {"algo.elites": self.elites or elites}

    def unused_keys(self, config: Config) -> dict[str, str]:
        alone = {"algo.actor_averaging": "there is only one actor"} if self.actors == 1 else {}
        return super().unused_keys(config) | alone

    def check_run(self, config: Config, spec: EnvSpec) -> None:
        super().check_run(config, spec)
        if self.actors > (self.elites or 0):
            raise UsageError(
                f"algo.actors={self.actors} is more than algo.elites={self.elites}. Lower one or raise the other."
            )
        if self.buffer_size < (steps := self.generation_episodes * spec.time_limit):
            raise UsageError(f"algo.buffer_size must hold one generation's steps. Raise it to at least {steps:,}.")


@stored_as("agents", "replay", search="evolution.search", statistics="evolution.statistics")
class ERLState(NamedTuple):
    search: Any
    statistics: dict[str, Moments]
    agents: Any
    """With a leading axis of learners."""
    replay: Tree


class ERL(Algorithm):
    """An evolution strategy and TD3 learners that share their experience (Khadka and Tumer 2018; Zheng et al. 2025).

    Args:
        config: The run's settings.
        spec: The environment's description.

    Example:
        >>> shoal.make_algorithm(shoal.algorithms.ERL, "gymnax/Pendulum-v1").rollout.members
        17
    """

    Settings = ERLSettings
    defaults = {"algo.population": 16, "algo.sigma": 0.02, "algo.updates": 512, "algo.warmup_generations": 2}
    actions = (Box,)
    deterministic = True
    replays = True
    settings: ERLSettings
    policy: DeterministicPolicy
    rollout: WholeEpisodes

    def __init__(self, config: Config, spec: EnvSpec) -> None:
        super().__init__(config, spec)
        settings = self.settings
        self.policy = DeterministicPolicy(Architecture.of(config), spec)
        self.critic = QCritic(Architecture.of(config, "critic"), spec, settings.centralised, settings.critics)
        self.buffer = ops.ReplayBuffer(
            spec,
            settings.buffer_size,
            settings.generation_episodes,
            spec.time_limit,
            global_state=settings.centralised,
            frames_once=config.conventions > 1,
            n_step=settings.n_step,
        )
        # The collector gives all weights equally many episodes, so those that need more are passed more than once.
        each = math.gcd(settings.episodes, settings.actor_episodes)
        self.rollout = WholeEpisodes(settings.generation_episodes // each, each, transitions=True)

    def strategy(self) -> ops.CanonicalES:
        """Made afresh from `self.settings`."""
        settings = self.settings
        return ops.CanonicalES(settings.population, settings.elites or 1, settings.sigma_at, settings.mirrored)

    def learner(self) -> TD3Learner:
        """Likewise. Every agent is trained by it."""
        return TD3Learner(self.policy, self.critic, self.settings)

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
        return self.learner().init_weights(key)

    def init(self, weights: Weights, key: Array) -> ERLState:
        """The centre and every actor start from `weights`: the centre moves to a weighted mean of the actors, and a
        mean of unrelated networks does what none of them does. Each learner has its own critics."""
        others = [self.init_weights(jax.random.fold_in(key, index)) for index in range(1, self.settings.actors)]
        agents = [self.learner().init(own | {"actor": weights["actor"]}) for own in (weights, *others)]
        search = self.strategy().init(key, trees.flatten(weights["actor"]))
        return ERLState(search, ops.statistics_in(weights), trees.stack(agents), self.buffer.init())

    def policies(self, state: ERLState) -> dict[str, Weights]:
        networks = {"actor": state.agents.actor.params, "critics": state.agents.critics.params}
        learners = {
            f"rl:{index}": trees.take(networks, index) | state.statistics for index in range(self.settings.actors)
        }
        centre = trees.unflatten(state.search.mean, self.policy.network.shapes)
        return {"centre": learners["rl:0"] | {"actor": centre}, **learners}

    def ask(self, state: ERLState, clock: Clock) -> tuple[ERLState, Behaviour]:
        settings = self.settings
        members, search = self.strategy().ask(clock.key, state.search)
        everyone = jnp.concatenate([members, jax.vmap(trees.flatten)(state.agents.actor.params)])
        playing = everyone[self._player[:: self.rollout.each]]
        weights = {
            "actor": jax.vmap(lambda vector: trees.unflatten(vector, self.policy.network.shapes))(playing),
            **trees.repeat(state.statistics, self.rollout.members),
        }
        noise = jnp.where(self._is_actor, settings.exploration_noise, settings.member_noise)
        own_episode = np.arange(len(self._player)) - np.searchsorted(self._player, self._player)
        starts = jnp.asarray(own_episode) if settings.share_seeds else None
        return state._replace(search=search), Behaviour(weights, Control(noise), starts)

    def tell(self, state: ERLState, behaviour: Behaviour, episodes: Episodes, clock: Clock) -> tuple[ERLState, Metrics]:
        settings, steps = self.settings, episodes.transitions
        assert steps is not None
        real = (jnp.arange(len(steps.first))[:, None] < episodes.lengths) & episodes.finite
        replay = self.buffer.add(state.replay, steps, real)
        seen = steps.before._replace(alive=steps.before.alive & real[..., None])
        statistics = ops.update_statistics(state.statistics, seen)

        played_by_each = np.bincount(self._player)
        fitness = jax.ops.segment_sum(episodes.returns, self._player, len(played_by_each)) / played_by_each
        members, actors = jnp.split(fitness, [settings.population])
        actors_join = clock.iteration >= settings.warmup_generations
        weights = self._selection(members, jnp.where(actors_join, actors, jnp.nan))
        first_played = np.searchsorted(self._player, np.arange(len(fitness))) // self.rollout.each
        played = jax.vmap(trees.flatten)(trees.take(behaviour.weights["actor"], first_played))
        search = self.strategy().move(state.search, played, weights)

        ready = (replay.additions > settings.warmup_generations) & (replay.size > 0)

        def learn(own: tuple[Any, Array]) -> tuple[Any, Metrics]:
            agent, key = own
            return self.learner().at(clock).learn(statistics, agent, replay, key, ready)

        agents, learning = jax.lax.map(
            learn, (self._averaged(state.agents), jax.random.split(clock.key, settings.actors))
        )

        metrics = ops.fitness_metrics(members) | {
            "sigma": Latest(search.std),
            "generations": Latest(clock.iteration + 1),
            "buffer_size": Latest(replay.usable),
            "actor_step_share": Mean((episodes.lengths * self._is_actor).sum(), episodes.lengths.sum()),
            "actor_elite_rate": Mean((weights[settings.population :] > 0).sum(), settings.actors * actors_join),
        }
        for index, earned in enumerate(actors):
            own = trees.take(learning, index) | {"return": Mean(jnp.nan_to_num(earned), jnp.isfinite(earned))}
            metrics |= {f"rl:{index}/{name}": value for name, value in own.items()}
        return ERLState(search, statistics, agents, replay), metrics

    def _averaged(self, agents: Any) -> Any:
        """The centre is a mean of networks, which does what they do only while their weights stay close."""
        if self.settings.actors == 1:
            return agents
        share = self.settings.actor_averaging
        params = jax.tree.map(lambda each: each + share * (each.mean(0) - each), agents.actor.params)
        return agents._replace(actor=agents.actor._replace(params=params))

    def _selection(self, members: Fitness, actors: Fitness) -> Fitness:
        """The weight of each member, and then of each actor, in the centre's update."""
        elites = self.strategy().elites
        if self.settings.mix == "always":
            return ops.elite_weights_with(members, actors, elites)
        return ops.elite_weights(jnp.concatenate([members, actors]), elites)
