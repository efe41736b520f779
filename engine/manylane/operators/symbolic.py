"""The meaning of the operators that do arithmetic on shapes, with symbols among the elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from manylane.graph import Array, Dim, DType, Layer, Tensor, Unknown, dims
from manylane.operators.application import evaluate
from manylane.operators.definition import OPERATORS
from manylane.operators.traits import MOVES

_MAX_ELEMENTS = 128
_INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


def evaluate_symbolically(layer: Layer) -> list[Tensor] | None:
    """Sets `symbolic` on what is computed from shapes. What is all numbers becomes a constant."""
    if layer.op in ("Shape", "Size"):
        results = [_measure(layer)]
    elif any(tensor.symbolic is not None for tensor in layer.operands):
        if any(tensor.size > _MAX_ELEMENTS for tensor in layer.outputs):
            return None
        results = _evaluate(layer)
        if not all(_fits(each, layer.output.dtype) for each in results[0].flat):
            return None
    else:
        return None
    if not any(isinstance(each, dims.Expr) for result in results for each in result.flat):
        return [_numbers(*pair) for pair in zip(results, layer.outputs, strict=False)]
    for result, tensor in zip(results, layer.outputs, strict=False):
        if tensor.dtype in _INDEX_TYPES:
            tensor.symbolic = result
    return None


def objects(elements: Sequence[Any], shape: Sequence[Any] = (-1,)) -> Array:
    """An array of the very objects, which NumPy would otherwise convert."""
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _measure(layer: Layer) -> Array:
    if layer.op == "Size":
        return np.array(layer.operand(0).size, object)
    return objects(layer.operand(0).dims[layer.attributes["start"] : layer.attributes["end"]])


def _evaluate(layer: Layer) -> list[Array]:
    if layer.op in MOVES:
        return move(layer.op, layer.inputs, layer.attributes, _elements)
    operands = [_elements(tensor) for tensor in layer.operands]
    if layer.op == "ReduceProd" and layer.output.size == 1:
        product = math.prod(operands[0].flat)
        return [objects([product], layer.output.dims)]
    if layer.op == "Cast" and layer.output.dtype in _INDEX_TYPES:
        return operands
    if layer.op in _ARITHMETIC and (layer.op != "Where" or layer.output.dtype in _INDEX_TYPES):
        function = np.frompyfunc(_ARITHMETIC[layer.op], len(operands), 1)
        return [np.asarray(function(*operands), object)]
    raise Unknown


def _fits(value: Dim, dtype: DType) -> bool:
    """A run's integers wrap around, so open dimensions need half of the bits to themselves."""
    bits = 8 * dtype.itemsize - 1
    if isinstance(value, dims.Expr):
        return all(abs(factor) < 1 << bits // 2 for factor in value.terms.values())
    return -(1 << bits) <= value < 1 << bits


def move(
    op: str, inputs: Sequence[Any], attributes: Mapping[str, Any], read: Callable[[Any], Array]
) -> list[Array]:
    """Runs one of `MOVES` on the positions of the elements, which `read` gives as objects."""
    definition, table, values = OPERATORS[op], list[Any](), list[Array | None]()
    count = len(inputs) if definition.arity[1] == math.inf else 1
    for elements in map(read, inputs[:count]):
        values.append(len(table) + np.arange(elements.size).reshape(elements.shape))
        table += elements.flat
    values += [None if x is None else x.array for x in inputs[count:]]
    positions = evaluate(op, values, attributes)
    return [objects([table[at] for at in each.flat], each.shape) for each in positions]


def _elements(tensor: Tensor) -> Array:
    if tensor.dtype.kind not in "ib" or tensor.size > _MAX_ELEMENTS:
        raise Unknown
    return tensor.array.astype(object) if tensor.symbolic is None else tensor.symbolic


def _numbers(values: Array, like: Tensor) -> Tensor:
    return Tensor.constant(values.astype(like.dtype), like.name)


def _of_nonnegative(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    """Python and ONNX round a quotient the same way only if no sign is involved.

    Dividing by zero gives zero, as it does in a run.
    """

    def checked(a: Dim, b: Dim) -> Dim:
        if not (dims.nonnegative(a) and dims.nonnegative(b)):
            raise Unknown
        return (
            function(a, b)
            if dims.nonnegative(b - 1)
            else function(a, dims.maximum(b, 1)) * dims.minimum(b, 1)
        )

    return checked


def _equal(a: Dim, b: Dim) -> bool:
    if a == b or dims.nonnegative(a - b - 1) or dims.nonnegative(b - a - 1):
        return a == b
    raise Unknown


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": _of_nonnegative(operator.floordiv),
    "Equal": _equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *values: functools.reduce(dims.maximum, values),
    "Min": lambda *values: functools.reduce(dims.minimum, values),
    "Mod": _of_nonnegative(lambda a, b: a - a // b * b),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
