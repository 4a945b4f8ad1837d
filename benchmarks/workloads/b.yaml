# MASAC at Mava's settings.
algorithm: masac
environment: jaxmarl/MPE_simple_spread_v3
tuned: false
steps: 20480
num_envs: 16
net: {hidden: [128, 128], activation: relu, layer_norm: false}
algo:
  {rollout_length: 2, updates: 32, batch_size: 32, actor_delay: 4, warmup_steps: 5000, buffer_size: 1e6, centralised: true,
   lr: 3e-4, critic_lr: 1e-3, alpha_lr: 3e-4, max_grad_norm: 10, gamma: 0.99, tau: 0.005, tune_alpha: true,
   initial_alpha: 1, entropy_scale: 5, normalise_observations: false, share_parameters: true, agent_id: true}
eval: {every: 2560, episodes: 32, absolute_episodes: 0}
checkpoint: {every: 20480}
