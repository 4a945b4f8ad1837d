"""Trains Stable-Baselines3 or SBX until it reaches a score: run_baselines.py LIBRARY ALGORITHM ENV SCORE EVERY SECONDS

The settings are those of RL Baselines3 Zoo, which both libraries publish their results with.
"""

import importlib
import json
import sys
import time

started = time.perf_counter()
library, algorithm, task = sys.argv[1:4]
score, every, seconds = map(float, sys.argv[4:])

from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization  # noqa: E402

peer = importlib.import_module(library)
env, test = make_vec_env(task, seed=0), make_vec_env(task, 5, seed=1)
if algorithm == "sac":
    model = peer.SAC("MlpPolicy", env, learning_starts=10_000, seed=0)
else:
    relu = importlib.import_module("flax.linen").relu if library == "sbx" else importlib.import_module("torch.nn").ReLU
    env, test = VecNormalize(env, gamma=0.999), VecNormalize(test, training=False, norm_reward=False)
    model = peer.PPO(
        "MlpPolicy",
        env,
        n_steps=512,
        batch_size=32,
        n_epochs=5,
        gamma=0.999,
        gae_lambda=0.99,
        learning_rate=9.80828e-05,
        ent_coef=0.00229519,
        vf_coef=0.835671,
        max_grad_norm=0.7,
        policy_kwargs={
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": relu,
            "net_arch": {"pi": [256, 256], "vf": [256, 256]},
        },
        seed=0,
    )

returns = [float("-inf")]


def goes_on(*_):
    if model.num_timesteps % every == 0:
        sync_envs_normalization(env, test)
        returns.append(float(evaluate_policy(model, test, 5)[0]))
    return returns[-1] < score and time.perf_counter() - started < seconds


model.learn(10**6, goes_on)
print(json.dumps({"steps": model.num_timesteps, "best": max(returns)}))
