"""The forms that an accelerator takes, run here beside a CPU's."""

import re

import jax
import jax.numpy as jnp
import pytest
from families import FAMILIES
from support import Rig, assert_close, exhaustive

import shoal
from shoal.ops import kernels, precision

EVEN = "algo.updates=4 algo.actor_delay=2"


def rig(family, settings=""):
    algorithm, env, usual = FAMILIES[family]
    return Rig(algorithm, env, f"{usual.replace('algo.updates=3', '')} {settings}")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), [("ppo", ""), ("sac", EVEN), exhaustive("td3", EVEN)])
def test_both_paths_learn_the_same(family, settings, monkeypatch):
    outcomes = []
    for on_cpu in (True, False):
        monkeypatch.setattr(kernels, "on_cpu", lambda on_cpu=on_cpu: on_cpu)
        trained = rig(family, settings)
        report = trained.iterate(8)
        outcomes.append((trained.algorithm.policies(trained.learner), report.metrics))
    assert_close(*outcomes, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings", "decisions"), [("ppo", "", 1), ("sac", EVEN, 1)])
def test_an_accelerator_waits_for_its_host_once_in_an_iteration(family, settings, decisions, monkeypatch):
    """PPO asks whether any episode was truncated, and SAC whether its warm-up is over."""
    monkeypatch.setattr(kernels, "on_cpu", lambda: False)
    trained = rig(family, settings)
    text = jax.jit(trained.cycle.__call__).lower(trained.shapes).compile().as_text()
    loops = re.findall(r" while\(.*", text)
    assert " conditional(" not in text and sum("known_trip_count" not in loop for loop in loops) <= decisions


@pytest.mark.parametrize("algorithm", ["rec_ppo", "mat"])
def test_bfloat16_reaches_a_networks_products_and_gradients_and_nothing_else(algorithm, monkeypatch):
    built = shoal.make_algorithm(algorithm, "gymnax/CartPole-v1")
    weights = jax.eval_shape(built.init_weights, jax.random.PRNGKey(0))
    seen = shoal.TimeStep(jnp.ones((1, 4)), action_mask=jnp.ones((1, 2), bool))

    def products(function, *arguments):
        with precision.of_products("bfloat16"):
            text = jax.jit(lambda *each: function(*each)).lower(*arguments).as_text()
        return {"bf16" in line for line in text.splitlines() if "dot_general" in line}

    def log_prob(weights):
        extras = built.policy.act(weights, built.policy.initial_carry(), seen, jnp.uint32([0, 0]), shoal.Control())[2]
        return extras["log_prob"].sum()

    gradient = shoal.ops.grad(log_prob)
    assert products(gradient, weights) == {False}
    monkeypatch.setattr(kernels, "on_cpu", lambda: False)
    assert products(gradient, weights) == {True}
    assert products(jnp.matmul, jnp.eye(2), jnp.eye(2)) == {False}
