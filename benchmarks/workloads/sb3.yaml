# PPO at Stable-Baselines3's defaults, with eight environments.
algorithm: ppo
environment: gymnasium/CartPole-v1
tuned: false
steps: 65_536
num_envs: 8
net: {hidden: [64, 64], activation: tanh}
algo:
  {rollout_length: 2048, epochs: 10, minibatches: 256, lr: 3e-4, max_grad_norm: 0.5, gamma: 0.99, gae_lambda: 0.95, clip: 0.2,
   value_clip: null, value_weight: 0.5, entropy: 0, scale_returns: false, normalise_observations: false}
eval: {every: 16_384, episodes: 4, absolute_episodes: 0}
