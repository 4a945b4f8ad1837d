import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Rig, assert_close, game, toy, train

import shoal
from shoal.networks.low_rank import Factors
from shoal.ops import population, trees

SMALL = "net.hidden=[6,7] algo.population=8 algo.rank=2 algo.sigma=0.3"


def multiplied_out(perturbation):
    def full(each):
        return each.left.swapaxes(-1, -2) @ each.right if isinstance(each, Factors) else each

    return jax.tree.map(full, perturbation, is_leaf=lambda node: isinstance(node, Factors))


@pytest.mark.numeric
@pytest.mark.parametrize(
    "settings",
    [
        "",
        "net.core=gru net.core_size=5 algo.share_parameters=false",
        f"net.encoder={toy('Encoder')} net.layer_norm=true",
    ],
    ids=["plain", "core", "encoder"],
)
def test_members_play_and_the_centre_moves_as_if_each_had_its_own_weights(settings):
    sgd = "algo.optimiser=sgd algo.lr=0.1"
    rig = Rig("low_rank_es", toy("Match"), f"{SMALL} {sgd} env.actions=continuous {settings}")
    algorithm, (behaviour, episodes) = rig.algorithm, rig.collect()
    changes, centre = multiplied_out(behaviour.weights["perturbation"]), behaviour.weights["actor"].value
    whole = behaviour._replace(weights={"actor": jax.tree.map(jnp.add, centre, changes)})
    _, _, key = jax.jit(rig.cycle.ask)(rig.state)
    played = jax.jit(lambda: rig.collector.episodes(whole, key, algorithm.rollout).episodes)()
    assert_close(episodes.returns, played.returns, 1e-4)

    noise = np.asarray(jax.vmap(trees.flatten)(changes)) / 0.3
    np.testing.assert_allclose(noise[:4], -noise[4:])
    returns = np.asarray(episodes.returns)
    ranks = [((returns < each).sum() + ((returns == each).sum() - 1) / 2) / 7 - 0.5 for each in returns]
    estimate = sum(rank * each for rank, each in zip(ranks, noise, strict=True)) / (8 * 0.3)
    told, _ = jax.jit(algorithm.tell)(rig.learner, behaviour, episodes, rig.clock)
    assert estimate.any()
    assert_close(told.search.mean, trees.flatten(centre) + 0.1 * estimate)


def test_perturbations_have_that_rank_and_deviation_and_no_member_has_a_matrix():
    es = shoal.make_algorithm("low_rank_es", toy("Cue"), {"algo.rank": 3, "algo.sigma": 0.5, "algo.population": 16})
    key = jax.random.PRNGKey(0)
    members, _ = jax.jit(lambda: es.sample(es.init(es.init_weights(key), key).search, key))()
    change = np.asarray(multiplied_out(members["perturbation"])["hidden_1"]["kernel"])
    assert np.linalg.matrix_rank(change[0], tol=1e-3) == 3 and change.std() == pytest.approx(0.5, rel=0.05)
    assert sum(leaf.size for leaf in population.own(members)) < 16 * es.policy.network.size / 15


@pytest.mark.slow
def test_it_trains_in_self_play_and_a_large_population_is_not_taken_for_copies(tmp_path):
    train("low_rank_es", game("Hands"), f"{SMALL} selfplay.shared=true steps=100 devices=2", tmp_path / "game")
    wide = "net.hidden=[2048,2048] algo.population=8192 env.time_limit=1 eval.episodes=1 steps=1"  # Copies: 137 GB.
    assert train("low_rank_es", toy("Cue"), wide, tmp_path / "wide").metrics[-1]["step"] == 8192
