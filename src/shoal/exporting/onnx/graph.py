"""An ONNX graph under construction, in which everything that depends on an input has a leading batch axis."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
_IR_VERSION = 8
"""The IR version of the ONNX release that brought `OPSET`, so that runtimes from 2022 on can open the file."""


class Untranslatable(Exception):
    """A function has no ONNX form. The message completes "It cannot be exported, because it ..."."""


@dataclass(frozen=True)
class Value:
    """An array in the graph. Its `shape` leaves out the batch axis."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


Operand = Any
"""A `Value`, or a constant array, which has no batch axis."""


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _type(value.dtype), ["batch", *map(int, value.shape)])


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._names = (f"_{number}" for number in itertools.count())
        self._batch_size = ""

    def input(self, name: str, shape: Sequence[int], dtype: Any) -> Value:
        """Declares an input with a leading batch axis. The first one sets the batch size."""
        value = Value(name, tuple(shape), np.dtype(dtype))
        self._inputs.append(_declared(name, value))
        self._batch_size = self._batch_size or self.raw("Shape", [name], start=0, end=1)
        return value

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, Value):
            return operand.name
        array = np.asarray(operand)
        identity = array.dtype, array.shape, array.tobytes()
        if identity not in self._constants:
            self._constants[identity] = numpy_helper.from_array(array, next(self._names))
        return self._constants[identity].name

    def raw(self, operator: str, names: Sequence[str], **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, names, [output := next(self._names)], **attributes))
        return output

    def node(self, operator: str, operands: Sequence[Operand], shape: Any, dtype: Any, **attributes: Any) -> Value:
        return Value(self.raw(operator, list(map(self.name_of, operands)), **attributes), tuple(shape), np.dtype(dtype))

    def elementwise(self, operator: str, *operands: Operand, dtype: Any = None, **attributes: Any) -> Value:
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        aligned = [
            self.reshape(each, (1,) * (len(shape) - len(each.shape)) + each.shape) if isinstance(each, Value) else each
            for each in operands
        ]
        return self.node(operator, aligned, shape, dtype or operands[-1].dtype, **attributes)

    def cast(self, operand: Operand, dtype: Any) -> Operand:
        if not isinstance(operand, Value):
            return np.asarray(operand, dtype)
        return operand if operand.dtype == dtype else self.elementwise("Cast", operand, dtype=dtype, to=_type(dtype))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if value.shape == tuple(shape):
            return value
        return self.node("Reshape", [value, np.array([-1, *shape], np.int64)], shape, value.dtype)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        shape, axes = [value.shape[axis] for axis in order], [0, *(int(axis) + 1 for axis in order)]
        return value if axes == sorted(axes) else self.node("Transpose", [value], shape, value.dtype, perm=axes)

    def expand(self, operand: Operand, shape: Sequence[int]) -> Value:
        """The operand broadcast to `shape`, and over the batch."""
        sizes = self.raw("Concat", [self._batch_size, self.name_of(np.array(shape, np.int64))], axis=0)
        return Value(self.raw("Expand", [self.name_of(operand), sizes]), tuple(shape), operand.dtype)

    def batched(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.expand(operand, operand.shape)

    def model(self, outputs: Mapping[str, Operand]) -> onnx.ModelProto:
        values = {name: self.batched(operand) for name, operand in outputs.items()}
        named = [helper.make_node("Identity", [value.name], [name]) for name, value in values.items()]
        declared = [_declared(name, value) for name, value in values.items()]
        graph = helper.make_graph([*self._nodes, *named], "policy", self._inputs, declared, [*self._constants.values()])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION)
