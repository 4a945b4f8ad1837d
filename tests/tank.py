"""Scenes for the zebrafish's tests, laid out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from support import words

from shoal.settings import syntax
from shoal.zebrafish import bouts, tasks
from shoal.zebrafish.geometry import Vector

KEY = jax.random.PRNGKey(0)
STILL_PREY = "prey.slow_speed=0 prey.fast_speed=0 prey.jump_chance=0"


def world(settings="", task="hunt"):
    return tasks.make(task, **syntax.nest(words(settings)))


def exactly(bout, distance, turn=0):
    """Settings under which that kind of bout has no spread."""
    values = {"distance": distance, "turn": turn, "distance_sd": 0, "turn_sd": 0}
    return " ".join(f"bouts.{bout}.{name}={value}" for name, value in values.items())


def points(places):
    return Vector(*jnp.array(places, float).reshape(-1, 2).T)


def scene(env, fish=(0, 0), heading=0, prey=None, predator=None, key=KEY):
    """Headings are in degrees. The prey face along x, and the predator heads for the first fish."""
    state = jax.jit(lambda key: env.reset(key)[0])(key)
    headings = jnp.radians(jnp.array(heading, float)).reshape(-1)
    state = state._replace(fish=state.fish._replace(position=points(fish), heading=headings))
    if prey is not None:
        forward = points([(1, 0)] * len(state.swarm.alive))
        state = state._replace(swarm=state.swarm._replace(position=points(prey), forward=forward))
    if predator is not None:
        attack = state.attack._replace(active=jnp.array(True), position=points(predator)[0], target=points(fish)[0])
        state = state._replace(attack=attack)
    return state


def action(*names):
    return jnp.array([bouts.NAMES.index(name) for name in names])


def play(env, state, actions, key=KEY):
    """The state and the time step after each action."""

    def step(state, inputs):
        state, timestep = env.step(state, *inputs)
        return state, (state, timestep)

    return jax.lax.scan(step, state, (jnp.asarray(actions), jax.random.split(key, len(actions))))[1]


def blind(settings="", task="hunt"):
    """A world that computes nothing of what the eyes see, which is most of the time that compiling takes."""
    env = world(f"eyes.noise=false {settings}", task)
    env.senses.mean_photons = lambda state: (jnp.zeros((env.spec.num_agents, 2, 1)),) * 2
    return env


def repeats(function, count):
    """What a function of a key gives for many keys."""
    return jax.tree.map(np.asarray, jax.jit(jax.vmap(function))(jax.random.split(KEY, count)))
