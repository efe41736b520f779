"""Evaluating the small layers that shapes depend on, on words, so that the planner can do it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from manylane.backends.native.operands import Operand, computed, known
from manylane.backends.native.workload import checked_shapes
from manylane.graph import Array, DType, Layer
from manylane.graph.dims import substitute
from manylane.operators import evaluate
from manylane.operators.arithmetic.reductions import reduction_axes
from manylane.operators.symbolic import move, objects
from manylane.operators.traits import MOVES, REPEATERS
from manylane.tracing import branching, maximum, minimum, no, single, where
from manylane.tracing.word import real

_MOST_ELEMENTS = 4096
_TYPES = frozenset("bool int8 int16 int32 int64 uint8 uint16 uint32 float32 float64".split())  # noqa: SIM905


def can_settle(layer: Layer) -> bool:
    """Only the elements may be unknown at load, and not the indices and axes that move them."""
    if layer.op in _ELEMENTWISE:
        return True
    is_fixed = layer.op == "Concat" or all(x.value is not None for x in layer.operands[1:])
    return is_fixed and layer.is_a(MOVES, _REDUCTIONS) and layer.op not in REPEATERS


def settle(
    op: str, attributes: Mapping[str, Any], dtype: DType, _: object, *inputs: Operand | None
) -> list[Operand]:
    """The outputs of a layer that reads shapes, or that `can_settle`."""
    given = [x for x in inputs if x]
    if op in _READERS:
        return [computed(_READERS[op](*given, **attributes), dtype)]
    if any(x.symbolic is not None for x in given):
        shapes = checked_shapes(op, inputs, attributes)
        is_small = all(math.prod(shape) <= _MOST_ELEMENTS for shape in shapes)
        is_exact = _TYPES.issuperset(x.name for x in (dtype, *[x.dtype for x in given]))
        if is_small and is_exact and not (op == "Mod" and dtype.kind == "f"):
            return [computed(each, dtype) for each in _on_words(op, attributes, dtype, inputs)]
    values = [x.array if x else None for x in inputs]
    return [known(result) for result in evaluate(op, values, attributes)]


def _on_words(
    op: str, attributes: Mapping[str, Any], dtype: DType, inputs: Sequence[Any]
) -> list[Array]:
    if op in MOVES:
        return move(op, inputs, attributes, _elements)
    if op in _REDUCTIONS:
        x, axes = inputs[0], (*inputs, None)[1]
        along = reduction_axes(x, axes, attributes["noop_with_empty_axes"])
        fold = np.frompyfunc(lambda a, b: _stored(_REDUCTIONS[op](a, b), dtype), 2, 1)
        result = _elements(x)
        for axis in along:
            result = fold.reduce(result, axis, keepdims=True)
        return [result if attributes["keepdims"] else result.squeeze(along)]
    function = _truncated_remainder if attributes.get("fmod") else _ELEMENTWISE[op]
    operands = np.broadcast_arrays(*[_elements(x) if x else np.array(None) for x in inputs])
    rows = zip(*[each.flat for each in operands], strict=True)
    return [objects([_stored(function(*row), dtype) for row in rows], operands[0].shape)]


def _elements(x: Operand) -> Array:
    return objects(x.ints(), x.shape)


def _stored(number: Any, dtype: DType) -> Any:
    """As an array of `dtype` would hold it. Overflowing 64 bits is an error."""
    if dtype.kind == "b":
        return number != 0
    if dtype.kind == "f":
        return single(number) if dtype == np.float32 else real(number)
    if isinstance(number, float):
        number = branching(lambda: math.trunc(number) if abs(number) < 2.0**63 else 0)
    if dtype.itemsize == 8:
        return number
    low, span = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize
    return (number - low) % span + low


def _quotient(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        with np.errstate(all="ignore"):
            return np.float64(a) / b if type(a) is float else a / b
    size = abs(a) // where(b, abs(b), 1)
    return where(b, where((a < 0) == (b < 0), size, -size), 0)


def _truncated_remainder(a: int, b: int) -> int:
    return where(b, a - _quotient(a, b) * b, 0)


def _whole(round_: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Large floats, the infinities and NaN stay as they are."""
    return lambda x: branching(lambda: real(round_(x)) if abs(x) < 2.0**52 else x)


def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _dimensions(
    *inputs: Operand, names: Sequence[str], expressions: Sequence[Any], shape: Any, **_: Any
) -> Array:
    shapes = dict(zip(names, [x.shape for x in inputs], strict=True))
    look_up = lambda symbol: shapes[symbol.tensor][symbol.axis]  # noqa: E731
    values = [branching(functools.partial(substitute, each, look_up)) for each in expressions]
    return objects(values, shape)


def _shape(x: Operand, *, start: int, end: int | None) -> Array:
    return objects(x.shape[start:end])


_READERS: dict[str, Callable[..., Array]] = {
    "Dimensions": _dimensions,
    "Shape": _shape,
    "Size": lambda x: objects([x.count], ()),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMax": maximum,
    "ReduceMin": minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "Cast": lambda x: x,
    "Ceil": _whole(math.ceil),
    "Clip": _clip,
    "Div": _quotient,
    "Equal": operator.eq,
    "Floor": _whole(math.floor),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": maximum,
    "Min": minimum,
    "Mod": lambda a, b: where(b, a % where(b, b, 1), 0),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": no,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Where": where,
}
