"""Prints Stable-Baselines3's training steps per second on CartPole, at its defaults with eight environments."""

import json
import time

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), device="cpu")
started = time.perf_counter()
model.learn(2 * 8 * 2048)
print(json.dumps({"speed": model.num_timesteps / (time.perf_counter() - started)}))
