import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Rig, toy

import shoal
from shoal import ops
from shoal.ops import ranking, trees
from shoal.training.playing.evaluation import Evaluator
from shoal.training.programs.compiling import Program

NAN = float("nan")
SMALL = "net.hidden=[4] algo.population=8"
ERL = (
    f"{SMALL} algo.elites=3 algo.actors=2 algo.updates=4 algo.batch_size=8 algo.buffer_size=4000 "
    "algo.warmup_generations=1"
)


def ladder(elites):
    weights = np.log(elites + 0.5) - np.log(np.arange(1, elites + 1))
    return weights / weights.sum()


def test_elite_weights_with_failures_and_ties():
    first, second, third = ladder(3)
    cases = [
        ([1, NAN, 5, 3, 2, np.inf], [0, 0, first, second, third, 0]),
        ([7, 2, 2, 2, 0], [first, *[(second + third) / 3] * 3, 0]),
        ([NAN, -9, NAN, NAN], [0, 1, 0, 0]),
        ([NAN] * 4, [0] * 4),
    ]
    for fitness, weights in cases:
        np.testing.assert_allclose(ranking.elite_weights(jnp.float32(fitness), 3), weights, atol=1e-6)


def test_guests_that_are_always_elites_are_ranked_with_the_best_members():
    first, second, third = ladder(3)
    weights = ranking.elite_weights_with(jnp.float32([4, 9, 4, 1]), jnp.float32([-5, NAN]), 3)
    np.testing.assert_allclose(weights, [second / 2, first, second / 2, 0, third, 0], atol=1e-6)


@pytest.mark.parametrize("name", ["canonical", "openes", "ars", "cma_es", "sep_cma_es"])
def test_each_strategy_climbs_a_bowl_despite_failures(name):
    population, peak = 16, jnp.array([1.0, -0.5, 0.3])

    def sigma(generation):
        return 0.02 + 0.08 * 0.99**generation

    strategy = {
        "canonical": lambda: ops.CanonicalES(population, 4, sigma),
        "openes": lambda: ops.OpenES(population, 3, sigma, optax.adam(0.02), mirrored=False),
        "ars": lambda: ops.ARS(population, 3, 4, sigma, optax.adam(0.02)),
        "cma_es": lambda: ops.CMAES(population, 3, 0.1),
        "sep_cma_es": lambda: ops.CMAES(population, 3, 0.1, diagonal=True),
    }[name]

    def generation(state, key):
        population, state = strategy().ask(key, state)
        fitness = (-((population - peak) ** 2).sum(1)).at[jax.random.randint(key, (), 0, 16)].set(NAN)
        return strategy().tell(key, state, population, fitness), None

    def search(key):
        start = strategy().init(key, jnp.zeros(3))
        return jax.lax.scan(generation, start, jax.random.split(key, 80 if "cma" in name else 300))[0]

    state = Program(search)(jax.random.PRNGKey(0))
    np.testing.assert_allclose(state.mean, peak, atol=0.15)
    if "cma" not in name:
        assert state.std == pytest.approx(0.02 + 0.08 * 0.99**299, rel=1e-3)


@pytest.mark.numeric
def test_a_generation_follows_the_equation_and_counts_only_real_steps():
    settings = "env.length=2 env.other=7 algo.episodes=3 algo.share_seeds=false algo.normalise_observations=true"
    rig = Rig("es", toy("Counter"), f"{SMALL} algo.elites=8 {settings}")
    (behaviour, episodes), centre = rig.collect(), rig.learner.search.mean
    report = rig.iterate()
    assert set(episodes.lengths.tolist()) == {2, 7}
    assert report.steps == episodes.lengths.sum() == rig.learner.statistics["statistics"].count
    times = np.concatenate([np.arange(length) for length in episodes.lengths])
    assert rig.learner.statistics["statistics"].variance[0] == pytest.approx(times.var(), rel=1e-4)

    fitness = np.reshape(episodes.returns, (8, 3)).mean(1)
    assert report.metrics["fitness_max"].total == pytest.approx(fitness.max()), "the raw return, not a rank"
    weights = np.array([ladder(8)[np.sort(fitness)[::-1] == own].mean() for own in fitness])
    members = jax.vmap(trees.flatten)(behaviour.weights["actor"])
    np.testing.assert_allclose(rig.learner.search.mean, centre + weights @ (members - centre), atol=1e-5)


