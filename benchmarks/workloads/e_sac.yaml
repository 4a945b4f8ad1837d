# SAC at rejax's defaults.
algorithm: sac
environment: gymnax/Pendulum-v1
tuned: false
steps: 12_288
num_envs: 1
net: {hidden: [64, 64], activation: relu}
algo:
  {rollout_length: 1, updates: 1, batch_size: 256, buffer_size: 131_072, warmup_steps: 2048, lr: 3e-4, critic_lr: 3e-4,
   gamma: 0.99, tau: 0.01, normalise_observations: false, actor_delay: 1, alpha_lr: 3e-4}
eval: {every: 2048, absolute_episodes: 0}
checkpoint: {every: 12_288}
