"""Each CPU kernel against its plain form, compiled as the tests' training is and as a user's is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import AS_USERS_COMPILE, assert_close

from shoal import ops
from shoal.networks.cores import CORES
from shoal.ops import kernels
from shoal.training.programs.compiling import quick_to_run


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.numeric)], ids=["unoptimised", "optimised"])
def optimised(request):
    return request.param


def compiled(function, optimised, *arguments):
    options = quick_to_run(False) | (AS_USERS_COMPILE if optimised else {}) if jax.default_backend() == "cpu" else None
    return jax.jit(function).lower(*arguments).compile(options)(*arguments)


def normal(rng, *shape):
    return np.float32(rng.normal(size=shape))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0), (1, 0)])
def test_the_gradient_of_products_under_vmap(axes, optimised):
    rng, sizes = np.random.default_rng(0), [(5, 3, 2), (1, 1, 1), (2, 2, 2), (1, 4, 3), (8, 8, 8), (33, 17, 12)]

    def draw(shape, axis):
        return normal(rng, *(shape if axis is None else (*shape[:axis], 2, *shape[axis:])))

    def gradients(multiply):
        each = jax.vmap(ops.grad(lambda pair: jnp.sin(multiply(*pair)).sum()), (axes,))
        return compiled(lambda pairs: list(map(each, pairs)), optimised, pairs)

    pairs = [(draw((rows, inner), axes[0]), draw((inner, width), axes[1])) for rows, inner, width in sizes]
    assert_close(gradients(kernels.product), gradients(jnp.matmul), 1e-4)


@pytest.mark.parametrize(
    ("core", "steps", "rows", "units"), [("gru", 9, 5, 19), ("lstm", 2, 33, 8), ("gru", 1, 1, 1), ("rnn", 7, 3, 5)]
)
def test_an_unrolled_core_and_its_gradient(core, steps, rows, units, optimised):
    rng, kind = np.random.default_rng(0), CORES[core]
    width, first = kind.gates * units, rng.random((steps, rows)) < 0.3
    carry = {name: normal(rng, 2, rows, units) for name in kind.remembers}
    arguments = (normal(rng, 2, units, width) / units, normal(rng, 2, width), carry, normal(rng, 2, steps, rows, width))

    def results(unroll):
        def loss(arguments):
            carries = unroll(kind(units).cell, *arguments, first)
            return sum(jnp.sin(values).sum() for values in carries.values()), carries

        return compiled(jax.vmap(lambda each: (loss(each), ops.grad(loss, has_aux=True)(each))), optimised, arguments)

    assert_close(results(kernels.unroll), results(kernels.plain_unroll), 1e-4)


@pytest.mark.parametrize(
    ("shape", "side", "strides", "padding"),
    [
        ((3, 16, 13, 2), 3, (2, 2), "SAME"),
        ((1, 1, 14, 1), 3, (1, 2), "SAME"),
        ((2, 5, 4, 3), 3, (1, 1), "VALID"),
        ((2, 23, 18, 2), 8, (4, 4), "VALID"),
        ((2, 14, 13, 9), 3, (1, 1), "SAME"),
    ],
)
def test_a_convolution_and_its_gradient(shape, side, strides, padding, optimised):
    rng = np.random.default_rng(0)
    arguments = (normal(rng, 2, *shape), normal(rng, 2, side, side, shape[-1], 5) / side / shape[-1])

    def results(convolve):
        def loss(pair):
            features = convolve(*pair, strides, padding)
            return jnp.sin(features).sum(), features

        return compiled(jax.vmap(ops.grad(loss, has_aux=True)), optimised, arguments)

    assert_close(results(kernels.convolve), results(kernels.plain_convolve), 1e-4)


@pytest.mark.parametrize("count", [1, 2, 7, 1024, 1025])
def test_a_sorting_order(count, optimised):
    noise = np.random.default_rng(0).integers(2**32, size=(3, count), dtype=np.uint32)
    noise[0] = 5  # All tied.
    order = compiled(kernels.sorting_order, optimised, noise)
    np.testing.assert_array_equal(order, kernels.plain_sorting_order(jnp.asarray(noise)))
    np.testing.assert_array_equal(np.sort(order), np.tile(np.arange(count), (3, 1)))


def test_another_backend_gets_no_kernel(monkeypatch):
    def traced():
        def loss(kernel):
            driven = kernels.product(jnp.ones((2, 1)), kernel)[:, None]
            carry = {"hidden": jnp.zeros((1, 1))}
            return kernels.unroll(CORES["gru"](1).cell, kernel, kernel[0], carry, driven, jnp.ones((2, 1), bool))[
                "hidden"
            ].sum()

        return str(jax.make_jaxpr(ops.grad(loss))(jnp.ones((1, 3))))

    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert "optimization_barrier" in traced() and "dynamic_update_slice" in traced()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "optimization_barrier" not in traced() and "dynamic_update_slice" not in traced()


def test_the_norm_of_a_tree_is_that_of_all_its_numbers():
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in ((), (5,), (0, 3), (40, 7), (3, 3, 2, 4))]
    expected = np.linalg.norm(np.concatenate([array.ravel() for array in arrays]))
    np.testing.assert_allclose(jax.jit(kernels.norm)(arrays), expected, rtol=1e-6)
