# Values that suit particular environments. Names are matched as shell patterns, and later entries win.
- algorithms: ["*ppo"]
  environments: ["smax/*"]
  settings:
    num_envs: 64
    algo: {epochs: 4, entropy: 0.03, gae_lambda: 0.9, lr_decay: true}
- algorithms: [masac, isac, sac, td3]
  environments: ["jaxmarl/MPE_*", "pettingzoo/mpe2.*"]
  settings:
    algo: {gamma: 0.9, tau: 0.02}
- algorithms: [sac, td3]
  environments: ["brax/*", "playground/*"]
  settings:
    steps: 1_000_000
    num_envs: 64
    net: {hidden: [128, 128]}
    critic: {layer_norm: true}
    algo: {updates: 16, critic_lr: 1e-3, gamma: 0.997, tau: 0.02, warmup_steps: 8000, normalise_observations: true}
- algorithms: [sac]
  environments: ["brax/*", "playground/*"]
  settings:
    algo: {updates: 32, gamma: 0.995, alpha_lr: 1e-3, entropy_scale: 0.5}
- algorithms: [es, openes, ars, cma_es, sep_cma_es]
  environments: ["jaxmarl/MPE_*", "pettingzoo/mpe2.*"]
  settings:
    algo: {share_seeds: true, episodes: 4}
- algorithms: [es]
  environments: [gymnax/MemoryChain-bsuite]
  settings:
    algo: {episodes: 4}
