"""Follows a traced function, equation by equation. What does not depend on an input is computed here and now."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shoal.exporting.onnx.graph import Graph, Operand, Untranslatable, Value
from shoal.exporting.onnx.rules import RULES, entry_indices, pick, select

MOST_LOOP_TURNS = 1024
"""The limit on a loop's length, since each turn is written out."""
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2", "checkpoint")
_REASONS = {
    "while": "has a loop whose length depends on the input",
    "pure_callback": "calls back into Python",
    "io_callback": "calls back into Python",
}


def _on_host(array: Any) -> Operand:
    is_key = jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)
    return array if is_key else np.asarray(array, jax.typeof(array).dtype)


def translate(graph: Graph, traced: Any, operands: Sequence[Operand]) -> list[Operand]:
    """Adds a jaxpr, closed or not, to the graph, and returns its results."""
    jaxpr, constants = getattr(traced, "jaxpr", traced), map(_on_host, getattr(traced, "consts", ()))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(variable: Any) -> Operand:
        return np.asarray(variable.val, variable.aval.dtype) if hasattr(variable, "val") else known[variable]

    for equation in jaxpr.eqns:
        if equation.outvars:  # One without results can only print.
            results = _results(graph, equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _results(graph: Graph, equation: Any, operands: list[Operand]) -> Sequence[Operand]:
    primitive, options = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return translate(
            graph, next(options[key] for key in ("jaxpr", "call_jaxpr", "call") if key in options), operands
        )
    if primitive.name == "scan":
        return _scan(graph, equation, operands)
    if primitive.name == "cond":
        return _cond(graph, options["branches"], *operands)
    if not any(isinstance(each, Value) for each in operands) and "callback" not in primitive.name:
        results = primitive.bind(*operands, **options)
        return list(map(_on_host, results if primitive.multiple_results else [results]))
    if all(not variable.aval.size for variable in equation.outvars):
        return [np.zeros(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars]
    if primitive.name not in RULES:
        raise Untranslatable(
            _REASONS.get(primitive.name, f"uses JAX's `{primitive.name}`, which shoal cannot translate")
        )
    results = RULES[primitive.name](graph, equation, *operands)
    return results if primitive.multiple_results else [results]


def _cond(graph: Graph, branches: Sequence[Any], which: Operand, *operands: Operand) -> list[Operand]:
    if not isinstance(which, Value):
        return translate(graph, branches[int(which)], operands)
    outcomes = [translate(graph, branch, operands) for branch in branches]
    return [select(graph, which, cases) for cases in zip(*outcomes, strict=True)]


def _scan(graph: Graph, equation: Any, operands: list[Operand]) -> list[Operand]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    if length > MOST_LOOP_TURNS:
        raise Untranslatable(f"has a loop of {length:,} turns, and the limit is {MOST_LOOP_TURNS:,}")
    # Operands that lose an axis are sliced. Results that gain one are stacked, and the others are carried.
    sliced = sum(outer.aval.ndim > inner.ndim for outer, inner in zip(equation.invars, body.in_avals, strict=True))
    carried = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(equation.outvars, body.out_avals, strict=True))
    fixed = len(operands) - sliced - carried
    carry, sequences, rows = operands[fixed : fixed + carried], operands[fixed + carried :], {}
    for turn in range(length)[:: -1 if equation.params["reverse"] else 1]:
        now = [
            pick(graph, [x], entry_indices([x])[0][turn, ...]) if isinstance(x, Value) else x[turn, ...]
            for x in sequences
        ]
        results = translate(graph, body, [*operands[:fixed], *carry, *now])
        carry, rows[turn] = results[:carried], results[carried:]
    columns = zip(*(rows[turn] for turn in range(length)), strict=True)
    return [*carry, *(_stacked(graph, column) for column in columns)]


def _stacked(graph: Graph, rows: Sequence[Operand]) -> Operand:
    return (
        pick(graph, rows, np.stack(entry_indices(rows))) if any(isinstance(x, Value) for x in rows) else np.stack(rows)
    )
