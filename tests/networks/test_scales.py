"""Images whose channels come first, and tasks in odd units."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import Rig, toy, train

from shoal.contracts.spaces import ArraySpec
from shoal.networks import Architecture
from shoal.networks.images import height_axis
from shoal.ops import normalisation


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(84, 84), (16, 16, 3), (210, 160, 3), (10, 10, 4), (4, 5, 26), (5, 15, 35), (100, 2, 2), (7, 7, 7)], 0),
        ([(3, 16, 16), (4, 84, 84), (3, 210, 160), (12, 7, 7), (1, 8, 12), (4, 84, 84, 3)], 1),
        ([(4, 3, 64, 48)], 2),
    ],
)
def test_the_image_axes_are_found(shapes, axis):
    assert [height_axis(Architecture(), shape) for shape in shapes] == [axis] * len(shapes)


@pytest.mark.parametrize(("setting", "channels"), [("", 2), ("net.image_axis=0", 6)])
def test_channels_first_are_convolved_as_channels(setting, channels):
    rig = Rig("ppo", "stored_envs:Frames", f"net.encoder=cnn net.channels=[5] net.hidden=[4] {setting}")
    for network in (rig.shapes.algorithm.actor, rig.shapes.algorithm.critic):
        assert network.params["encoder"]["conv_0_0"]["kernel"].shape == (3, 3, channels, 5)


@pytest.mark.parametrize("unit", [1, 1e-7, 1e7])
def test_standardising_does_not_depend_on_the_unit(unit):
    values = unit * jnp.array([[1.0, 5.0], [3.0, 5.0]])
    moments = normalisation.measure(values, jnp.ones(2, bool))
    np.testing.assert_allclose(
        normalisation.standardise(values, ArraySpec((2,)), moments), [[-1, 0], [1, 0]], atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "reward"), [(1e-7, 1), (1, 1e-7)])
def test_ppo_learns_in_odd_units(unit, reward, tmp_path):
    settings = f"env.unit={unit} env.reward={reward} steps=6000 num_envs=4 eval.every=6000 eval.greedy=true"
    assert train("ppo", toy("Cue"), settings, tmp_path).summary["final"]["return"] == pytest.approx(5 * reward)
