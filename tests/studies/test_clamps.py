"""A clamp holds all of a unit's state, in every kind of core."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shoal
from shoal.contracts.spaces import ArraySpec
from shoal.networks import Architecture
from shoal.training.playing.interventions import Edit, Intervention

SPEC = shoal.EnvSpec(2, shoal.Discrete(2), observation=ArraySpec((3,)))
TIMESTEP = shoal.TimeStep(np.ones((2, 3), np.float32))


class Adapting(nn.RNNCellBase):
    """Each unit has a voltage and a count of its spikes, and the cell has one clock."""

    features: int

    @nn.compact
    def __call__(self, carry, inputs):
        voltage = carry["voltage"] + nn.Dense(self.features)(inputs)
        return {"voltage": voltage, "spikes": carry["spikes"] + (voltage > 0), "clock": carry["clock"] + 1}, voltage**2

    def initialize_carry(self, key, shape):
        units = (shape[0], self.features)
        return {"voltage": jnp.zeros(units), "spikes": jnp.zeros(units, int), "clock": jnp.zeros(shape[0])}


@pytest.fixture(params=["gru", "lstm", "rnn", nn.LSTMCell, Adapting])
def carry(request):
    """With no zero in it."""
    policy = shoal.StochasticPolicy(Architecture(hidden=(), core=request.param, core_size=4), SPEC)
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: rng.uniform(1, 9, leaf.shape).astype(leaf.dtype), jax.eval_shape(policy.initial_carry)
    )


def edited(carry, kind, target, level=0):
    edit = Edit(kind, np.asarray(target), np.float32(level))
    return Intervention((edit,), np.ones(2, bool), np.array([0, 0])).applied(carry, 0, TIMESTEP)


def test_clamping_at_zero_is_silencing_whether_a_unit_is_named_or_is_a_direction(carry):
    expected = {name: rows * [1, 0, 1, 1] if rows.ndim == 2 else rows for name, rows in carry.items()}
    for kind in ("silence", "clamp"):
        for target in (np.arange(4) == 1, np.eye(4, dtype=np.float32)[1]):
            for name, rows in edited(carry, kind, target).items():
                np.testing.assert_array_equal(rows, expected[name], f"{kind} of {name}")
                assert rows.dtype == carry[name].dtype


def test_a_clamp_sets_the_state_along_a_direction_and_leaves_the_rest(carry):
    along, across = np.array([[0.6, 0.8, 0, 0], [0.8, -0.6, 0, 0]], np.float32)
    for name, rows in edited(carry, "clamp", along, 0.5).items():
        if rows.ndim == 2 and rows.dtype == np.float32:
            np.testing.assert_allclose(rows @ along, 0.5, atol=1e-5)
            np.testing.assert_allclose(rows @ across, carry[name] @ across, atol=1e-5)


def test_a_stimulus_adds_to_the_activity_alone(carry):
    for name, rows in edited(carry, "stimulate", np.arange(4) == 1, 2).items():
        np.testing.assert_allclose(rows, carry[name] + [0, 2, 0, 0] if name == "hidden" else carry[name], rtol=1e-6)
