"""Arithmetic, comparisons and logic, element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.graph.dims import broadcast
from manylane.operators.arguments import same_type, widen, widened
from manylane.operators.definition import always, operator, same_shape
from manylane.operators.elements import (
    ANYTHING,
    BITS,
    BOOLEANS,
    INTEGERS,
    NUMBERS,
    ORDERED,
    REALS,
    Elements,
)


def broadcast_shape(*tensors: Tensor, **_: Any) -> Shape:
    return broadcast(*[tensor.dims for tensor in tensors])


def comparison_type(a: Tensor, b: Tensor) -> DType:
    same_type(a, b)
    return np.dtype(bool)


def erf(x: Array) -> Array:
    values = np.vectorize(math.erf, otypes=[np.float64])(x)
    return values.astype(x.dtype) if x.dtype.kind == "f" else values


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero, and give zero when divided by it."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": erf,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": _divide,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
VARIADIC: dict[str, Callable[[Array, Array], Array]] = {
    "Max": np.maximum,
    "Min": np.minimum,
    "Sum": np.add,
}
_TAKES = {
    "Equal": ANYTHING,
    **dict.fromkeys(("Abs", "Add", "Max", "Min", "Mul"), NUMBERS | BOOLEANS),
    **dict.fromkeys(("And", "Not", "Or", "Xor"), ORDERED),
    **dict.fromkeys(("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), BITS),
    **dict.fromkeys(("Ceil", "Erf", "Floor"), REALS),
}


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def unary(x: Array) -> Array:
        return function(x)

    return unary


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def binary(a: Array, b: Array) -> Array:
        return function(a, b)

    return binary


def _variadic(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def variadic(first: Array, *others: Array) -> Array:
        return functools.reduce(function, others, first)

    return variadic


def _define(name: str, meaning: Callable[..., Array], usual: Elements, **rules: Any) -> None:
    operator(name, takes=(_TAKES.get(name, usual),), **rules)(meaning)


for _name, _of_one in UNARY.items():
    _define(_name, widened(_unary(_of_one)), NUMBERS, shape=same_shape)
for _name, _of_two in BINARY.items():
    _define(_name, widened(_binary(_of_two)), NUMBERS, shape=broadcast_shape, dtype=same_type)
for _name, _of_two in COMPARISONS.items():
    _define(_name, _binary(_of_two), ORDERED, shape=broadcast_shape, dtype=comparison_type)
for _name, _of_two in VARIADIC.items():
    _define(_name, widened(_variadic(_of_two)), NUMBERS, shape=broadcast_shape, dtype=same_type)


@operator("Mean", shape=broadcast_shape, dtype=same_type, takes=(NUMBERS,))
@widened
def mean(first: Array, *others: Array) -> Array:
    return sum(others, first) / (1 + len(others))


@operator("Pow", shape=broadcast_shape, takes=(NUMBERS,))
@widened
def power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        # NumPy refuses negative powers of integers, which truncate to 0 unless the base is 1 or -1.
        magnitude = base.astype(np.uint64) ** np.abs(exponent.astype(np.int64)).astype(np.uint64)
        return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)
    return np.power(base, exponent)


@operator("Mod", shape=broadcast_shape, dtype=same_type, takes=(REALS,))
@widened
def mod(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


@operator("BitShift", shape=broadcast_shape, dtype=same_type, takes=(INTEGERS,))
def bit_shift(x: Array, amount: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << amount if direction == "LEFT" else x >> amount


@operator("IsNaN", shape=same_shape, dtype=always(bool), takes=(ORDERED,))
def is_nan(x: Array) -> Array:
    return np.isnan(widen(x))


@operator("IsInf", shape=same_shape, dtype=always(bool), takes=(ORDERED,))
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widen(x)
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


def where_type(condition: Tensor, a: Tensor, b: Tensor) -> DType:
    if condition.dtype != bool:
        raise ModelError(f"the condition must be bool, not {condition.dtype}")
    return same_type(a, b)


@operator("Where", shape=broadcast_shape, dtype=where_type)
def where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)
