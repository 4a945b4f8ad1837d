from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close

import shoal
from shoal import ops
from shoal.ops import parallel


def plain_steps(method, gradients, rate=0.1, epsilon=0.2, decay=0.3):
    """Kingma and Ba 2015; Loshchilov and Hutter 2019; Liu et al. 2020, with the threshold of their code."""
    weights, first, second = np.ones(2), 0, 0
    for t, gradient in enumerate(gradients, 1):
        gradient = gradient * min(1, 2 / np.linalg.norm(gradient))
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        mean = first / (1 - 0.9**t)
        adam = mean / (np.sqrt(second / (1 - 0.999**t)) + epsilon)
        rho = 1999 - 2 * t * 0.999**t / (1 - 0.999**t)
        radam = adam * np.sqrt((rho - 4) * (rho - 2) * 1999 / (1995 * 1997 * rho)) if rho >= 5 else mean
        weights = (
            weights - rate * {"sgd": gradient, "adam": adam, "adamw": adam + decay * weights, "radam": radam}[method]
        )
    return weights


@pytest.mark.parametrize("method", ["adam", "adamw", "radam", "sgd"])
def test_an_optimiser_follows_its_equations_on_the_clipped_gradient(method):
    gradients = np.random.default_rng(0).normal(0, 2, (8, 2))
    optimiser = ops.Optimiser(0.1, method, max_grad_norm=2.0, epsilon=0.2, weight_decay=0.3)
    state, step = optimiser.init(jnp.ones(2)), jax.jit(optimiser.step)
    for gradient in gradients:
        state = step(state, jnp.float32(gradient))
    assert state.steps == 8
    assert_close(state.params, plain_steps(method, gradients), 1e-4)


@pytest.mark.parametrize(("limit", "gradient"), [(np.inf, 3.0), (1.0, 0.0)])
def test_a_clip_that_is_not_reached_changes_nothing(limit, gradient):
    optimiser = ops.Optimiser(1.0, "sgd", limit)
    assert optimiser.step(optimiser.init(jnp.zeros(1)), jnp.array([gradient])).params == -gradient


def normalised(rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate))


def test_separate_agents_share_no_norm_even_in_a_users_optimiser():
    optimiser = ops.Optimiser(1.0, normalised, separate=True)
    state = optimiser.step(optimiser.init(jnp.zeros((2, 2))), jnp.array([[300.0, 400.0], [0.1, 0.0]]))
    assert_close(state.params, np.array([[-0.6, -0.8], [-0.1, 0.0]]))


@pytest.mark.parametrize(
    ("method", "message"),
    [("adamm", "Did you mean 'adam"), ("math:sqrt", "optax transformation"), ("optax:lbfgs", "needs only gradients")],
)
def test_a_bad_optimiser_is_named(method, message):
    with pytest.raises(shoal.UsageError, match=message):
        optimiser = ops.Optimiser(0.1, method)
        optimiser.step(optimiser.init(jnp.zeros(1)), jnp.ones(1))


def test_each_of_several_seeds_takes_its_own_number_of_updates():
    def count_up(count):
        return ops.repeat_updates(lambda index, total: (total + 1, {"index": index}), count, jnp.float32(0))

    totals, metrics = jax.vmap(count_up)(jnp.array([0, 2, 5]))
    assert totals.tolist() == metrics["index"].count.tolist() == [0, 2, 5]
    assert metrics["index"].total.tolist() == [0, 1, 10]


def test_so_does_each_of_several_learners_within_a_seed():
    def learners(count):
        return jax.vmap(lambda start: ops.repeat_updates(lambda _, total: (total + 1, {}), count, start)[0])(
            jnp.array([0, 10])
        )

    assert jax.vmap(learners)(jnp.array([1, 3])).tolist() == [[1, 11], [3, 13]]


class Agent(NamedTuple):
    critics: ops.TrainState
    actor: jax.Array
    actors_own: jax.Array


def two_devices(update_actor, side_by_side, ready=True):
    """Each critic update is c <- c/2 + a + 1. Gives both devices' agents and metrics, after 6 of them."""

    def update_critics(agent, batch, noise):
        critics = ops.TrainState(agent.critics.params / 2 + agent.actor + 1, (), agent.critics.steps + 1)
        return agent._replace(critics=critics), {"critic": critics.params}

    class Replay:
        def sample(self, key, shape):
            return jnp.zeros(shape)

        def take(self, indices):
            return shoal.Transition(*[indices] * 6)

    def learn(agent):
        with parallel.replicated():
            options = {"updates": 6, "batch_size": 1, "actor_delay": 3, "actor_steps": 2, "side_by_side": side_by_side}
            learnt = ops.delayed_updates(
                update_critics, update_actor, agent, Replay(), jnp.uint32([0, 0]), ready=ready, **options
            )
        return jax.tree.map(lambda leaf: leaf[None], learnt)

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], (parallel.AXIS,))
    split = jax.shard_map(learn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(parallel.AXIS), check_vma=False)
    return jax.jit(split)(Agent(ops.TrainState(jnp.float32(8), (), jnp.int32(0)), jnp.float32(1), jnp.int32(0)))


def follow(agent, batch, noise):
    return agent._replace(actor=agent.actor - agent.critics.params / 4, actors_own=agent.actors_own + 1), {"actor": 1.0}


@pytest.mark.parametrize("side_by_side", [False, True])
def test_side_by_side_the_actor_and_the_critics_each_meet_the_others_weights_from_before_the_turn(side_by_side):
    critic, actor, seen = 8, 1, []
    for _ in range(2):
        before = critic
        for _ in range(3):
            seen.append(critic := critic / 2 + actor + 1)
        actor -= 2 * (before if side_by_side else critic) / 4
    agent, metrics = two_devices(follow, side_by_side)
    assert agent.critics.params.tolist() == [critic] * 2 and agent.actor.tolist() == [actor] * 2
    assert agent.critics.steps.tolist() == [6, 6] and agent.actors_own.tolist() == [4, 4]
    assert np.array(metrics["critic"]).tolist() == [[sum(seen)] * 2, [6, 6]] and metrics["actor"].count[1] == 4
    assert two_devices(follow, side_by_side, ready=False)[0].actor.tolist() == [1, 1]


def test_updates_that_change_the_same_array_stay_in_order():
    def meddle(agent, batch, noise):
        return agent._replace(critics=agent.critics._replace(params=-agent.critics.params)), {}

    assert_close(two_devices(meddle, True), two_devices(meddle, False))
