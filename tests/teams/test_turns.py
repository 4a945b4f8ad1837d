import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TESTS, Rig, exhaustive, game, train

import shoal
from shoal import ops
from shoal.ops import trees

ONE_TEAM = "teams.both.agents=[0,1] net.hidden=[8] num_envs=4 algo.rollout_length=6"


def test_advantages_over_a_players_own_turns_equal_those_of_a_game_made_of_only_them():
    rng, turns = np.random.default_rng(0), [0, 1, 4, 6]
    reward, value = rng.normal(size=(2, 9))
    acting, over = np.isin(np.arange(10), turns), np.arange(9) == 8
    columns = (each[:, None, None] for each in (reward, value, np.roll(value, -1)))
    found = ops.gae(*columns, over[:, None], over[:, None], 0.9, 0.7, acting[1:, None, None]).ravel()

    own_rewards, own_values, later = np.add.reduceat(reward, turns), [*value[turns], 0], 0
    for turn in reversed(range(4)):
        later = own_rewards[turn] + 0.9 * own_values[turn + 1] - own_values[turn] + 0.9 * 0.7 * later
        assert found[turns[turn]] == pytest.approx(later, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("core", ["lstm", "flax.linen:GRUCell"])
def test_a_waiting_player_takes_in_nothing_and_training_replays_it_so(core):
    rig = Rig("rec_mappo", game("Trap"), f"{ONE_TEAM} env.rounds=2 net.core={core} algo.share_parameters=false")
    behaviour, steps = rig.collect()

    @jax.jit
    def logits(observation):
        before = steps.before._replace(observation=observation)
        heads = rig.algorithm.policy.forward(behaviour.weights, before, trees.take(steps.carry, 0), steps.first).heads
        return heads["head"][np.arange(6), :, np.arange(6) % 2]

    seen, acting = steps.before.observation, steps.before.acting[..., None]
    np.testing.assert_allclose(logits(seen), steps.extras["logits"][np.arange(6), :, np.arange(6) % 2], atol=1e-6)
    np.testing.assert_array_equal(logits(jnp.where(acting, seen, 9)), logits(seen))
    assert (logits(seen.at[0].add(1))[2] != logits(seen)[2]).all(), "its own last turn is remembered"


@pytest.mark.slow
def test_the_actions_of_those_who_wait_do_not_move_the_actor():
    rig = Rig("ff_ippo", game("Trap"), ONE_TEAM)
    behaviour, steps = rig.collect()
    learn = jax.jit(lambda steps: rig.algorithm.tell(rig.learner, behaviour, steps, rig.clock)[0].actor.params)
    waiting = ~steps.before.acting
    extras = steps.extras | {"sample": steps.extras["sample"] ^ waiting, "log_prob": steps.extras["log_prob"] - waiting}
    jax.tree.map(np.testing.assert_array_equal, learn(steps), learn(steps._replace(extras=extras)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", "steps=2e4 algo.gamma=0.01"),
        exhaustive("rec_ppo", "steps=2e4 algo.rollout_length=7"),
        ("es", "steps=2e3"),
    ],
)
def test_the_player_who_did_not_move_last_learns_of_its_loss(algorithm, settings, tmp_path):
    scripted = f"teams.second.policy={game('one')} eval.every=1e6 eval.episodes=64"
    assert train(algorithm, game("Trap"), f"{settings} {scripted}", tmp_path).summary["final"]["return"] > -0.1


def test_an_algorithm_that_knows_no_turns_is_refused_unless_waiting_is_a_move():
    with pytest.raises(shoal.UsageError, match=r"take turns.*These algorithms can: rec_ippo"):
        shoal.make_algorithm("r2d2", game("Trap"))
    assert not shoal.make_algorithm("r2d2", "jaxmarl/hanabi").spec.turns


@pytest.mark.slow
def test_in_hanabi_the_one_to_move_is_the_one_who_cannot_pass():
    env = shoal.make_env("jaxmarl/hanabi", num_agents=3)
    state, timestep = jax.jit(env.reset)(jax.random.PRNGKey(1))
    step = jax.jit(env.step)
    for _ in range(4):
        assert timestep.acting.sum() == 1 and (timestep.acting == ~timestep.action_mask[:, -1]).all()
        state, timestep = step(state, timestep.action_mask.argmax(-1), jax.random.PRNGKey(0))


@pytest.mark.slow
def test_in_poker_the_other_players_card_changes_nothing_that_one_sees():
    env = shoal.make_env("pgx/kuhn_poker")
    key = jax.random.PRNGKey(0)
    game, players = jax.jit(env.inner.reset)(key)[0]
    other = game._cards.at[players[0]].set(3 - game._cards.sum())
    views = [
        jax.jit(env.inner.step)((each, players), jnp.ones(2, int), key)[1]
        for each in (game, game.replace(_cards=other))
    ]
    np.testing.assert_array_equal(views[0].observation[1], views[1].observation[1])
    assert (views[0].observation[0] != views[1].observation[0]).any()


@pytest.fixture(scope="module")
def perfect():
    return lambda name: shoal.settings.load_code(f"{TESTS.parent / 'examples/perfect_players.py'}:{name}")


def test_the_judge_of_poker_knows_the_published_values(perfect):
    uniform = np.full((2, 3), 0.5)
    first, second = np.array([[0, 0, 0], [0, 1 / 3, 1]]), np.array([[1 / 3, 0, 1], [0, 1 / 3, 1]])
    assert perfect("exploitability")(uniform, uniform) == pytest.approx(11 / 24)
    assert perfect("exploitability")(first, second) == pytest.approx(0)
    assert perfect("first_players_gain")(first, second) == pytest.approx(-1 / 18)


@pytest.mark.slow
def test_tic_tac_toe_gives_the_known_results_of_random_and_of_perfect_play(perfect, tmp_path):
    run = train(
        "ppo", "pgx/tic_tac_toe", "steps=1 algo.lr=1e-12 eval.episodes=2 eval.greedy=false", tmp_path / "run"
    ).path
    returns = np.reshape(shoal.evaluate(run, episodes=6000)["returns"], (-1, 2))
    assert (returns > 0).mean(0) == pytest.approx([0.585, 0.288], abs=0.03)
    assert max(shoal.evaluate(run, {"eval.opponent": perfect("minimax")}, episodes=500)["returns"]) == 0
