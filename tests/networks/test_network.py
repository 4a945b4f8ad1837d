import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from shoal.contracts.spaces import ArraySpec
from shoal.networks.cores import CORES
from shoal.networks.layers import product
from shoal.networks.network import Head, Network
from shoal.settings.sections import AlgoSettings, NetSettings
from shoal.training.compiling import Program, quick_to_run


def reference_step(core, params, carry, x, xp, sigmoid):
    driven, recurrent = x @ params["input_kernel"] + params["bias"], carry["hidden"] @ params["recurrent_kernel"]
    if core == "gru":
        r, z = sigmoid(driven[:, :3] + recurrent[:, :3]), sigmoid(driven[:, 3:6] + recurrent[:, 3:6])
        return {"hidden": z * carry["hidden"] + (1 - z) * xp.tanh(driven[:, 6:] + r * recurrent[:, 6:])}
    gates = driven + recurrent
    cell = sigmoid(gates[:, 3:6] + 1) * carry["cell"] + sigmoid(gates[:, :3]) * xp.tanh(gates[:, 6:9])
    return {"hidden": sigmoid(gates[:, 9:]) * xp.tanh(cell), "cell": cell}


@pytest.mark.parametrize("core", CORES)
def test_a_core_and_its_gradient_match_a_plain_loop(core):
    rng, module = np.random.default_rng(0), CORES[core](3)
    inputs, first = jnp.float32(rng.normal(size=(5, 2, 7))), rng.random((5, 2)) < 0.3
    carry = {name: jnp.float32(rng.normal(size=(2, 3))) for name in module.remembers}
    params = module.init(jax.random.PRNGKey(0), carry, inputs.reshape(10, 7), first, None)["params"]
    params["bias"] = jnp.float32(rng.normal(size=params["bias"].shape))

    def ours(params, carry, inputs):
        return module.apply({"params": params}, carry, inputs.reshape(10, 7), first, None)["hidden"]

    def plain(params, carry, inputs, xp=jnp, sigmoid=jax.nn.sigmoid):
        outputs = []
        for x, starts in zip(inputs, first, strict=True):
            carry = reference_step(core, params, {k: v * ~starts[:, None] for k, v in carry.items()}, x, xp, sigmoid)
            outputs.append(carry["hidden"])
        return xp.stack(outputs)

    np.testing.assert_allclose(ours(params, carry, inputs), plain(params, carry, inputs, np, expit), atol=1e-5)
    gradients = [
        jax.jit(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1, 2)))(params, carry, inputs) for f in (ours, plain)
    ]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *gradients)


@pytest.mark.parametrize("shared", [True, False])
def test_an_input_reaches_only_its_own_environment_and_agent_at_later_times(shared):
    net = NetSettings(encoder="cnn", hidden=(4,), core="gru", core_size=11, activation="tanh", layer_norm=True)
    network = Network(net, AlgoSettings(share_parameters=shared), [Head("head", 2, 1.0)], ArraySpec((13, 4)), agents=3)
    params, carry = jax.jit(network.init)(jax.random.PRNGKey(0)), {"hidden": jnp.zeros((5, 3, 11))}
    first = jnp.zeros((7, 5), bool).at[5, 1].set(True)
    run = jax.jit(lambda observation: network.apply(params, observation, None, carry, first).heads["head"])
    calm = jnp.ones((7, 5, 3, 13, 4))
    changed = (abs(run(calm) - run(calm.at[2, 1, 2].set(-1))) > 1e-6).any(-1)
    assert np.argwhere(changed).tolist() == [[2, 1, 2], [3, 1, 2], [4, 1, 2]]
    assert not np.allclose(run(calm)[0, 0, 0], run(calm)[0, 0, 1]), "agents can be told apart"


@pytest.mark.parametrize("width", [2, 12])
def test_a_product_differentiates_in_both_directions(width):
    rng = np.random.default_rng(0)
    x, dx, w, dw, dy = (np.float32(rng.normal(size=s)) for s in [(5, 3), (5, 3), (3, width), (3, width), (5, width)])
    np.testing.assert_allclose(jax.jvp(product, (x, w), (dx, dw))[1], dx @ w + x @ dw, atol=1e-5)
    for ours, expected in zip(jax.vjp(product, x, w)[1](dy), (dy @ w.T, x.T @ dy), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0), (1, 0)])
def test_the_gradient_of_small_products_compiles_under_vmap(axes):
    rng, sizes = np.random.default_rng(0), [(5, 3, 2), (1, 1, 1), (2, 2, 2), (1, 4, 3), (8, 8, 8), (4, 3, 12)]

    def draw(shape, axis):
        return np.float32(rng.normal(size=shape if axis is None else (*shape[:axis], 2, *shape[axis:])))

    def gradients(multiply):
        each = jax.vmap(jax.grad(lambda x, w: jnp.sin(multiply(x, w)).sum(), (0, 1)), axes)
        return Program(lambda _, pairs: [each(*pair) for pair in pairs], quick_to_run(False))((), pairs)

    pairs = [(draw((rows, inner), axes[0]), draw((inner, width), axes[1])) for rows, inner, width in sizes]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), gradients(product), gradients(jnp.matmul))
