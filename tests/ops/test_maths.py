import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import shoal
from shoal import ops
from shoal.contracts.spaces import ArraySpec
from shoal.ops import normalisation, returns
from shoal.ops.distributions import Categorical, TanhNormal


def test_advantages_match_their_definition_as_a_sum():
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 7, 5, 3))
    terminated = rng.random((7, 5)) < 0.2
    done = terminated | (rng.random((7, 5)) < 0.2)
    expected = np.zeros_like(reward)
    for start, env in np.ndindex(7, 5):
        for t in range(start, 7):
            delta = reward[t, env] + 0.9 * next_value[t, env] * (not terminated[t, env]) - value[t, env]
            expected[start, env] += (0.9 * 0.8) ** (t - start) * delta
            if done[t, env]:
                break
    np.testing.assert_allclose(returns.gae(reward, value, next_value, terminated, done, 0.9, 0.8), expected, atol=1e-5)


def test_the_last_step_of_a_rollout_gets_its_advantage():
    reward, never = jnp.zeros((3, 1, 1)).at[-1].set(1), jnp.zeros((3, 1), bool)
    advantage = returns.gae(reward, 0 * reward, 0 * reward, never, never, 0.5, 1.0)
    assert advantage.ravel().tolist() == [0.25, 0.5, 1.0]


def test_next_values_are_evaluated_after_each_truncation_and_at_the_end():
    values = jnp.arange(8.0).reshape(4, 2)
    truncated = jnp.array([[True, False], [True, False], [False, False], [False, True]])
    found = returns.next_values(values, truncated, lambda index: 100 + values[index])
    assert found.tolist() == [[100, 3], [102, 5], [6, 7], [106, 107]]


def test_a_masked_choice_is_never_made_and_has_no_entropy():
    distribution = Categorical(jnp.tile(jnp.log(jnp.array([1.0, 3.0, 1e9])), (4000, 1)), jnp.array([True, True, False]))
    assert np.bincount(distribution.sample(jax.random.PRNGKey(0)), minlength=3) / 4000 == pytest.approx(
        [0.25, 0.75, 0], abs=0.02
    )
    assert distribution.mode()[0] == 1
    assert distribution.entropy()[0] == pytest.approx(stats.entropy([0.25, 0.75]), rel=1e-5)
    assert distribution.log_prob(jnp.zeros(4000, int))[0] == pytest.approx(np.log(0.25), rel=1e-5)


def test_tanh_normal_matches_the_change_of_variables():
    def density(action):
        return stats.norm.pdf(np.arctanh(action), 0.3, 0.7) / (1 - action**2)

    distribution = TanhNormal(jnp.array([0.3, 5.0]), jnp.log(jnp.array([0.7, 2.0])), jnp.array([True, False]))
    assert distribution.log_prob(jnp.array([1.1, 9.0])) == pytest.approx(np.log(density(np.tanh(1.1))), abs=1e-5)
    entropy = integrate.quad(lambda a: -density(a) * np.log(density(a)), -0.99999, 0.99999)[0]
    assert distribution.entropy() == pytest.approx(entropy, abs=1e-3)


def test_a_saturated_action_has_a_finite_log_probability_and_gradient():
    def log_prob(mean):
        distribution = TanhNormal(mean, jnp.zeros(1), jnp.ones(1, bool))
        return distribution.log_prob(distribution.sample(jax.random.PRNGKey(0)))

    value, gradient = jax.value_and_grad(log_prob)(jnp.array([12.0]))
    assert np.isfinite(value)
    assert gradient == pytest.approx(2.0)


def test_running_moments_equal_those_of_all_real_entries():
    rng = np.random.default_rng(1)
    values, valid = rng.normal(100, 3, (4, 11, 2)), rng.random((4, 11)) < 0.7
    moments = normalisation.empty_moments(ArraySpec((2,)))
    for batch, counted in zip(np.where(valid[..., None], values, np.nan), valid, strict=True):
        moments = normalisation.update_moments(moments, batch, counted)
    np.testing.assert_allclose(
        [moments.mean, moments.variance], [values[valid].mean(0), values[valid].var(0)], rtol=1e-4
    )


def test_shapes_that_would_broadcast_to_a_wrong_result_are_refused():
    flat, column, flags = np.ones(4), np.ones((4, 1)), np.ones(4, bool)
    for call in (
        lambda: ops.td_target(shoal.TimeStep(None, column, flags), flat, 0.9),
        lambda: ops.td_target(shoal.TimeStep(None, flat, flags), flat, 0.9),
        lambda: ops.chosen_values(np.ones((4, 1, 3)), np.zeros(4, int)),
        lambda: ops.critic_regression(column[None], flat),
        lambda: ops.gae(column, flat, flat, flags, flags, 0.9, 0.9),
        lambda: ops.n_step_returns(column, flat, flags, flags, 0.9, 2),
        lambda: ops.masked_mean(flat, flags[:, None]),
        lambda: ops.update_moments(ops.empty_moments(np.zeros(())), column, flags),
    ):
        with pytest.raises(ValueError, match="should be equal"):
            call()


def test_fresh_statistics_get_no_gradient():
    def total(moments):
        return ops.standardise(jnp.ones(2), ArraySpec((2,)), moments).sum()

    assert not ops.trees.flatten(jax.grad(total)(ops.empty_moments(jnp.zeros(2)))).any()
