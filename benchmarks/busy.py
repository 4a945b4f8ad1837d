"""An environment that computes for 10 ms at each step."""

import time

import gymnasium


class Busy(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass
        return self.env.step(action)
