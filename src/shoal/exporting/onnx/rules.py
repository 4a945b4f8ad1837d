"""What each of JAX's primitives is in ONNX. A rule takes the graph, the equation and its operands."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shoal.exporting.onnx.graph import Graph, Operand, Untranslatable, Value

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

_SAME = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "max", "min", "pow", "neg", "abs", "sign")},
    **{name: name.capitalize() for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "floor", "ceil")},
    **{name: name.capitalize() for name in ("and", "or", "xor", "not", "tan", "atan", "sinh", "cosh", "atanh")},
    "add_any": "Add",
    "logistic": "Sigmoid",
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _result(equation: Any) -> tuple[tuple[int, ...], Any]:
    return equation.outvars[0].aval.shape, equation.outvars[0].aval.dtype


def _as_number(graph: Graph, operand: Operand) -> Operand:
    """The operand with booleans cast to integers, since runtimes lack many operators for booleans."""
    return graph.cast(operand, np.int32) if operand.dtype == bool else operand


@_rule(*_SAME)
def _same(graph: Graph, equation: Any, *operands: Operand) -> Value:
    operator = _SAME[equation.primitive.name]
    if operator in ("And", "Or", "Xor", "Not") and operands[0].dtype != bool:
        raise Untranslatable("works on the bits of integers")
    return graph.elementwise(operator, *operands, dtype=_result(equation)[1])


@_rule(*_COMPARISONS, "ne")
def _compare(graph: Graph, equation: Any, *operands: Operand) -> Value:
    name, numbers = equation.primitive.name, [_as_number(graph, each) for each in operands]
    result = graph.elementwise(_COMPARISONS.get(name, "Equal"), *numbers, dtype=bool)
    return graph.elementwise("Not", result) if name == "ne" else result


@_rule("stop_gradient", "copy", "optimization_barrier", "name")
def _unchanged(graph: Graph, equation: Any, *operands: Operand) -> Any:
    return list(operands) if equation.primitive.multiple_results else operands[0]


@_rule("square", "integer_pow", "rsqrt", "log1p", "expm1", "erfc", "is_finite")
def _composed(graph: Graph, equation: Any, x: Value) -> Value:
    apply, one = graph.elementwise, np.ones((), x.dtype)
    forms = {
        "square": lambda: apply("Mul", x, x),
        "integer_pow": lambda: apply("Pow", x, np.float32(equation.params["y"]), dtype=x.dtype),
        "rsqrt": lambda: apply("Div", one, apply("Sqrt", x)),
        "log1p": lambda: apply("Log", apply("Add", x, one)),
        "expm1": lambda: apply("Sub", apply("Exp", x), one),
        "erfc": lambda: apply("Sub", one, apply("Erf", x)),
        "is_finite": lambda: apply("Less", apply("Abs", x), np.array(np.inf, x.dtype), dtype=bool),
    }
    return forms[equation.primitive.name]()


@_rule("round")
def _round(graph: Graph, equation: Any, x: Value) -> Value:
    apply = graph.elementwise
    if equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return apply("Round", x)
    return apply("Mul", apply("Sign", x), apply("Floor", apply("Add", apply("Abs", x), np.float32(0.5))))


@_rule("atan2")
def _angle(graph: Graph, equation: Any, y: Operand, x: Operand) -> Operand:
    apply, zero, (y, x) = graph.elementwise, np.float32(0), map(graph.batched, (y, x))
    slope = select(graph, apply("Equal", y, zero, dtype=bool), [apply("Div", y, x), zero])
    half_turn = select(graph, apply("Less", y, zero, dtype=bool), [np.float32(np.pi), np.float32(-np.pi)])
    return apply("Add", apply("Atan", slope), select(graph, apply("Less", x, zero, dtype=bool), [zero, half_turn]))


@_rule("clamp")
def _clamp(graph: Graph, equation: Any, low: Operand, x: Operand, high: Operand) -> Value:
    return graph.elementwise("Min", graph.elementwise("Max", graph.batched(x), low), high)


@_rule("rem")
def _remainder(graph: Graph, equation: Any, x: Operand, y: Operand) -> Value:
    return graph.elementwise("Mod", x, y, fmod=1)


@_rule("convert_element_type")
def _convert(graph: Graph, equation: Any, x: Value) -> Value:
    return graph.cast(x, _result(equation)[1])


def select(graph: Graph, which: Value, cases: Sequence[Operand]) -> Operand:
    chosen = _as_number(graph, cases[0])
    for index, case in enumerate(cases[1:], 1):
        here = which if which.dtype == bool else graph.elementwise("Equal", which, which.dtype.type(index), dtype=bool)
        chosen = graph.elementwise("Where", here, _as_number(graph, case), chosen)
    return graph.cast(chosen, cases[0].dtype)


@_rule("select_n")
def _select(graph: Graph, equation: Any, which: Operand, *cases: Operand) -> Operand:
    if not isinstance(which, Value) and len(np.unique(which)) == 1:
        return cases[int(which.flat[0])]
    return select(graph, graph.batched(which), cases)


def _reduce(graph: Graph, kind: str, x: Value, axes: Sequence[int], shape: Sequence[int]) -> Value:
    numbers, over = _as_number(graph, x), [int(axis) + 1 for axis in axes]
    if not over:
        return x
    if kind == "sum":  # In this version of ONNX, only it takes its axes as an input.
        return graph.node("ReduceSum", [numbers, np.array(over, np.int64)], shape, x.dtype, keepdims=0)
    reduced = graph.node(f"Reduce{_REDUCTIONS[kind]}", [numbers], shape, numbers.dtype, axes=over, keepdims=0)
    return graph.cast(reduced, x.dtype)


@_rule(*(f"reduce_{kind}" for kind in _REDUCTIONS))
def _reduction(graph: Graph, equation: Any, x: Value) -> Value:
    kind = equation.primitive.name.removeprefix("reduce_")
    return _reduce(graph, kind, x, equation.params["axes"], _result(equation)[0])


@_rule("argmax", "argmin")
def _arg(graph: Graph, equation: Any, x: Value) -> Value:
    (shape, dtype), operator = _result(equation), "ArgMax" if equation.primitive.name == "argmax" else "ArgMin"
    axis = equation.params["axes"][0] + 1
    return graph.cast(graph.node(operator, [_as_number(graph, x)], shape, np.int64, axis=axis, keepdims=0), dtype)


@_rule("cumsum")
def _cumsum(graph: Graph, equation: Any, x: Value) -> Value:
    axis, reverse = np.int64(equation.params["axis"] + 1), int(equation.params["reverse"])
    return graph.node("CumSum", [x, axis], x.shape, x.dtype, reverse=reverse)


@_rule("dot_general")
def _dot(graph: Graph, equation: Any, *operands: Operand) -> Value:
    (shape, dtype), (summed, shared) = _result(equation), equation.params["dimension_numbers"]
    left, right = (graph.cast(each, dtype) for each in operands)
    last_with_first = tuple(map(tuple, summed)) == ((len(left.shape) - 1,), (0,)) and not shared[0]
    if last_with_first and not isinstance(right, Value) and right.ndim == 2:
        return graph.node("MatMul", [left, right], shape, dtype)
    letters = iter(string.ascii_lowercase[:-1])
    first, second = ([next(letters) for _ in each.shape] for each in (left, right))
    for own, other in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
        second[other] = first[own]
    output = [first[axis] for axis in shared[0]] + [
        each for each in first + second if (first + second).count(each) == 1
    ]
    terms = ["z" * isinstance(each, Value) + "".join(axes) for each, axes in ((left, first), (right, second))]
    return graph.node("Einsum", [left, right], shape, dtype, equation=f"{','.join(terms)}->z{''.join(output)}")


@_rule("conv_general_dilated")
def _convolve(graph: Graph, equation: Any, images: Operand, kernel: Operand) -> Value:
    options, (shape, dtype) = equation.params, _result(equation)
    if isinstance(kernel, Value) or set(options["lhs_dilation"]) != {1} or options["batch_group_count"] > 1:
        raise Untranslatable("has a convolution that is transposed, or whose kernel depends on the input")
    image_axes, kernel_axes, output_axes = options["dimension_numbers"]
    images = graph.transpose(images, image_axes)
    rows = graph.raw("Reshape", [images.name, graph.name_of(np.array([-1, *images.shape[1:]], np.int64))])
    convolved = graph.raw(
        "Conv",
        [rows, graph.name_of(kernel.transpose(kernel_axes))],
        strides=options["window_strides"],
        dilations=options["rhs_dilation"],
        pads=[int(pair[side]) for side in (0, 1) for pair in options["padding"]],
        group=options["feature_group_count"],
    )
    by_example = graph.reshape(Value(convolved, (), dtype), [shape[axis] for axis in output_axes])
    return graph.transpose(by_example, np.argsort(output_axes).tolist())


@_rule("transpose")
def _transpose(graph: Graph, equation: Any, x: Value) -> Value:
    return graph.transpose(x, equation.params["permutation"])


@_rule("broadcast_in_dim")
def _broadcast(graph: Graph, equation: Any, x: Value) -> Value:
    shape, sizes = _result(equation)[0], dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    x = graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return x if x.shape == shape else graph.expand(x, shape)


def pick(graph: Graph, sources: Sequence[Operand], indices: np.ndarray) -> Operand:
    """The entries at those `indices` among the entries of all the `sources`, laid end to end."""
    ends = np.cumsum([math.prod(each.shape) for each in sources])
    for source, end in zip(sources, ends, strict=True):
        start = end - math.prod(source.shape)
        if not isinstance(source, Value) and ((start <= indices) & (indices < end)).all():
            return source.ravel()[indices - start]
        if isinstance(source, Value) and np.array_equal(indices.ravel(), np.arange(start, end)):
            return graph.reshape(source, indices.shape)
    rows = [graph.reshape(graph.batched(each), [math.prod(each.shape)]) for each in sources if math.prod(each.shape)]
    joined = rows[0] if len(rows) == 1 else graph.node("Concat", rows, [ends[-1]], rows[0].dtype, axis=1)
    if np.array_equal(indices.ravel(), np.arange(ends[-1])):
        return graph.reshape(joined, indices.shape)
    return graph.node("Gather", [joined, indices.astype(np.int32)], indices.shape, joined.dtype, axis=1)


def entry_indices(sources: Sequence[Operand]) -> list[np.ndarray]:
    """For each source, an array of its shape that numbers its entries as `pick` does."""
    ends = np.cumsum([0, *(math.prod(each.shape) for each in sources)])
    return [np.arange(*ends[at : at + 2], dtype=np.int32).reshape(each.shape) for at, each in enumerate(sources)]


_INDEXED = {"gather": [0], "dynamic_slice": [0], "dynamic_update_slice": [0, 1], "scatter": [0, 2]}
"""For each primitive that takes indices, which of its operands are data."""


@_rule("reshape", "squeeze", "slice", "concatenate", "stack", "unstack", "split", "pad", "rev", "tile", *_INDEXED)
def _move(graph: Graph, equation: Any, *operands: Operand) -> Any:
    """Translates a primitive that only moves entries. Applied to their indices, it shows where each one goes."""
    name, options = equation.primitive.name, dict(equation.params)
    data = _INDEXED.get(name, range(len(operands)))
    if any(isinstance(each, Value) for at, each in enumerate(operands) if at not in data):
        return _look_up(graph, equation, *operands)
    sources = [operands[at] for at in data]
    if name == "gather" and options["fill_value"] is not None:
        sources.append(np.array(options["fill_value"], sources[0].dtype))
        options["fill_value"] = int(entry_indices(sources)[-1])
    if name == "scatter":
        options |= {"update_jaxpr": None, "update_consts": ()}
    numbered = dict(zip(data, entry_indices(sources), strict=False))
    moved = equation.primitive.bind(*(numbered.get(at, each) for at, each in enumerate(operands)), **options)
    if equation.primitive.multiple_results:
        return [pick(graph, sources, np.asarray(each)) for each in moved]
    return pick(graph, sources, np.asarray(moved))


def _look_up(graph: Graph, equation: Any, table: Operand, *indices: Operand) -> Value:
    """Translates a look-up of rows in a constant table, as in an embedding."""
    (shape, dtype), axes = _result(equation), equation.params.get("dimension_numbers")
    if (
        equation.primitive.name != "gather"
        or isinstance(table, Value)
        or tuple(axes.start_index_map) != (0,)
        or tuple(equation.params["slice_sizes"]) != (1, *table.shape[1:])
        or tuple(axes.offset_dims) != tuple(range(len(indices[0].shape) - 1, len(shape)))
    ):
        raise Untranslatable("indexes an array at places that depend on the input")
    last = np.array(len(table) - 1, indices[0].dtype)
    rows = graph.elementwise("Min", graph.elementwise("Max", indices[0], 0 * last), last)
    return graph.reshape(graph.node("Gather", [table, rows], (), dtype, axis=0), shape)


@_rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(graph: Graph, equation: Any, x: Value) -> Value:
    options, kind = equation.params, equation.primitive.name.removeprefix("reduce_window_")
    if {*options["base_dilation"], *options["window_dilation"]} != {1}:
        raise Untranslatable("pools over dilated windows")
    sources = [x, np.array({"max": -np.inf, "min": np.inf, "sum": 0}[kind], x.dtype)]
    indices, outside = entry_indices(sources)
    padded = np.pad(indices, options["padding"], constant_values=outside)
    windows = np.lib.stride_tricks.sliding_window_view(padded, options["window_dimensions"])
    windows = windows[tuple(slice(None, None, stride) for stride in options["window_strides"])]
    shape = _result(equation)[0]
    return _reduce(graph, kind, pick(graph, sources, windows.reshape(*shape, -1)), [len(shape)], shape)
