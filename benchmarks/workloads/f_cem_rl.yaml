# CEM-RL at EvoRL's settings, with D's networks and as many batches a generation, for 40 generations.
# EvoRL counts each learner's 64 critic updates as 32, and takes a step on all 16 learners' batches at once.
algorithm: cem_rl
environment: gymnax/Pendulum-v1
tuned: false
steps: 256_000
net: {hidden: [64, 64], activation: relu, layer_norm: false}
algo:
  {population: 32, elites: 8, learners: 16, sigma: 0.1, sigma_final: 0.00316, sigma_decay: 0.999, episodes: 1,
   share_seeds: false, warmup_generations: 10, updates: 64,
   batch_size: 256, buffer_size: 1e6, actor_delay: 2, critics: 2, actor_follows: first, lr: 3e-4, critic_lr: 3e-4,
   gamma: 0.99, tau: 0.005, target_noise: 0.2, target_noise_clip: 0.5, normalise_observations: false}
eval: {every: 32_000, episodes: 128, absolute_episodes: 0}
checkpoint: {every: 256_000}
