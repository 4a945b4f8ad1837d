import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from shoal import ops
from shoal.contracts.spaces import ArraySpec
from shoal.networks import Architecture
from shoal.networks.body import Head
from shoal.networks.cores import CORES
from shoal.networks.network import Network


def reference_step(core, params, carry, x, xp, sigmoid):
    driven, recurrent = x @ params["input_kernel"] + params["bias"], carry["hidden"] @ params["recurrent_kernel"]
    if core == "rnn":
        return {"hidden": 0.75 * carry["hidden"] + 0.25 * xp.tanh(driven + recurrent)}
    if core == "gru":
        r, z = sigmoid(driven[:, :3] + recurrent[:, :3]), sigmoid(driven[:, 3:6] + recurrent[:, 3:6])
        return {"hidden": z * carry["hidden"] + (1 - z) * xp.tanh(driven[:, 6:] + r * recurrent[:, 6:])}
    gates = driven + recurrent
    cell = sigmoid(gates[:, 3:6] + 1) * carry["cell"] + sigmoid(gates[:, :3]) * xp.tanh(gates[:, 6:9])
    return {"hidden": sigmoid(gates[:, 9:]) * xp.tanh(cell), "cell": cell}


@pytest.mark.parametrize("core", CORES)
def test_a_core_and_its_gradient_match_a_plain_loop(core):
    rng, module = np.random.default_rng(0), CORES[core](3, **({"tau": 4.0} if core == "rnn" else {}))
    inputs, first = jnp.float32(rng.normal(size=(5, 2, 7))), rng.random((5, 2)) < 0.3
    carry = {name: jnp.float32(rng.normal(size=(2, 3))) for name in module.remembers}
    params = module.init(jax.random.PRNGKey(0), carry, inputs.reshape(10, 7), first)["params"]
    params["bias"] = jnp.float32(rng.normal(size=params["bias"].shape))

    def ours(params, carry, inputs):
        return module.apply({"params": params}, carry, inputs.reshape(10, 7), first)["hidden"]

    def plain(params, carry, inputs, xp=jnp, sigmoid=jax.nn.sigmoid):
        outputs = []
        for x, starts in zip(inputs, first, strict=True):
            carry = reference_step(core, params, {k: v * ~starts[:, None] for k, v in carry.items()}, x, xp, sigmoid)
            outputs.append(carry["hidden"])
        return xp.stack(outputs)

    np.testing.assert_allclose(ours(params, carry, inputs), plain(params, carry, inputs, np, expit), atol=1e-5)
    gradients = [
        jax.jit(grad(lambda arguments, f=f: jnp.sin(f(*arguments)).sum()))((params, carry, inputs))
        for grad, f in ((ops.grad, ours), (jax.grad, plain))
    ]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), *gradients)


@pytest.mark.parametrize("shared", [True, False])
def test_an_input_reaches_only_its_own_environment_and_agent_at_later_times(shared):
    net = Architecture(
        "cnn", hidden=(4,), core="gru", core_size=11, activation="tanh", layer_norm=True, share_parameters=shared
    )
    network = Network(net, [Head("head", 2, 1.0)], ArraySpec((13, 4)), agents=3)
    params, carry = jax.jit(network.init)(jax.random.PRNGKey(0)), {"hidden": jnp.zeros((5, 3, 11))}
    first = jnp.zeros((7, 5), bool).at[5, 1].set(True)
    run = jax.jit(lambda observation: network.apply(params, observation, None, carry, first).heads["head"])
    calm = jnp.ones((7, 5, 3, 13, 4))
    changed = (abs(run(calm) - run(calm.at[2, 1, 2].set(-1))) > 1e-6).any(-1)
    assert np.argwhere(changed).tolist() == [[2, 1, 2], [3, 1, 2], [4, 1, 2]]
    assert not np.allclose(run(calm)[0, 0, 0], run(calm)[0, 0, 1]), "agents can be told apart"