@pytest.mark.numeric
def test_shared_seeds_are_new_in_each_generation_and_frozen_statistics_stay():
    settings = (
        "env.continuous=true algo.normalise_observations=true algo.freeze_statistics=true "
        "algo.warmup_steps=40 algo.episodes=2 algo.share_seeds=true"
    )
    rig, draws = Rig("openes", toy("Counter"), f"{SMALL} {settings}"), []
    centre = rig.learner.search.mean
    for generation in range(2):
        draws.append(np.reshape(rig.collect()[1].moments.mean[:, 1], (8, 2)))
        rig.iterate()
        assert rig.learner.statistics["statistics"].count == 48
        assert (rig.learner.search.mean == centre).all() == (generation == 0)
    later = np.reshape(rig.collect()[1].moments.mean[:, 1], (8, 2))
    assert len(np.unique(draws[0])) == 16, "the warm-up shares none"
    assert (later == later[0]).all() and len(np.unique([draws[1], later])) == 4


@pytest.mark.numeric
@pytest.mark.parametrize("algorithm", ["openes", "sep_cma_es"])
def test_a_plateau_shrinks_neither_sigma_nor_the_network(algorithm):
    rig = Rig(algorithm, toy("Constant"), "net.hidden=[16] algo.population=32")
    size = np.linalg.norm(rig.learner.search.mean)
    rig.iterate(50)
    assert rig.learner.search.std > 0.03 and np.linalg.norm(rig.learner.search.mean) > 0.99 * size


@pytest.mark.numeric
@pytest.mark.parametrize("algorithm", ["es", "cma_es"])
def test_a_generation_with_no_finite_fitness_changes_nothing(algorithm):
    rig = Rig(algorithm, toy("Cliff"), f"{SMALL} env.edge=-2 algo.normalise_observations=true")
    before = rig.learner
    report = rig.iterate()
    jax.tree.map(np.testing.assert_array_equal, before, rig.learner)
    assert report.metrics["fitness_max"] == (0, 0) and report.steps == 8


@pytest.mark.numeric
def test_a_failed_episode_reaches_neither_replay_nor_statistics():
    rig = Rig("erl_es", toy("Cliff"), f"{ERL} algo.normalise_observations=true")
    sound = int(rig.collect()[1].finite.sum())
    rig.iterate()
    assert 0 < sound < 10
    assert rig.learner.replay.size == rig.learner.statistics["statistics"].count == 4 * sound
    rig.iterate(3)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(rig.learner))


@pytest.mark.numeric
@pytest.mark.parametrize("mix", ["always", "compete"])
def test_actors_join_with_the_weights_that_earned_their_fitness(mix):
    settings = f"env.edge=2 algo.mix={mix} algo.exploration_noise=0 algo.actor_episodes=2 algo.lr=0.05 algo.sigma=0.3"
    rig = Rig("erl_es", toy("Cliff"), f"{ERL} {settings}")
    warm_up = rig.iterate()
    assert warm_up.metrics["actor_elite_rate"] == (0, 0) and warm_up.metrics["rl:0/critic_updates"].value == 0
    assert warm_up.steps == rig.learner.replay.size == 4 * (8 + 2 * 2)
    rig.iterate()
    policies, centre, (behaviour, episodes) = (
        rig.algorithm.policies(rig.learner),
        rig.learner.search.mean,
        rig.collect(),
    )
    report, evaluator = rig.iterate(), Evaluator(rig.collector, greedy=True)
    replayed = [evaluator.scores(policies[name], np.zeros(1))["return"][0] for name in ("rl:0", "rl:1")]
    np.testing.assert_allclose([report.metrics[f"rl:{index}/return"].total for index in range(2)], replayed, rtol=1e-5)

    actors = jax.tree.map(lambda *leaves: jnp.stack(leaves), policies["rl:0"]["actor"], policies["rl:1"]["actor"])
    everyone = np.concatenate(
        [jax.vmap(trees.flatten)(behaviour.weights["actor"])[:8], jax.vmap(trees.flatten)(actors)]
    )
    fitness = np.append(episodes.returns[:8], replayed)
    elites = np.argsort(-fitness)[:3] if mix == "compete" else np.array([fitness[:8].argmax(), 8, 9])
    expected = centre + ladder(3) @ (everyone[elites[np.argsort(-fitness[elites])]] - centre)
    np.testing.assert_allclose(rig.learner.search.mean, expected, atol=1e-5)


