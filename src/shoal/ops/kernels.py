"""Operations that have a faster form on a CPU. Each stands beside its plain form, which any other backend takes.

The hand-written derivatives are used only inside `grad`, so forward-mode differentiation works everywhere else.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt

from shoal.contracts.types import Carry, Tree
from shoal.ops import trees

Gates = Callable[[Carry, Array, Array], Carry]
"""A recurrent cell's next carry, from the last one, the input's product and the recurrent product."""

_FEW_COLUMNS = 8
_SMALL_SIDE = 12
_CACHED_NUMBERS = 2**19
"""A larger matrix leaves the cache, and reading it by columns then costs more than any slow shape."""
_IN_GRAD = ContextVar("in_grad", default=False)


def on_cpu() -> bool:
    """Whether the backend is a CPU. An accelerator wants large operations, and no branch that the host decides."""
    return jax.default_backend() == "cpu"


def unrolling(steps: int = 16) -> int:
    """The `unroll` of a scan whose step is a few small kernels. An accelerator's time goes on launching them."""
    return 1 if on_cpu() else steps


def grad(loss: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """`jax.grad`, with derivatives of shoal's layers that are faster on a CPU.

    They are for reverse mode only. To differentiate a recurrent core twice, or forward, use JAX's own functions.

    Args:
        loss: A function whose first argument is differentiated.
        has_aux: Whether it returns a pair of the loss and something else.

    Returns:
        A function of the same arguments, which gives the gradient, or with `has_aux` a pair of it and the rest.

    Example:
        >>> float(ops.grad(lambda x: x**2)(3.0))
        6.0
    """
    return _in_grad(jax.grad(loss, has_aux=has_aux))


def value_and_grad(loss: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """`jax.value_and_grad`, with the derivatives that `grad` uses.

    Args:
        loss: A function whose first argument is differentiated.
        has_aux: Whether it returns a pair of the loss and something else.

    Returns:
        A function of the same arguments, which gives what `loss` returns, and the gradient.

    Example:
        >>> [float(number) for number in ops.value_and_grad(lambda x: x**2)(3.0)]
        [9.0, 6.0]
    """
    return _in_grad(jax.value_and_grad(loss, has_aux=has_aux))


def _in_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    def marked(*arguments: Any, **keywords: Any) -> Any:
        outside = _IN_GRAD.set(True)
        try:
            return function(*arguments, **keywords)
        finally:
            _IN_GRAD.reset(outside)

    return marked


def product(inputs: Float[Array, "row feature"], kernel: Float[Array, "feature width"]) -> Float[Array, "row width"]:
    fast = on_cpu() and _IN_GRAD.get() and kernel.size <= _CACHED_NUMBERS
    return _cpu_product(inputs, kernel) if fast else inputs @ kernel


@jax.custom_jvp
def _cpu_product(inputs: Array, kernel: Array) -> Array:
    """A product whose gradient avoids two slow shapes: a transposed right operand, and a result with few columns."""
    return inputs @ kernel


def _stored_transposed(matrix: Array) -> Array:
    """The same matrix, laid out in memory as its transpose.

    The barrier keeps the two transposes from cancelling. Unless it is flat, XLA can abort under `vmap`.
    """
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1]).T


_cpu_product.defjvps(
    lambda change, _, inputs, kernel: change @ _stored_transposed(kernel),
    lambda change, _, inputs, kernel: (
        inputs @ (_stored_transposed(change) if kernel.shape[1] <= _FEW_COLUMNS else change)
    ),
)


def convolve(
    images: Float[Array, "row height width channel"], kernel: Array, strides: tuple[int, ...], padding: str = "SAME"
) -> Float[Array, "row height width feature"]:
    """A convolution. `SAME` pads with zeros so that only the strides shrink the image, and `VALID` does not pad."""
    if not (on_cpu() and _IN_GRAD.get()):
        return plain_convolve(images, kernel, strides, padding)
    # In a loop, XLA's own gradient is about twenty times as slow as either of these.
    pads = jax.lax.padtype_to_pads(images.shape[1:3], kernel.shape[:2], strides, padding)
    padded = jnp.pad(images, [(0, 0), *pads, (0, 0)])
    few_patches = strides != (1, 1) or max(images.shape[1:3]) <= _SMALL_SIDE or images.shape[-1] <= _FEW_COLUMNS
    return (_by_patches if few_patches and max(kernel.shape[:2]) <= 3 else _by_convolutions)(padded, kernel, strides)


def plain_convolve(
    images: Array, kernel: Array, strides: tuple[int, ...], padding: Any = "SAME", **dilations: Any
) -> Array:
    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, strides, padding, dimension_numbers=axes, **dilations)


