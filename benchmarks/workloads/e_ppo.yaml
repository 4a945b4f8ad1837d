# PPO at rejax's defaults.
algorithm: ppo
environment: gymnax/CartPole-v1
tuned: false
steps: 491_520
num_envs: 64
net: {hidden: [64, 64], activation: silu}
algo:
  {rollout_length: 64, epochs: 8, minibatches: 16, lr: 3e-4, max_grad_norm: null, gamma: 0.99, gae_lambda: 0.95, clip: 0.2,
   value_clip: 0.2, value_weight: 0.5, entropy: 0.01, scale_returns: false, normalise_observations: false}
eval: {every: 81_920, absolute_episodes: 0}
checkpoint: {every: 491_520}
