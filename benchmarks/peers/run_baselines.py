"""Trains Stable-Baselines3 or SBX until it reaches a score. Its argument is an entry of race.py, as JSON.

The `zoo` settings are those of RL Baselines3 Zoo, which both libraries publish their results with. The `alike` ones
are shoal's recipe, as far as these libraries have its options.
"""

import importlib
import json
import sys
import time
from types import SimpleNamespace

started, race = time.perf_counter(), SimpleNamespace(**json.loads(sys.argv[1]))

from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization  # noqa: E402

peer, task, in_jax = importlib.import_module(race.library), f"{race.body}-v5", race.library == "sbx"
layers = importlib.import_module("flax.linen" if in_jax else "torch.nn")


def normalised(count, **options):
    return VecNormalize(make_vec_env(task, count, race.seed), **options)


def sac_zoo():
    return peer.SAC("MlpPolicy", make_vec_env(task, 1, race.seed), learning_starts=10_000, seed=race.seed)


def sac_alike():
    return peer.SAC(
        "MlpPolicy",
        normalised(8, norm_reward=False),
        learning_rate=lambda left: 1.5e-3 * left,
        learning_starts=5000,
        batch_size=128,
        tau=0.02,
        gamma=0.995,
        gradient_steps=8,
        n_steps=2,
        policy_kwargs={"net_arch": [128, 128]},
        seed=race.seed,
        **({"qf_learning_rate": 3e-3} if in_jax else {}),
    )


def ppo_zoo():
    return peer.PPO(
        "MlpPolicy",
        normalised(1, gamma=0.999),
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
            "activation_fn": layers.relu if in_jax else layers.ReLU,
            "net_arch": {"pi": [256, 256], "vf": [256, 256]},
        },
        seed=race.seed,
    )


def ppo_alike():
    return peer.PPO(
        "MlpPolicy",
        normalised(16, gamma=0.995),
        n_steps=128,
        batch_size=256,
        n_epochs=10,
        gamma=0.995,
        gae_lambda=0.97,
        learning_rate=lambda left: 1e-3 * left,
        ent_coef=0.005,
        policy_kwargs={
            "activation_fn": layers.tanh if in_jax else layers.Tanh,
            "net_arch": {"pi": [64, 64], "vf": [64, 64]},
        },
        seed=race.seed,
    )


MODELS = {"sac": {"zoo": sac_zoo, "alike": sac_alike}, "ppo": {"zoo": ppo_zoo, "alike": ppo_alike}}
model, test = MODELS[race.algorithm][race.settings](), make_vec_env(task, 5, race.seed + 1000)
if isinstance(model.env, VecNormalize):
    test = VecNormalize(test, training=False, norm_reward=False)
returns = [float("-inf")]


def goes_on(*_):
    if model.num_timesteps % race.every == 0:
        sync_envs_normalization(model.env, test)
        returns.append(float(evaluate_policy(model, test, 5)[0]))
    return returns[-1] < race.score and time.perf_counter() - started < race.patience


model.learn(race.budget, goes_on)
print(json.dumps({"steps": model.num_timesteps, "best": max(returns)}))
