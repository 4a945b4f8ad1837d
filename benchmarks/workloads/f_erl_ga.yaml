# ERL-GA at EvoRL's settings without crossover, and with D's networks and updates, for 40 generations.
algorithm: erl_ga
environment: gymnax/Pendulum-v1
tuned: false
steps: 264_000
net: {hidden: [64, 64], activation: relu, layer_norm: false}
algo:
  {population: 32, elites: 4, sigma: 0.1, mutation_rate: 0.1, tournament: 3, episodes: 1, share_seeds: false, actors: 1,
   actor_episodes: 1, exploration_noise: 0.1, warmup_generations: 10, updates: 1024,
   batch_size: 256, buffer_size: 1e6, actor_delay: 2, critics: 2, actor_follows: first, lr: 3e-4, critic_lr: 3e-4,
   gamma: 0.99, tau: 0.005, target_noise: 0.2, target_noise_clip: 0.5, normalise_observations: false}
eval: {every: 33_000, episodes: 128, absolute_episodes: 0}
checkpoint: {every: 264_000}
