"""The environment: fish that swim freely."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array

from shoal import Discrete, EnvSpec, TimeStep

from . import bouts, drawing, measures
from .facts import Facts
from .sediment import Floor
from .senses import Senses
from .state import Events, State


class World:
    variable_units = measures.UNITS

    def __init__(self, facts: Facts) -> None:
        facts.check()
        self.facts, self.senses = facts, Senses(facts)
        metrics = ("captures", "escapes", "attacks") if facts.predator.epochs else ("captures",)
        self.spec = EnvSpec(facts.fish.count, Discrete(len(bouts.NAMES)), facts.time_limit, metrics)
        self.axis_names = self.senses.axis_names | measures.AXIS_NAMES

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        facts, nothing = self.facts, Events.none(self.facts.fish.count)
        fish_key, prey_key, predator_key, floor_key, salt_key, photon_key = jax.random.split(key, 6)
        state = State(
            time=jnp.array(0),
            fish=facts.fish.hatch(facts.arena, fish_key),
            swarm=facts.prey.scatter(facts.arena, prey_key),
            attack=facts.predator.lurk(facts.duration, predator_key),
            floor=Floor.draw(floor_key),
            salt_source=facts.arena.random_places(salt_key, 1),
            latest=nothing,
            total=nothing,
            reward=jnp.zeros(facts.fish.count),
            photon_key=photon_key,
        )
        return state, self.timestep(state)

    def step(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        facts, arena, body, seconds = self.facts, self.facts.arena, self.facts.fish, self.facts.step_seconds
        bout_key, prey_key, predator_key, photon_key = jax.random.split(key, 4)
        time, alive = state.time + 1, state.fish.alive

        bout = jnp.where(alive, action, bouts.NULL)
        distance, turn = facts.bouts.draw(bout, bout_key)
        fish, path = body.swim(state.fish._replace(bout=bout, distance=distance, turn=turn), arena, seconds)
        swarm, eaten = facts.prey.step(state.swarm, fish, path, body, arena, seconds, prey_key)
        attack, (escaped, caught) = facts.predator.advance(state.attack, fish, path, body, seconds)
        latest = Events(eaten.sum(-1), escaped.astype(int), caught.astype(int))

        cost = facts.energy.cost(fish)
        fish = fish._replace(energy=facts.energy.after(fish.energy, cost, latest.captured))
        if facts.predator.epochs:
            attack = facts.predator.begin(attack, fish, body, arena, time * seconds, predator_key)
        reward = (
            facts.rewards.capture * latest.captured
            + facts.rewards.escape * escaped
            + facts.rewards.caught * caught
            + facts.rewards.wall * body.touches_wall(fish, arena)
            + facts.rewards.energy * cost
            + facts.rewards.salt * arena.salt_at(fish.position, state.salt_source)
        )
        state = state._replace(
            time=time,
            fish=fish,
            swarm=swarm,
            attack=attack,
            latest=latest,
            total=jax.tree.map(jnp.add, state.total, latest),
            reward=jnp.where(alive, reward, 0),
            photon_key=photon_key,
        )
        return state, self.timestep(state)

    def timestep(self, state: State) -> TimeStep:
        all_eaten = ~state.swarm.alive.any() & (self.facts.prey.count > 0)
        return TimeStep(
            self.senses.observe(state),
            state.reward,
            terminated=all_eaten | ~state.fish.alive.any(),
            alive=state.fish.alive,
            info=measures.measure(state, self.facts),
        )

    def animate(self, states: Sequence[State], path: Path) -> None:
        drawing.animate(states, jax.jit(self.senses.observe), self.facts, path)
