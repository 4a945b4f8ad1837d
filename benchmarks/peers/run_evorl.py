"""Drives EvoRL through its public interface on workload C, D or F, with no logger, and prints what it measured."""

import json
import statistics
import sys
import time

import jax
from omegaconf import OmegaConf

COMMON = {
    "env": {"env_type": "gymnax", "env_name": "Pendulum-v1", "max_episode_steps": 200},
    "num_envs": 1,
    "num_eval_envs": 128,
    "eval_episodes": 128,
    "episodes_for_fitness": 1,
    "ec_noise_std": {"init": 0.02, "final": 0.02, "decay": 1.0},
    "normalize_obs": False,
    "random_timesteps": 0,
    "checkpoint": {"enable": False},
    "output_dir": ".",
}
OPENES = {
    "pop_size": 128,
    "ec_lr": {"init": 0.01, "final": 0.01, "decay": 1.0},
    "mirror_sampling": True,
    "weight_decay": 0.005,
    "optimizer_name": "adam",
    "explore": False,
    "discount": 1.0,
    "agent_network": {
        "actor_hidden_layer_sizes": [16, 16],
        "use_bias": True,
        "norm_layer_type": "none",
        "policy_obs_key": "",
    },
}
ERL = {
    "pop_size": 32,
    "num_elites": 8,
    "num_rl_agents": 1,
    "mix_strategy": "always",
    "rollout_episodes": 1,
    "warmup_iters": 10,
    "eval_interval": 5,
    "num_rl_updates_per_iter": 512,
    "actor_update_interval": 2,
    "batch_size": 256,
    "replay_buffer_capacity": 1_000_000,
    "discount": 0.99,
    "tau": 0.005,
    "exploration_epsilon": 0.1,
    "policy_noise": 0.2,
    "clip_policy_noise": 0.5,
    "critics_in_actor_loss": "first",
    "fitness_with_exploration": False,
    "rl_exploration": True,
    "optimizer": {"lr": 3e-4, "grad_clip_norm": None},
    "agent_network": {
        "actor_hidden_layer_sizes": [64, 64],
        "critic_hidden_layer_sizes": [64, 64],
        "num_critics": 2,
        "norm_layer_type": "none",
    },
}
GENETIC = {
    "num_elites": 4,
    "rl_injection_interval": 1,
    "weight_max_magnitude": 1e6,
    "mut_strength": 0.1,
    "num_mutation_frac": 0.1,
    "super_mut_strength": 10.0,
    "super_mut_prob": 0.05,
    "reset_prob": 0.05,
    "vec_relative_prob": 0.0,
    "enable_crossover": False,
    "num_crossover_frac": 0.1,
}
CEM = {
    "num_learning_offspring": 16,
    "num_rl_updates_per_iter": 32,
    "cov_eps": {"init": 1e-2, "final": 1e-5, "decay": 0.001},
    "weighted_update": True,
    "rank_weight_shift": 0.5,
    "mirror_sampling": False,
    "warmup_iters": 1,
}


def evolve(kind, settings, generations, every, steps_each, enough):
    workflow = kind.build_from_config(OmegaConf.create(COMMON | settings), enable_jit=True)
    state, rates, returns = workflow.init(jax.random.PRNGKey(0)), [], []
    for _ in range(generations // every):
        started = time.perf_counter()
        for _ in range(every):
            _, state = workflow.step(state)
        jax.block_until_ready(state)
        rates.append(every * steps_each / (time.perf_counter() - started))
        scores, state = workflow.evaluate(state)
        returns = [float(value.mean()) for name, value in vars(scores).items() if name.endswith("episode_returns")]
        if min(returns) >= enough:
            break
    return {"speed": statistics.median(rates[1:]), "returns": returns}


if sys.argv[1] == "c":
    from evorl.algorithms.ec.so.openes import OpenESWorkflow

    print(json.dumps(evolve(OpenESWorkflow, OPENES, 1000, 200, 128 * 200, enough=0)))
elif sys.argv[1] == "erl_ga":
    from evorl.algorithms.erl.erl_td3.erl_ga import ERLGAWorkflow

    print(json.dumps(evolve(ERLGAWorkflow, ERL | GENETIC, 30, 5, 33 * 200, enough=0)))
elif sys.argv[1] == "cem_rl":
    from evorl.algorithms.erl.cemrl_td3.cemrl import CEMRLWorkflow

    print(json.dumps(evolve(CEMRLWorkflow, ERL | CEM, 30, 5, 32 * 200, enough=0)))
else:
    from evorl.algorithms.erl.erl_td3.erl_es import ERLESWorkflow

    print(json.dumps(evolve(ERLESWorkflow, ERL, 150, 5, 33 * 200, enough=-180)))
