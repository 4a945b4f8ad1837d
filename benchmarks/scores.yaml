# Each row has the arguments of `shoal train`.
# Unless it says otherwise, it trains 3 seeds and evaluates 128 episodes. Each group is a table in docs/scores.md.
# Each last policy is also evaluated with each line of arguments in `under`.
standard:
  cheetah_sac:
    train: sac gymnasium/HalfCheetah-v5 steps=25e4 eval.episodes=10
    compare: 8,593 at 300k (SimbaV2)
  hopper_sac:
    train: sac gymnasium/Hopper-v5 steps=25e4 eval.episodes=10
    compare: 2,160 at 300k (SimbaV2)
  hopper_ppo:
    train: ppo gymnasium/Hopper-v5 steps=1e6 eval.episodes=10 eval.greedy=true
    compare: 2,383 at 1M (CleanRL)
  ant_ppo:
    train: ppo brax/ant env.backend=spring steps=2e6 eval.episodes=32
  breakout_ppo:
    train: ppo gymnax/Breakout-MinAtar steps=5e6
    compare: 28 (gymnax)
  rware_ippo:
    train: ff_ippo rware/tiny-2ag steps=15e6
    compare: about 15 at 20M (Mava)
  overcooked_ippo:
    train: ff_ippo jaxmarl/overcooked steps=5e6 eval.episodes=32
  smax_5m_vs_6m:
    train: rec_mappo smax/5m_vs_6m steps=5e6 eval.greedy=true
    seeds: 1
  hopper_erl:
    train: erl_es gymnasium/Hopper-v5 steps=4e5 eval.episodes=10
  hopper_es:
    train: es gymnasium/Hopper-v5 steps=4e5 eval.episodes=10

# Tasks as a user would bring them, through factories. Recipes are chosen on these.
own:
  own_reacher:
    train: sac benchmarks/unseen.py:reacher steps=2e4 eval.episodes=10
    compare: -3.75 counts as solved
  own_faint:
    train: sac benchmarks/unseen.py:faint_pendulum steps=2e4 eval.episodes=10
    compare: random play earns about -1.2
  own_loud:
    train: ppo benchmarks/unseen.py:loud_double_pendulum steps=15e4 eval.episodes=10
    compare: 9,100,000 counts as solved
  own_lander_ppo:
    train: ppo benchmarks/unseen.py:lander steps=3e5 eval.episodes=10
    compare: 200 counts as solved
  own_lander_dqn:
    train: dqn benchmarks/unseen.py:lander steps=15e4 eval.episodes=10
    compare: the same
  own_car:
    train: dqn benchmarks/unseen.py:mountain_car steps=15e4 eval.episodes=10
    compare: -110 counts as solved
  own_car_sac:
    train: sac benchmarks/unseen.py:mountain_car env.continuous=true steps=3e4 eval.episodes=10
    compare: 90 counts as solved
  own_blind:
    train: rec_ppo benchmarks/unseen.py:blind_pole steps=2e5 eval.episodes=10
    compare: 500 is the best
  own_blind_rec_sac:
    train: rec_sac benchmarks/unseen.py:blind_pendulum steps=3e4 eval.episodes=32
    compare: about -150 with the velocity in view
  own_blind_sac:
    train: sac benchmarks/unseen.py:blind_pendulum steps=3e4 eval.episodes=32
    compare: the same, without memory
  own_asterix:
    train: ppo benchmarks/unseen.py:minatar steps=2e6
  own_reference:
    train: rec_ippo benchmarks/unseen.py:reference steps=5e5
  own_connect_four:
    train: ppo benchmarks/unseen.py:board steps=1e6 eval.episodes=256
    compare: connect four against random play, where a win pays 1 and a loss -1

