"""Which encoder a network gets when its user names none."""

import jax
import jax.numpy as jnp
import pytest

import shoal


class Sees:
    def __init__(self, shape, dtype="uint8", state=False):
        self.spec = shoal.EnvSpec(2, shoal.Discrete(2), 3)
        self.first = shoal.TimeStep(jnp.zeros((2, *shape), dtype), global_state=jnp.zeros(7) if state else None)

    def reset(self, key):
        return (), self.first

    def step(self, state, action, key):
        return (), self.first


@pytest.mark.parametrize(
    ("algorithm", "settings", "actor", "critic"),
    [
        ("ppo", {"env.shape": [84, 84, 4]}, "cnn", "cnn"),
        ("dqn", {"env.shape": [4, 84, 84]}, "cnn", None),
        ("qmix", {"env.shape": [64, 64, 3], "env.dtype": "float32", "env.state": True}, "cnn", "mlp"),
        ("ff_mappo", {"env.shape": [48, 32], "env.state": True}, "cnn", "mlp"),
        ("ff_mappo", {"env.shape": [48, 32]}, "cnn", "cnn"),
        ("mat", {"env.shape": [32, 32, 1]}, "cnn", None),
        ("ppo", {"env.shape": [10, 10, 4]}, "mlp", "mlp"),
        ("ppo", {"env.shape": [40, 64], "env.dtype": "float32"}, "mlp", "mlp"),
        ("ppo", {"env.shape": [84, 84, 4], "net.encoder": "mlp"}, "mlp", "mlp"),
    ],
)
def test_large_images_are_convolved(algorithm, settings, actor, critic):
    made = shoal.make_algorithm(algorithm, Sees, settings)
    assert made.config.net.encoder == actor and critic in (None, made.config.critic.encoder)
    paths = [
        jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(jax.eval_shape(made.init_weights, KEY))
    ]
    assert any("conv_0_0" in path for path in paths) == (actor == "cnn")


KEY = jax.ShapeDtypeStruct((2,), "uint32")