def _by_patches(images: Array, kernel: Array, strides: tuple[int, ...]) -> Array:
    """An unpadded convolution as one product with a copy of every patch."""
    (rows, height, width, channels), (down, across) = images.shape, strides
    height, width = (height - kernel.shape[0]) // down + 1, (width - kernel.shape[1]) // across + 1

    def shifted(top: int, left: int) -> Array:
        end = (rows, top + (height - 1) * down + 1, left + (width - 1) * across + 1, channels)
        return jax.lax.slice(images, (0, top, left, 0), end, (1, down, across, 1))

    patches = jnp.concatenate([shifted(*offset) for offset in np.ndindex(kernel.shape[:2])], -1)
    return product(trees.merge_axes(patches, 3), trees.merge_axes(kernel, 3)).reshape(rows, height, width, -1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _by_convolutions(images: Array, kernel: Array, strides: tuple[int, ...]) -> Array:
    """An unpadded convolution whose gradients are convolutions in the one order of axes that is fast in a loop."""
    return plain_convolve(images, kernel, strides, "VALID")


def _convolution_backward(strides: tuple[int, ...], saved: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    images, kernel = saved
    sides = kernel.shape[:2]
    unread = [(whole - side) % stride for whole, side, stride in zip(images.shape[1:3], sides, strides, strict=True)]
    pads = [(side - 1, side - 1 + rest) for side, rest in zip(sides, unread, strict=True)]
    d_images = plain_convolve(change, kernel[::-1, ::-1].swapaxes(2, 3), (1, 1), pads, lhs_dilation=strides)
    by_channel, as_kernel = images.transpose(3, 1, 2, 0), change.transpose(1, 2, 0, 3)
    d_kernel = plain_convolve(by_channel, as_kernel, (1, 1), [(0, -rest) for rest in unread], rhs_dilation=strides)
    return d_images, d_kernel.transpose(1, 2, 0, 3)


_by_convolutions.defvjp(
    lambda images, kernel, strides: (_by_convolutions(images, kernel, strides), (images, kernel)), _convolution_backward
)


def norm(tree: Tree) -> Float[Array, ""]:
    """The Euclidean norm of all a tree's numbers together."""
    return jnp.sqrt(sum((_cpu_squared_norm if on_cpu() else plain_squared_norm)(x) for x in jax.tree.leaves(tree)))


def plain_squared_norm(array: Array) -> Array:
    return jnp.square(array).sum()


def _cpu_squared_norm(array: Array) -> Array:
    """The sum of squares as a product with ones, which takes a fifth as long as XLA's sum of a whole matrix."""
    if array.ndim < 2 or not array.size:
        return plain_squared_norm(array)
    if array.size > _CACHED_NUMBERS:
        return jnp.vdot(array, array)
    rows = jnp.square(array).reshape(-1, array.shape[-1])
    return (jnp.ones(len(rows), rows.dtype) @ rows).sum()


def sorting_order(noise: UInt[Array, "... item"]) -> Int[Array, "... item"]:
    """A permutation of the last axis, from random bits. The lowest bits, as many as an index takes, are ignored."""
    return _cpu_sorting_order(noise) if on_cpu() else plain_sorting_order(noise)


def _index_bits(noise: Array) -> Array:
    return jnp.uint32(2 ** (noise.shape[-1] - 1).bit_length() - 1)


def plain_sorting_order(noise: Array) -> Array:
    return jnp.argsort(noise & ~_index_bits(noise), stable=True)


def _cpu_sorting_order(noise: Array) -> Array:
    """Sorts with each index in the low bits of its random number, which is five times as fast as `argsort`."""
    low = _index_bits(noise)
    return jnp.sort(noise & ~low | jnp.arange(noise.shape[-1], dtype=jnp.uint32), stable=False) & low


def unroll(
    gates: Gates,
    kernel: Float[Array, "unit gate"],
    bias: Float[Array, " gate"],
    carry: Carry,
    driven: Float[Array, "time row gate"],
    first: Bool[Array, "time row"],
    acting: Bool[Array, "time row"] | None = None,
) -> Carry:
    """The carry after each step. It is zeroed before a step that is `first`, and kept by one that is not `acting`."""
    if not on_cpu() or acting is not None:
        return plain_unroll(gates, kernel, bias, carry, driven, first, acting)
    if _IN_GRAD.get() and len(first) > 1:
        return _cpu_unroll_for_grad(gates, kernel, bias, carry, driven, first)
    return _cpu_unroll(gates, kernel, bias, carry, driven, first).after


def plain_unroll(
    gates: Gates,
    kernel: Array,
    bias: Array,
    carry: Carry,
    driven: Array,
    first: Array,
    acting: Array | None = None,
) -> Carry:
    def step(carry: Carry, inputs: tuple[Array, Array, Array | None]) -> tuple[Carry, Carry]:
        driven, first, acting = inputs
        before = _cleared(carry, first[:, None])
        carry = gates(before, driven + bias, before["hidden"] @ kernel)
        carry = carry if acting is None else trees.select(acting, carry, before)
        return carry, carry

    return jax.lax.scan(step, carry, (driven, first, acting), unroll=unrolling(8))[1]


def _cleared(carry: Carry, where: Array) -> Carry:
    return {name: jnp.where(where, 0, value) for name, value in carry.items()}


def _times(rows: Array) -> Array:
    """The rows' indices, unsigned so that looking one up needs no test for a negative index."""
    return jnp.arange(len(rows), dtype=jnp.uint32)


def _row(rows: Tree, time: Array) -> Tree:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, time, keepdims=False), rows)