# The same, for the bodies that the best learners report on after few steps.
bodies:
  body_cheetah:
    train: sac benchmarks/unseen.py:mujoco env.body=HalfCheetah steps=1e5 eval.episodes=10
    compare: 8,597 (XQC)
  body_hopper:
    train: sac benchmarks/unseen.py:mujoco env.body=Hopper steps=1e5 eval.episodes=10
    compare: 2,828 (XQC)
  body_walker:
    train: sac benchmarks/unseen.py:mujoco env.body=Walker2d steps=1e5 eval.episodes=10
    compare: 3,612 (XQC)
  body_humanoid:
    train: sac benchmarks/unseen.py:mujoco env.body=Humanoid steps=25e4 eval.episodes=10
    compare: 3,265 at 100k (XQC)
  body_walker_ppo:
    train: ppo benchmarks/unseen.py:mujoco env.body=Walker2d steps=1e6 eval.episodes=10
    compare: 2,288 (CleanRL)

# No setting may be chosen on these. Train them only when the recipes are settled, and publish what comes out.
set-aside:
  aside_ant:
    train: sac benchmarks/unseen.py:mujoco env.body=Ant steps=1e5 eval.episodes=10
  aside_bipedal:
    train: ppo benchmarks/unseen.py:bipedal_walker steps=5e5 eval.episodes=10
    compare: 300 counts as solved
  aside_freeway:
    train: pqn benchmarks/unseen.py:minatar env.game=Freeway steps=2e6 eval.episodes=16
  aside_othello:
    train: ppo benchmarks/unseen.py:board env.game=othello steps=1e6 eval.episodes=256
    compare: against random play, where a win pays 1 and a loss -1
  aside_taxi:
    train: dqn benchmarks/unseen.py:taxi steps=15e4 eval.episodes=32
    compare: the best play earns 7.93, as a mean over all starts

held-out:
  walker_sac:
    train: sac gymnasium/Walker2d-v5 steps=25e4 eval.episodes=10
    seeds: 1
  walker_ppo:
    train: ppo gymnasium/Walker2d-v5 steps=1e6 eval.episodes=10 eval.greedy=true
    seeds: 1
    compare: 2,288 at 1M (CleanRL)
  brax_cheetah_ppo:
    train: ppo brax/halfcheetah env.backend=spring steps=2e6 eval.episodes=32
    seeds: 1
  invaders_ppo:
    train: ppo gymnax/SpaceInvaders-MinAtar steps=5e6
    seeds: 1
    compare: 131 (gymnax)
  rware_4ag_ippo:
    train: ff_ippo rware/tiny-4ag steps=5e6
    seeds: 1
  overcooked_ring_ippo:
    train: ff_ippo jaxmarl/overcooked env.layout=coord_ring steps=5e6 eval.episodes=32
    seeds: 1
  lbf_large:
    train: rec_ippo lbf/10x10-3p-3f steps=5e5
    seeds: 1
    compare: 1 is the best

other:
  lbf_rec_ippo:
    train: rec_ippo lbf/2s-8x8-2p-2f-coop steps=1e6
    compare: 1 is the best
  lbf_rec_mappo:
    train: rec_mappo lbf/2s-8x8-2p-2f-coop steps=1e6
    compare: 1 (Mava)
  smax_3m:
    train: rec_mappo smax/3m steps=2e6 eval.greedy=true eval.episodes=512
  smax_2s3z:
    train: rec_ippo smax/2s3z steps=3e6 eval.greedy=true
    seeds: 1
    compare: about 0.9 (Mava, JaxMARL)
  spread_rec_mappo:
    train: rec_mappo jaxmarl/MPE_simple_spread_v3 steps=5e5
    compare: random discrete play earns -28
  spread_masac:
    train: masac jaxmarl/MPE_simple_spread_v3 steps=2.5e5
    compare: random continuous play earns -26.5
  pendulum_openes:
    train: openes gymnax/Pendulum-v1 steps=25e6
  pendulum_erl_2:
    train: erl_es gymnax/Pendulum-v1 algo.actors=2 steps=7e5 eval.every=5e4
  memory_staged:
    train: rec_ppo gymnax/MemoryChain-bsuite env.memory_length=50 steps=4e5 schedule.env.memory_length=[[0,5],[5e4,12],[1e5,25],[2e5,50]]
    compare: 1 is the best
  memory_long:
    train: rec_ppo gymnax/MemoryChain-bsuite env.memory_length=50 steps=4e5
    compare: the same, without stages
  deep_sea_rnd:
    train: examples/distillation.py:RND gymnax/DeepSea-bsuite preset=ppo env.size=16 steps=5e5
    compare: 0.99 is the best
  deep_sea_ppo:
    train: ppo gymnax/DeepSea-bsuite env.size=16 steps=5e5
    compare: the same, without curiosity

