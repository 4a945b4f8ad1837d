# OpenES at EvoRL's settings, for 1,000 generations.
algorithm: openes
environment: gymnax/Pendulum-v1
tuned: false
steps: 25_600_000
net: {hidden: [16, 16], activation: relu, layer_norm: false}
algo:
  {population: 128, episodes: 1, mirrored: true, share_seeds: false, sigma: 0.02, lr: 0.01, weight_decay: 0.005,
   normalise_observations: false}
eval: {every: 5_120_000, episodes: 128, absolute_episodes: 0}
checkpoint: {every: 25_600_000}
