# PQN at rejax's defaults.
algorithm: pqn
environment: gymnax/CartPole-v1
tuned: false
steps: 1_966_080
num_envs: 64
net: {hidden: [64, 64], activation: relu, layer_norm: true}
algo:
  {rollout_length: 64, epochs: 1, minibatches: 16, q_lambda: 0.9, optimiser: adam, lr: 3e-4, lr_decay: false,
   max_grad_norm: null, gamma: 0.99}
eval: {every: 327_680, absolute_episodes: 0}
checkpoint: {every: 1_966_080}