baselines:
  pole_dqn:
    train: dqn gymnax/CartPole-v1 steps=5e5
  pole_pqn:
    train: pqn gymnax/CartPole-v1 steps=5e5
  breakout_pqn:
    train: pqn gymnax/Breakout-MinAtar steps=1e7
  smax_iql:
    train: iql smax/3m steps=3e6
    seeds: 1
  smax_vdn:
    train: vdn smax/3m steps=3e6
  smax_qmix:
    train: qmix smax/3m steps=3e6
  smax_pqn_vdn:
    train: pqn_vdn smax/3m steps=3e6
  lbf_mat:
    train: mat lbf/2s-8x8-2p-2f-coop steps=2e6
  lbf_sable:
    train: sable lbf/2s-8x8-2p-2f-coop steps=2e6
  spread_hasac:
    train: hasac jaxmarl/MPE_simple_spread_v3 steps=2.5e5
  spread_rec_masac:
    train: rec_masac jaxmarl/MPE_simple_spread_v3 steps=2.5e5
  pendulum_erl_ga:
    train: erl_ga gymnax/Pendulum-v1 steps=3e5
  pendulum_cem_rl:
    train: cem_rl gymnax/Pendulum-v1 steps=3e5
  pendulum_es_short:
    train: es gymnax/Pendulum-v1 steps=3e5 algo.population=10 algo.share_seeds=true
    compare: the same steps, without gradients
  pendulum_low_rank:
    train: low_rank_es gymnax/Pendulum-v1 steps=15e6
  maze_map_elites:
    train: map_elites examples/maze.py:Maze algo.descriptors=[x,y] algo.ranges=[[-1,1],[-1,1]] algo.lowest_fitness=-2.1 steps=4e6 eval.episodes=1
    compare: 0 is the best
  maze_es:
    train: es examples/maze.py:Maze steps=4e6 eval.episodes=1
    compare: the dead end pays -0.56

zebrafish:
  fish_hunt:
    train: rec_ppo zebrafish/hunt
    under: [env.exact=true, --checkpoint 0]
  fish_r2d2:
    train: r2d2 zebrafish/hunt
    seeds: 1
  fish_forage:
    train: rec_ppo zebrafish/forage
    seeds: 1
    under: [env.eyes.red=true, env.eyes.red=false, env.predator.visible=false]

suites:
  atari_pong:
    train: dqn atari/Pong steps=8e5 eval.episodes=16
    seeds: 1
    compare: random play scores -20.7, and the best is 21
  bits_dqn:
    train: dqn examples/bit_flip.py:BitFlip
  bits_dqn_plain:
    train: dqn examples/bit_flip.py:BitFlip algo.hindsight=0
  point_maze_sac:
    train: sac gymnasium/PointMaze_UMaze-v3 steps=3e4 eval.episodes=64
  pendulum_varied:
    train: ppo brax/inverted_double_pendulum env.backend=spring env.randomise=examples/random_physics.py:varied
    under: [env.randomise=examples/random_physics.py:heavy, env.randomise=examples/random_physics.py:unmet]
  pendulum_nominal:
    train: ppo brax/inverted_double_pendulum env.backend=spring
    under: [env.randomise=examples/random_physics.py:heavy, env.randomise=examples/random_physics.py:unmet]
  craftax_ppo:
    train: ppo craftax/Craftax-Classic-Symbolic-v1
    compare: Craftax's own PPO scores 5.83
