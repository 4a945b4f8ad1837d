# What particular environments need for a reason that no trait shows. These values lie over those of recipes.yaml.
# Names are matched as shell patterns, and later entries win.
# A team settles too soon on one way to fight. MPE's reference task, with as many actions, does worse with these values.
- algorithms: ["*ppo"]
  environments: ["smax/*"]
  settings:
    num_envs: 64
    algo: {epochs: 4, entropy: 0.03, gae_lambda: 0.9, lr_decay: true}
# Foraging is small enough for narrow tokens, which train faster.
- algorithms: [mat, sable]
  environments: ["lbf/*"]
  settings:
    net: {hidden: [32]}
# Its own reward is too rare to learn from, so a shaped one comes first.
- algorithms: ["*ppo"]
  environments: [jaxmarl/overcooked, jaxmarl/overcooked_v2]
  settings:
    steps: 5_000_000
    algo: {lr: 1e-3, lr_decay: true}
    schedule: {env.shaped_reward: [[0, 1], [2_000_000, 0]]}
# A population this small would refuse more elites on a task that it was not chosen for.
- algorithms: [erl_es]
  environments: ["gymnasium/Hopper-*", "gymnasium/Walker2d-*", "gymnasium/HalfCheetah-*", "gymnasium/Ant-*", "gymnasium/Humanoid*"]
  settings:
    steps: 400_000
    critic: {hidden: [128, 128]}
    algo: {population: 4, actor_episodes: 2, updates: 1024, n_step: 3, lr_decay: true}
# MPE's episodes only time out, and soon. With a longer horizon, values feed on their own guesses of the last state.
- algorithms: ["*ppo", mat, sable, dqn, r2d2, iql, vdn, qmix, pqn, pqn_vdn, "*sac", td3]
  environments: ["jaxmarl/MPE_*", "pettingzoo/mpe2.*"]
  settings:
    algo: {gamma: 0.9}
- algorithms: ["*sac", td3]
  environments: ["jaxmarl/MPE_*", "pettingzoo/mpe2.*"]
  settings:
    algo: {tau: 0.02}
# An episode's return depends far more on its start than on the policy.
- algorithms: [es, openes, ars, cma_es, sep_cma_es]
  environments: ["jaxmarl/MPE_*", "pettingzoo/mpe2.*"]
  settings:
    algo: {share_seeds: true, episodes: 4}
- algorithms: [es]
  environments: [gymnax/MemoryChain-bsuite]
  settings:
    algo: {episodes: 4}
# What these games show is scaled already.
- algorithms: ["*ppo"]
  environments:
    [pgx/tic_tac_toe, pgx/connect_four, pgx/othello, pgx/hex, "pgx/go_*", "pgx/*chess", "pgx/*shogi", pgx/backgammon, pgx/kuhn_poker, pgx/leduc_holdem]
  settings:
    algo: {normalise_observations: false}
# Backgammon hides nothing, though its board is a vector.
- algorithms: ["*ppo"]
  environments: [pgx/backgammon]
  settings:
    eval: {greedy: true}
# These are tiny, and their best play is a mixture, which past versions do not help to find.
- algorithms: ["*ppo"]
  environments: [pgx/kuhn_poker, pgx/leduc_holdem]
  settings:
    net: {hidden: [64, 64]}
    selfplay: {pool: 0}
- algorithms: ["*ppo", r2d2, es, openes, ars, sep_cma_es]
  environments: ["zebrafish/*"]
  settings:
    net: {encoder: "shoal.zebrafish:Retina", activation: relu}
    algo: {normalise_observations: false}
- algorithms: ["*ppo"]
  environments: ["zebrafish/*"]
  settings:
    steps: 6_000_000
    num_envs: 128
    algo: {rollout_length: 32, epochs: 2, lr: 2e-3, lr_decay: true, gamma: 0.97, gae_lambda: 0.85, entropy: 0.015}
- algorithms: [r2d2]
  environments: ["zebrafish/*"]
  settings:
    steps: 3_000_000
    num_envs: 64
    algo: {burn_in: 4, trace: 12, n_step: 3, gamma: 0.95, updates_per_step: 0.004, buffer_size: 200_000, warmup_steps: 20_000}
# A nursery comes first: small, thick with prey and forgiving. Without it the fish learns to lie still.
- algorithms: ["*ppo", r2d2]
  environments: [zebrafish/hunt, zebrafish/forage, zebrafish/patchy, zebrafish/shoal]
  settings:
    schedule:
      env.arena.size: [[0, 120], [2_000_000, 250]]
      env.prey.respawn: [[0, true], [2_000_000, false]]
      env.rewards.wall: [[0, -0.5], [2_000_000, -2]]
      env.rewards.energy: [[0, -5], [2_000_000, -10]]
- algorithms: ["*ppo", r2d2]
  environments: [zebrafish/forage, zebrafish/patchy]
  settings:
    schedule:
      env.predator.epochs: [[0, 20], [2_000_000, 5]]
- algorithms: ["*ppo", r2d2]
  environments: [zebrafish/patchy]
  settings:
    schedule:
      env.prey.count: [[0, 120], [2_000_000, 30]]
      env.prey.patches: [[0, []], [2_000_000, [[0, 60], [0, -60], [70, 0]]]]
