# ERL-ES at EvoRL's settings, for 40 generations. EvoRL counts these 1,024 critic updates as 512.
algorithm: erl_es
environment: gymnax/Pendulum-v1
tuned: false
steps: 264_000
net: {hidden: [64, 64], activation: relu, layer_norm: false}
algo:
  {population: 32, elites: 8, sigma: 0.02, episodes: 1, share_seeds: false, actors: 1, actor_episodes: 1, mix: always,
   warmup_generations: 10, updates: 1024, batch_size: 256, buffer_size: 1e6, actor_delay: 2, critics: 2,
   actor_follows: first, lr: 3e-4, critic_lr: 3e-4, gamma: 0.99, tau: 0.005, exploration_noise: 0.1, target_noise: 0.2,
   target_noise_clip: 0.5, normalise_observations: false}
eval: {every: 33_000, episodes: 128, absolute_episodes: 0}
checkpoint: {every: 264_000}
