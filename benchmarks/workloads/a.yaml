# Recurrent IPPO at Mava's settings.
algorithm: rec_ippo
environment: lbf/2s-8x8-2p-2f-coop
tuned: false
steps: 122880
num_envs: 32
net: {encoder: mlp, hidden: [128], core: gru, core_size: 128, post: [128], activation: relu, layer_norm: false}
algo:
  {rollout_length: 128, epochs: 4, minibatches: 2, lr: 2.5e-4, adam_epsilon: 1e-5, lr_decay: false, max_grad_norm: 0.5,
   gamma: 0.99, gae_lambda: 0.95, clip: 0.2, value_clip: 0.2, value_weight: 0.5, entropy: 0.01, centralised: false,
   normalise_advantages: true, scale_returns: false, normalise_observations: false, share_parameters: true, agent_id: true}
eval: {every: 20480, episodes: 32, absolute_episodes: 0}
