"""ERL with a genetic algorithm, and CEM-RL. ERL-ES is with the evolution strategies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Rig, assert_close, toy

import shoal
from shoal import ops
from shoal.ops import trees

KEY = jax.random.PRNGKey(0)
SMALL = "net.hidden=[6] env.actions=continuous algo.batch_size=8 algo.buffer_size=500 algo.updates=4"


def test_a_mutation_touches_a_tenth_of_the_weights_in_three_ways():
    changed = np.asarray(ops.GeneticAlgorithm(2, 1).mutated(KEY, jnp.full((4, 100_000), -1000.0), 0.1)).ravel()
    changed = changed[changed != -1000]
    redrawn, small = abs(changed) < 5, abs(changed + 1000) < 450
    assert len(changed) == pytest.approx(40_000, rel=0.02)
    assert (redrawn.mean(), changed[redrawn].std()) == pytest.approx((0.05, 1), rel=0.08)
    assert (small.mean(), changed[small].std()) == pytest.approx((0.9, 100), rel=0.02)
    assert changed[~small & ~redrawn].std() == pytest.approx(10_000, rel=0.08)


def test_the_elites_survive_and_the_rest_win_three_way_tournaments():
    strategy, fitness = ops.GeneticAlgorithm(5, 2, mutation_rate=0), jnp.array([1.0, jnp.nan, 4.0, 2.0, 3.0])
    state, members = strategy.init(KEY, jnp.zeros(1)), jnp.arange(5.0)[:, None]
    told = jax.vmap(lambda key: strategy.tell(key, state, members, fitness))(jax.random.split(KEY, 3000))
    assert (told.members[:, :2, 0] == jnp.array([2, 4])).all() and (told.mean == 2).all()
    shares = np.bincount(np.int32(told.members[:, 2:]).ravel(), minlength=5) / 9000
    np.testing.assert_allclose(shares, np.array([1, 0, 37, 7, 19]) / 64, atol=0.015)  # (k^3 - (k - 1)^3) / 4^3
    failed = strategy.tell(KEY, state, members, jnp.full(5, jnp.nan))
    assert failed.mean == 0 and failed.generation_counter == 0


@pytest.mark.numeric
@pytest.mark.parametrize("shared", ["true", "false"])
def test_the_actor_replaces_the_worst_member_and_only_matrices_mutate(shared):
    settings = f"algo.population=6 algo.episodes=1 algo.elites=2 algo.mutation_rate=0.5 algo.share_parameters={shared}"
    rig = Rig("erl_ga", toy("Match"), f"{SMALL} {settings}")
    algorithm, search = rig.algorithm, rig.learner.search
    players = jnp.arange(1.0, 8)[:, None] * jnp.ones_like(search.mean)

    def evolve(fitness, joins):
        generation = shoal.algorithms.Generation(players, jnp.array(fitness), None, {}, True, {})
        evolved, elite = jax.jit(algorithm.evolve)(search, generation, joins, KEY)
        actors = jax.vmap(algorithm.as_actor)(evolved.members)
        origin = np.asarray(actors["head"]["bias"]).reshape(6, -1)
        assert (origin == origin[:, :1]).all() and (evolved.members[:2] == origin[:2, :1]).all()
        touched = actors["hidden_0"]["kernel"][2:].reshape(4, -1) != origin[2:, :1]
        assert float(touched.mean()) == pytest.approx(0.5, abs=0.06)
        return origin[:, 0].tolist(), bool(elite[0]), float(evolved.mean[0])

    origins, elite, champion = evolve([3.0, 0, 5, 1, 2, 4, 9], True)
    assert (origins[:2], elite, champion) == ([7, 3], True, 7) and 2 not in origins
    origins, elite, champion = evolve([3.0, 0, 5, 1, 2, 4, 9], False)
    assert (origins[:2], elite, champion) == ([3, 6], False, 3) and 7 not in origins
    assert evolve([3.0, 0, 5, 1, 2, 4, -1], True)[1:] == (False, 3)


@pytest.mark.numeric
def test_the_actor_is_judged_on_the_same_episodes_as_the_members():
    starts = Rig("erl_ga", toy("Match"), f"{SMALL} algo.population=3 algo.episodes=3").collect()[0].starts
    assert starts.tolist() == [0, 1, 2] * 4


@pytest.mark.numeric
def test_a_generation_of_cem_rl_matches_a_plain_loop():
    floor = "algo.sigma=0.2 algo.sigma_final=0.1 algo.sigma_decay=0.5"
    rig = Rig("cem_rl", toy("Match"), f"{SMALL} {floor} algo.population=6 algo.warmup_generations=1 algo.lr=0.01")
    rig.iterate(2)
    algorithm, old, (behaviour, episodes) = rig.algorithm, rig.learner, rig.collect()
    new, metrics = jax.jit(algorithm.tell)(old, behaviour, episodes, rig.clock)

    assert len(set(episodes.returns.tolist())) == 6
    elites, weights = np.asarray(old.members)[np.argsort(-episodes.returns)[:3]], np.log(3.5) - np.log([1, 2, 3])
    mean = sum(weight * elite for weight, elite in zip(weights / weights.sum(), elites, strict=True))
    variance = weights / weights.sum() @ (elites - old.search.mean) ** 2 + (0.1 + 0.1 * 0.5**3) ** 2
    assert_close((new.search.mean, new.search.std**2), (mean, variance))

    draw_key, learning_key = jax.random.split(rig.clock.key)
    drawn = mean + np.sqrt(variance) * jax.random.normal(draw_key, old.members.shape)
    assert_close(new.members[3:], drawn[3:])
    learner, critics, target_critics = algorithm.learner(), old.agent.critics, old.agent.targets["critics"]
    learn = jax.jit(learner.learn)
    for index, key in enumerate(jax.random.split(learning_key, 3)):
        fresh = learner.init({"actor": algorithm.as_actor(drawn[index]), "critics": target_critics})
        agent, _ = learn({}, fresh._replace(critics=critics), new.replay, key, True)
        critics, target_critics = agent.critics, agent.targets["critics"]
        assert_close(new.members[index], trees.flatten(agent.actor.params), 1e-4)
        assert agent.actor.steps == 2 and abs(new.members[index] - drawn[index]).max() > 0.01
    assert_close(new.agent.critics, critics, 1e-4)
    assert metrics["critic_updates"].value == 2 * 3 * 4 and metrics["actor_loss"].count == 6


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("erl_ga", {"algo.elites": 9}, "no place for a mutant"),
        ("erl_ga", {"algo.mix": "compete"}, "replace the worst"),
        ("cem_rl", {"algo.learners": 11}, "more than algo.population"),
        ("cem_rl", {"algo.updates": 1}, "would take no step"),
        ("cem_rl", {"algo.exploration_noise": 0.1}, "only members play"),
        ("cem_rl", {"env.actions": "discrete"}, "cannot learn the discrete"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, settings, message):
    with pytest.raises(shoal.UsageError, match=message):
        shoal.make_algorithm(algorithm, toy("Match"), {"env.actions": "continuous"} | settings)
