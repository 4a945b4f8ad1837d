# Values for any task that has all of an entry's traits, which setup/recipes.py defines. Later entries win.

# A Python environment's steps are slow, so a learner can afford to get more from each.
- algorithms: [ppo]
  traits: [python, one agent, vectors]
  settings:
    num_envs: 16
    algo: {rollout_length: 128, epochs: 10, minibatches: 8, lr_decay: true, entropy: 0.005}
- algorithms: [sac, td3]
  traits: [python, one agent, vectors]
  settings:
    net: {hidden: [128, 128]}
    algo: {lr: 1.5e-3, critic_lr: 3e-3, lr_decay: true, tau: 0.02, normalise_observations: true}
- algorithms: [dqn]
  traits: [python, one agent, vectors]
  settings:
    net: {hidden: [128, 128], layer_norm: true}
    algo: {updates_per_step: 0.25, duelling: true, normalise_observations: true, n_step: 5, lr: 2e-3, target_period: 50}
# A gait takes this long to settle.
- algorithms: [sac]
  traits: [python, one agent, vectors, body]
  settings:
    steps: 250_000
# Random actions that last reach goals which fresh ones almost never do.
- algorithms: [sac, td3, dqn]
  traits: [python, one agent, vectors, few joints]
  settings:
    algo: {hold: 64}

# Games on a screen, such as Atari's. They are long, and a step of the network costs far more than one of the game.
- algorithms: [dqn, pqn, r2d2, ppo, rec_ppo]
  traits: [python, one agent, discrete, screen]
  settings:
    net: {encoder: nature, hidden: []}
    eval: {episodes: 16, absolute_episodes: 32}
- algorithms: [dqn]
  traits: [python, one agent, discrete, screen]
  settings:
    num_envs: 8
    algo: {lr: 2.5e-4, adam_epsilon: 1.5e-4, batch_size: 32, target_period: 250, cut_margin: null, warmup_steps: 10_000, epsilon_min: 0.01}
- algorithms: [pqn]
  traits: [python, one agent, discrete, screen]
  settings:
    algo: {lr: 2.5e-4}
- algorithms: [ppo, rec_ppo]
  traits: [python, one agent, discrete, screen]
  settings:
    num_envs: 8
    algo: {rollout_length: 128, lr: 2.5e-4, lr_decay: true, clip: 0.1, normalise_observations: false}

# With a core, a good policy can collapse late unless the rate falls.
- algorithms: [rec_sac, rec_masac]
  traits: [continuous]
  settings:
    algo: {lr_decay: true}

# A long episode gets a longer horizon. A short one gets no shorter: that would hide a reward at its end.
- algorithms: [ppo, sac, rec_sac, td3]
  traits: [python, one agent, vectors, long episodes]
  settings:
    algo: {gamma: 0.995}
- algorithms: [ppo]
  traits: [python, one agent, vectors, long episodes]
  settings:
    algo: {gae_lambda: 0.97}
# A second reward in the target carries credit sooner. It also adds the noise of an old action, which slows short tasks.
- algorithms: [sac, td3]
  traits: [python, one agent, vectors, long episodes]
  settings:
    algo: {n_step: 2, warmup_steps: 5000}

- algorithms: ["*ppo"]
  traits: [jax, team, discrete, long episodes]
  settings:
    net: {hidden: [128, 128]}
    algo: {rollout_length: 64, epochs: 2, lr: 1.5e-3, lr_decay: true}

# Once the team always succeeds, little but the entropy's bonus moves its policy.
- algorithms: [sable]
  traits: [team, short episodes]
  settings:
    algo: {entropy: 0.002}

# Small games on a grid, such as MinAtar's.
- algorithms: [ppo]
  traits: [jax, one agent, discrete, planes]
  settings:
    num_envs: 64
    net: {activation: relu}
    algo: {lr: 2e-3, lr_decay: true, entropy: 0.05}
- algorithms: [pqn]
  traits: [jax, one agent, discrete, planes]
  settings:
    steps: 10_000_000
    num_envs: 128
    net: {hidden: [128, 128]}
    algo: {epochs: 2, minibatches: 16}

# Bodies in JAX, such as Brax's. Their steps are cheap, so a learner takes more, and fewer updates for each.
- algorithms: [sac, td3]
  traits: [jax, one agent, vectors, body]
  settings:
    steps: 1_000_000
    num_envs: 64
    net: {hidden: [128, 128]}
    critic: {layer_norm: true}
    algo: {updates: 16, critic_lr: 1e-3, gamma: 0.997, tau: 0.02, warmup_steps: 8000, normalise_observations: true}
- algorithms: [sac]
  traits: [jax, one agent, vectors, body]
  settings:
    algo: {updates: 32, gamma: 0.995, alpha_lr: 1e-3, entropy_scale: 0.5}

# Self-play forgets how to punish bad moves, unless it keeps making them and meets its past selves.
- algorithms: ["*ppo"]
  traits: [jax, game]
  settings:
    num_envs: 128
    net: {hidden: [128, 128], activation: relu}
    algo: {rollout_length: 32, epochs: 2, lr: 2e-3, lr_decay: true, entropy: 0.2}
    selfplay: {pool: 8}
    eval: {episodes: 256}
# A board seldom hides anything, so the policy's randomness is only there to explore.
- algorithms: ["*ppo"]
  traits: [jax, game, planes]
  settings:
    eval: {greedy: true}

# A trial's answer depends on what came before it, and is a small part of its steps.
- algorithms: [supervised]
  traits: [trials]
  settings:
    net: {hidden: [], core: gru}
    algo: {target_mask: target_weight, lr: 5e-3}
    eval: {metric: accuracy, episodes: 256, absolute_episodes: 1024}

# An untrained critic's gradient is noise, which would undo a clone within a few updates.
- algorithms: ["*ppo", mat, sable]
  traits: [clone]
  settings:
    init: {critic_warmup: 20_000}
    algo: {lr: 1e-4, critic_lr: 2e-3}
- algorithms: ["*sac", td3]
  traits: [clone]
  settings:
    init: {critic_warmup: 5000}
    critic: {layer_norm: true}
    algo: {warmup_steps: 1000}
- algorithms: ["*sac"]
  traits: [clone]
  settings:
    algo: {initial_alpha: 0.05}

# Data leaves less to find by chance, and more to learn. Layer norm keeps values in bounds far from the data's actions.
- algorithms: [sac, td3]
  traits: [data, python, one agent, vectors]
  settings:
    critic: {layer_norm: true}
    algo: {warmup_steps: 500, updates: 16}
- algorithms: [sac]
  traits: [data, python, one agent, vectors]
  settings:
    algo: {initial_alpha: 0.1}
