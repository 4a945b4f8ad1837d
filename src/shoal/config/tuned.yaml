# Values that suit particular environments. Names are matched as shell patterns, and later entries win.
- algorithms: ["*ppo"]
  environments: ["smax/*"]
  settings:
    num_envs: 64
    algo: {epochs: 4, entropy: 0.03, gae_lambda: 0.9, lr_decay: true}
