"""A deceptive maze: the way to the goal begins by leading away from it.

shoal train map_elites examples/maze.py:Maze algo.descriptors=[x,y] algo.ranges=[[-1,1],[-1,1]]
"""

import jax.numpy as jnp

import shoal

GOAL, SPEED = jnp.array([0.0, 0.8]), 0.08


def in_wall(position):
    """A cup that is open below, with the start inside it and the goal above."""
    x, y = jnp.abs(position[0]), position[1]
    return (x < 0.76) & (y > -0.63) & (y < 0.51) & ~((x < 0.49) & (y < 0.24))


class Maze:
    """The only reward comes at the end: minus the distance to the goal. Inside the cup, the best is -0.56."""

    spec = shoal.EnvSpec(1, shoal.Box([-1.0, -1.0], [1.0, 1.0]), time_limit=80)

    def show(self, position, time):
        last, observation = time == self.spec.time_limit, jnp.append(position, time / self.spec.time_limit)
        reward, info = -jnp.linalg.norm(position - GOAL) * last, {"x": position[0], "y": position[1]}
        return (position, time), shoal.TimeStep(observation[None], reward, terminated=last, info=info)

    def reset(self, key):
        return self.show(jnp.zeros(2), 0)

    def step(self, state, action, key):
        position, time = state
        for move in jnp.diag(SPEED * action[0]):  # Along each axis in turn, so that it slides along a wall.
            moved = jnp.clip(position + move, -1, 1)
            position = jnp.where(in_wall(moved), position, moved)
        return self.show(position, time + 1)