class _Unrolled(NamedTuple):
    after: Carry
    before: Carry
    recurrent: Array


def _cpu_unroll(gates: Gates, kernel: Array, bias: Array, carry: Carry, driven: Array, first: Array) -> _Unrolled:
    """A scan whose steps fetch the next one's input, as XLA does not vectorise gates fused with that look-up."""

    def step(loop: tuple[Carry, Array], following: Array) -> tuple[tuple[Carry, Array], _Unrolled]:
        before, inputs = loop
        recurrent = before["hidden"] @ kernel
        after = gates(before, inputs, recurrent)
        inputs, starts = _row((driven, first), following)
        return (_cleared(after, starts[:, None]), inputs + bias), _Unrolled(after, before, recurrent)

    start = (_cleared(carry, first[0, :, None]), driven[0] + bias)
    return jax.lax.scan(step, start, jnp.roll(_times(first), -1))[1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cpu_unroll_for_grad(gates: Gates, kernel: Array, bias: Array, carry: Carry, driven: Array, first: Array) -> Carry:
    """An unroll whose gradient transposes the kernel, and sums the kernel's gradient, once for the whole sequence.

    JAX's own does both at every step. This also writes each step's gradients over the values that they belong to.
    """
    return _cpu_unroll(gates, kernel, bias, carry, driven, first).after


class _Products(NamedTuple):
    driven: Array
    recurrent: Array


class _Backward(NamedTuple):
    d_carry: Carry
    d_bias: Array
    transposed_kernel: Array
    current: _Products
    rows: _Products
    """The values at earlier steps, and the gradients at later ones."""


def _forward(gates: Gates, kernel: Array, bias: Array, carry: Carry, driven: Array, first: Array) -> tuple[Carry, Any]:
    after, before, recurrent = _cpu_unroll(gates, kernel, bias, carry, driven, first)
    return after, (kernel, bias, before, _Products(driven, recurrent), first)


def _backward(gates: Gates, saved: Any, d_after: Carry) -> tuple[Array, Array, Carry, Array, None]:
    kernel, bias, before, products, first = saved

    def step_back(loop: _Backward, time: Array) -> tuple[_Backward, None]:
        _, pull_back = jax.vjp(gates, _row(before, time), loop.current.driven + bias, loop.current.recurrent)
        d_before, d_driven, d_recurrent = pull_back(jax.tree.map(jnp.add, loop.d_carry, _row(d_after, time)))
        d_before["hidden"] += d_recurrent @ loop.transposed_kernel
        write = partial(jax.lax.dynamic_update_index_in_dim, index=time, axis=0)
        rows = jax.tree.map(write, loop.rows, _Products(d_driven, d_recurrent))
        d_carry = _cleared(d_before, _row(first, time)[:, None])
        # After the first step this fetches a row that is out of range, and so clamped, but never used.
        return _Backward(d_carry, loop.d_bias + d_driven, loop.transposed_kernel, _row(rows, time - 1), rows), None

    last = trees.take(products, -1)
    start = _Backward(trees.zeros(trees.take(d_after, 0)), trees.zeros(last.driven), kernel.T, last, products)
    end, _ = jax.lax.scan(step_back, start, _times(first), reverse=True)
    d_kernel = trees.merge_axes(before["hidden"], 2).T @ trees.merge_axes(end.rows.recurrent, 2)
    return d_kernel, end.d_bias.sum(0), end.d_carry, end.rows.driven, None


_cpu_unroll_for_grad.defvjp(_forward, _backward)
