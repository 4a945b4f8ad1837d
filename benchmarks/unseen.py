"""Factories for the tasks of scores.yaml that stand for a user's own. shoal cannot know any of them by its name."""

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward


def reacher():
    """Episodes of 50 steps."""
    return gymnasium.make("Reacher-v5")


def faint_pendulum():
    """Rewards a thousand times smaller than usual."""
    return TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: reward / 1000)


def loud_double_pendulum():
    """Rewards a thousand times larger than usual."""
    return TransformReward(gymnasium.make("InvertedDoublePendulum-v5"), lambda reward: reward * 1000)


def lander(continuous=False):
    """Long episodes, with a shaped reward and a large one at the end."""
    return gymnasium.make("LunarLander-v3", continuous=continuous)


def mountain_car(continuous=False):
    """No sign of progress before a goal that random play almost never reaches."""
    return gymnasium.make("MountainCarContinuous-v0" if continuous else "MountainCar-v0")


def blind_pole():
    """CartPole without its velocities, which takes memory."""
    env, seen = gymnasium.make("CartPole-v1"), [0, 2]
    space = gymnasium.spaces.Box(env.observation_space.low[seen], env.observation_space.high[seen], dtype=np.float32)
    return TransformObservation(env, lambda observation: observation[seen], space)


def blind_pendulum():
    """Pendulum without its velocity: memory, with a continuous action."""
    space = gymnasium.spaces.Box(-1, 1, (2,))
    return TransformObservation(gymnasium.make("Pendulum-v1"), lambda observation: observation[:2], space)


def minatar(game="Asterix"):
    """Small images."""
    import gymnax

    return gymnax.make(f"{game}-MinAtar")


def reference():
    """Two agents, each of whom must tell the other where to go."""
    import jaxmarl

    return jaxmarl.make("MPE_simple_reference_v3")


def board(game="connect_four"):
    """Two players who take turns."""
    import pgx

    return pgx.make(game)


def mujoco(body="Ant"):
    """Many joints."""
    return gymnasium.make(f"{body}-v5")


def bipedal_walker():
    """Episodes of 1,600 steps, in which standing still is safe."""
    return gymnasium.make("BipedalWalker-v3")


def taxi():
    """One of 500 states, given as a number."""
    return gymnasium.make("Taxi-v4")
