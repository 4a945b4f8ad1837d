# DQN at rejax's defaults. Its target moves a little at every update, where shoal's is copied at every hundredth.
algorithm: dqn
environment: gymnax/CartPole-v1
tuned: false
steps: 24_576
num_envs: 1
net: {hidden: [64, 64], activation: silu, layer_norm: false}
algo:
  {trace: 1, period: 1, n_step: 1, updates_per_step: 1, batch_size: 256, buffer_size: 131_072, warmup_steps: 2048,
   double_q: true, duelling: false, target_period: 100, lr: 3e-4, lr_decay: false, max_grad_norm: null, gamma: 0.99}
eval: {every: 4096, absolute_episodes: 0}
checkpoint: {every: 24_576}