@pytest.mark.numeric
def test_one_learners_huge_gradient_leaves_the_others_steps_unchanged():
    rig = Rig("erl_es", toy("Counter"), f"{ERL} env.continuous=true algo.max_grad_norm=0.01")
    rig.iterate()
    start, outcomes = rig.state, []
    for scale in (1.0, 1e4):
        critics = start.algorithm.agents.critics
        critics = critics._replace(
            params=jax.tree.map(lambda leaf, scale=scale: leaf.at[0].multiply(scale), critics.params)
        )
        rig.state = start._replace(
            algorithm=start.algorithm._replace(agents=start.algorithm.agents._replace(critics=critics))
        )
        rig.iterate()
        outcomes.append(trees.take(rig.learner.agents, 1))
    assert outcomes[0].critics.steps == 4
    jax.tree.map(np.testing.assert_array_equal, *outcomes)


@pytest.mark.numeric
def test_actors_start_at_the_centre_and_critics_apart():
    rig = Rig("erl_es", toy("Counter"), f"{ERL} env.continuous=true")
    policies = rig.algorithm.policies(rig.learner)
    for name in ("rl:0", "rl:1"):
        jax.tree.map(np.testing.assert_array_equal, policies[name]["actor"], policies["centre"]["actor"])
    first, second = (policies[name]["critics"][0]["head"]["kernel"] for name in ("rl:0", "rl:1"))
    assert not np.allclose(first, second)


def adamw_first_step(start, gradient, rate, decay):
    return start - rate * (gradient / (abs(gradient) + 1e-8) + decay * start)


@pytest.mark.numeric
@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
@pytest.mark.parametrize("name", ["openes", "ars"])
def test_a_gradient_strategy_follows_its_equation(name, optimiser):
    settings = f"{SMALL} env.edge=9 algo.sigma=0.2 algo.lr=0.03 algo.optimiser={optimiser}"
    rig = Rig(name, toy("Cliff"), settings + " algo.elites=2" * (name == "ars"))
    (behaviour, episodes), centre = rig.collect(), np.asarray(rig.learner.search.mean)
    noise = (jax.vmap(trees.flatten)(behaviour.weights["actor"]) - centre) / 0.2
    fitness = np.asarray(episodes.returns)
    assert len(set(fitness)) == 8
    if name == "openes":  # Salimans et al. 2017, algorithm 1, with ranks from -0.5 to 0.5.
        ascent = sum((rank / 7 - 0.5) * noise[member] for rank, member in enumerate(fitness.argsort())) / (8 * 0.2)
    else:  # Mania et al. 2018, algorithm 2.
        best = np.argsort(-np.maximum(fitness[:4], fitness[4:]))[:2]
        deviation = np.std([fitness[best], fitness[best + 4]])
        ascent = sum((fitness[k] - fitness[k + 4]) * noise[k] for k in best) / (2 * deviation)
    rig.iterate()
    expected = centre + 0.03 * ascent if optimiser == "sgd" else adamw_first_step(centre, -ascent, 0.03, 0.005)
    np.testing.assert_allclose(rig.learner.search.mean, expected, atol=1e-4)


@pytest.mark.numeric
@pytest.mark.parametrize("share", [0.0, 0.25, 1.0])
def test_erls_actors_move_toward_their_mean_before_they_learn(share):
    settings = (
        f"env.continuous=true net.hidden=[3] algo.population=4 algo.elites=2 algo.actors=2 algo.actor_averaging={share}"
    )
    rig = Rig("erl_es", toy("Constant"), f"{settings} algo.updates=1 algo.buffer_size=100")
    agents = rig.learner.agents
    apart = jax.tree.map(lambda each: jnp.stack([0 * each[0], 0 * each[1] + 8]), agents.actor.params)
    rig.state = rig.state._replace(
        algorithm=rig.learner._replace(agents=agents._replace(actor=agents.actor._replace(params=apart)))
    )
    rig.iterate()  # Still the warm-up, so nothing else moves them.
    assert rig.learner.agents.actor.params["head"]["bias"].ravel().tolist() == [4 * share, 8 - 4 * share]


@pytest.mark.parametrize(("population", "actors", "elites"), [(16, 1, 4), (16, 4, 5), (4, 2, 3), (2, 2, 2)])
def test_the_default_elites_leave_a_place_for_a_member(population, actors, elites):
    settings = {"algo.population": population, "algo.actors": actors}
    assert shoal.make_algorithm("erl_es", "gymnax/Pendulum-v1", settings).settings.elites == elites
