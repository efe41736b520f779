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
from manylane.operators.arguments import widen, widened
from manylane.operators.checks import same_type
from manylane.operators.definition import Meaning, Trait, always, like_first, operator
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
from manylane.operators.traits import ELEMENTWISE, JUMPS, MIXING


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


def elementwise(
    name: str, takes: Elements, *traits: Trait, **rules: Any
) -> Callable[[Meaning], Meaning]:
    """`operator`, with inputs of one type that broadcast unless `rules` say otherwise."""
    rules = {"shape": broadcast_shape, "dtype": same_type, **rules}
    return operator(name, takes=(takes,), traits=(ELEMENTWISE, *traits), **rules)


def unary(name: str, function: Callable[..., Array], takes: Elements, *traits: Trait) -> None:
    def meaning(x: Array) -> Array:
        return function(x)

    elementwise(name, takes, *traits)(widened(meaning))


def binary(name: str, function: Callable[..., Array], takes: Elements, *traits: Trait) -> None:
    def meaning(a: Array, b: Array) -> Array:
        return function(a, b)

    elementwise(name, takes, *traits)(widened(meaning))


def comparison(name: str, function: Callable[..., Array], takes: Elements) -> None:
    def meaning(a: Array, b: Array) -> Array:
        return function(a, b)

    elementwise(name, takes, dtype=comparison_type)(meaning)


def variadic(name: str, function: Callable[..., Array], takes: Elements, *traits: Trait) -> None:
    def meaning(first: Array, *others: Array) -> Array:
        return functools.reduce(function, others, first)

    elementwise(name, takes, *traits)(widened(meaning))


unary("Abs", np.abs, NUMBERS | BOOLEANS)
unary("Acos", np.arccos, NUMBERS, JUMPS)
unary("Acosh", np.arccosh, NUMBERS, JUMPS)
unary("Asin", np.arcsin, NUMBERS, JUMPS)
unary("Asinh", np.arcsinh, NUMBERS)
unary("Atan", np.arctan, NUMBERS)
unary("Atanh", np.arctanh, NUMBERS, JUMPS)
unary("BitwiseNot", np.invert, BITS)
unary("Ceil", np.ceil, REALS, JUMPS)
unary("Cos", np.cos, NUMBERS)
unary("Cosh", np.cosh, NUMBERS)
unary("Erf", erf, REALS)
unary("Exp", np.exp, NUMBERS)
unary("Expm1", np.expm1, NUMBERS)
unary("Floor", np.floor, REALS, JUMPS)
unary("Log", np.log, NUMBERS)
unary("Log1p", np.log1p, NUMBERS)
unary("Neg", np.negative, NUMBERS)
unary("Not", np.logical_not, ORDERED)
unary("Reciprocal", np.reciprocal, NUMBERS)
unary("Round", np.rint, NUMBERS, JUMPS)
unary("Sign", np.sign, NUMBERS, JUMPS)
unary("Sin", np.sin, NUMBERS)
unary("Sinh", np.sinh, NUMBERS)
unary("Sqrt", np.sqrt, NUMBERS)
unary("Tan", np.tan, NUMBERS)
unary("Tanh", np.tanh, NUMBERS)
binary("Add", np.add, NUMBERS | BOOLEANS, MIXING)
binary("And", np.logical_and, ORDERED)
binary("BitwiseAnd", np.bitwise_and, BITS)
binary("BitwiseOr", np.bitwise_or, BITS)
binary("BitwiseXor", np.bitwise_xor, BITS)
binary("Div", _divide, NUMBERS, MIXING)
binary("Mul", np.multiply, NUMBERS | BOOLEANS, MIXING)
binary("Or", np.logical_or, ORDERED)
binary("Sub", np.subtract, NUMBERS, MIXING)
binary("Xor", np.logical_xor, ORDERED)
comparison("Equal", np.equal, ANYTHING)
comparison("Greater", np.greater, ORDERED)
comparison("GreaterOrEqual", np.greater_equal, ORDERED)
comparison("Less", np.less, ORDERED)
comparison("LessOrEqual", np.less_equal, ORDERED)
variadic("Max", np.maximum, NUMBERS | BOOLEANS)
variadic("Min", np.minimum, NUMBERS | BOOLEANS)
variadic("Sum", np.add, NUMBERS, MIXING)


@elementwise("Mean", NUMBERS, MIXING)
@widened
def mean(first: Array, *others: Array) -> Array:
    return sum(others, first) / (1 + len(others))


@elementwise("Pow", NUMBERS, dtype=like_first)
@widened
def power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        # NumPy refuses negative powers of integers, which truncate to 0 unless the base is 1 or -1.
        magnitude = base.astype(np.uint64) ** np.abs(exponent.astype(np.int64)).astype(np.uint64)
        return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)
    return np.power(base, exponent)


@elementwise("Mod", REALS, JUMPS)
@widened
def mod(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


@elementwise("BitShift", INTEGERS)
def bit_shift(x: Array, amount: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << amount if direction == "LEFT" else x >> amount


@elementwise("IsNaN", ORDERED, dtype=always(bool))
def is_nan(x: Array) -> Array:
    return np.isnan(widen(x))


@elementwise("IsInf", ORDERED, dtype=always(bool))
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widen(x)
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


def where_type(condition: Tensor, a: Tensor, b: Tensor) -> DType:
    if condition.dtype != bool:
        raise ModelError(f"the condition must be bool, not {condition.dtype}")
    return same_type(a, b)


@elementwise("Where", ANYTHING, dtype=where_type)
def where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)
