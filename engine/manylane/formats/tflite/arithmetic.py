"""Elementwise operators."""

from __future__ import annotations

import functools
import math

import numpy as np

from manylane.formats.tflite.emitter import TRANSLATIONS, Emitter, translates
from manylane.graph import Array, Quantization, Tensor
from manylane.operators.checks import expect_integers, same_type

_OF_FLOATS = {
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGISTIC": "Sigmoid",
    "LOG_SOFTMAX": "LogSoftmax",
    "ROUND": "Round",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "TANH": "Tanh",
}
_UNARY = {"ABS": "Abs", "LOGICAL_NOT": "Not", "RELU": "Relu", "SIGN": "Sign"}
_BINARY = {
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "DIV": "Div",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "MUL": "Mul",
    "POW": "Pow",
    "PRELU": "PRelu",
    "SUB": "Sub",
}
_COMPARISONS = {
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "NOT_EQUAL": "Equal",
}
_CLIPS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}

TRANSLATIONS |= {
    "NEG": lambda emit, x: emit.raw("Neg", x),  # these two kernels know nothing of scales
    "FLOOR_MOD": lambda emit, a, b: emit.raw("Mod", a, b),
    "RSQRT": lambda emit, x: emit("Reciprocal", emit("Sqrt", emit.floats(x))),
    "SQUARE": lambda emit, x: emit("Mul", x, x),
    "REAL": lambda emit, x: emit.several("tflite.ComplexParts", 2, x)[0],
    "IMAG": lambda emit, x: emit.several("tflite.ComplexParts", 2, x)[1],
    "COMPLEX_ABS": lambda emit, x: emit.several("tflite.ComplexParts", 3, x)[2],
}


@translates(*_OF_FLOATS)
def of_floats(emit: Emitter, x: Tensor) -> Tensor:
    return emit(_OF_FLOATS[emit.operation.kind], emit.floats(x))


@translates(*_UNARY)
def unary(emit: Emitter, x: Tensor) -> Tensor:
    return emit(_UNARY[emit.operation.kind], x)


@translates(*_BINARY)
def binary(emit: Emitter, a: Tensor, b: Tensor, *, activation: int = 0) -> Tensor:
    same_type(a, b)
    return emit.activate(emit(_BINARY[emit.operation.kind], a, b), activation)


@translates("MAXIMUM", "MINIMUM")
def extreme(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    op = "Max" if emit.operation.kind == "MAXIMUM" else "Min"
    return emit(op, emit.like_output(a), emit.like_output(b))


@translates(*_COMPARISONS)
def compare(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    scaled = [x.quantization for x in (a, b) if x.quantization and x.quantization.axis is None]
    if same_type(a, b).itemsize == 1 and sum(np.max(each.scale) < 1 for each in scaled) == 2:
        a, b = (
            emit.raw("Gather", _fixed_point(x, quantization), emit.cast(x, np.int32))
            for x, quantization in zip((a, b), scaled, strict=True)
        )
    result = emit(_COMPARISONS[emit.operation.kind], a, b)
    return emit("Not", result) if emit.operation.kind == "NOT_EQUAL" else result


def _fixed_point(x: Tensor, quantization: Quantization) -> Array:
    """LiteRT compares bytes as whole 256ths, rounded twice. This is what each byte becomes."""
    steps = np.arange(256).astype(x.dtype).astype(np.int64) - quantization.zero_point
    fraction, exponent = np.frexp(quantization.scale)
    product = np.ldexp(np.floor(256 * steps * fraction + 0.5), exponent)
    return np.trunc(product + np.copysign(0.5, product)).astype(np.int32)


@translates(*_CLIPS)
def clip(emit: Emitter, x: Tensor) -> Tensor:
    return emit("Clip", x, *_CLIPS[emit.operation.kind])


@translates("ADD_N")
def add_n(emit: Emitter, first: Tensor, *terms: Tensor) -> Tensor:
    return functools.reduce(lambda total, term: emit("Add", total, term), terms, first)


@translates("SQUARED_DIFFERENCE")
def squared_difference(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    difference = emit("Sub", a, b)
    return emit("Mul", difference, difference)


@translates("FLOOR_DIV")
def floor_div(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    """Floats are divided in float64, so that 1 // 0.1 is 9."""
    if same_type(a, b).kind not in "iu":
        wide = [emit.cast(emit.floats(x), np.float64) for x in (a, b)]
        return emit.cast(emit("Floor", emit("Div", *wide)), a.dtype)
    quotient = emit.raw("Div", a, b)  # towards 0, which is down if both remainders agree
    is_down = emit("Equal", emit.raw("Mod", a, b), emit.raw("Mod", a, b, fmod=1))
    return emit("Where", is_down, quotient, emit("Sub", quotient, 1))


@translates("RIGHT_SHIFT")
def right_shift(emit: Emitter, x: Tensor, amount: Tensor) -> Tensor:
    expect_integers(x, amount)
    amount = emit.raw("Clip", amount, 0, 8 * x.dtype.itemsize - 1)
    return emit.raw("BitShift", x, amount, direction="RIGHT")


@translates("ATAN2")
def atan2(emit: Emitter, y: Tensor, x: Tensor) -> Tensor:
    def negative(value: Tensor) -> Tensor:  # true of -0 too
        return emit("Less", emit("Min", value, emit("Reciprocal", value)), 0)

    diagonal = emit("Equal", emit("Abs", y), emit("Abs", x))  # where both may be infinite
    slope = emit(
        "Where", diagonal, emit("Mul", emit("Sign", y), emit("Sign", x)), emit("Div", y, x)
    )
    angle = emit("Atan", emit("Where", emit("Equal", y, 0), y, slope))
    turned = emit("Where", negative(y), emit("Sub", angle, math.pi), emit("Add", angle, math.pi))
    return emit("Where", negative(x), turned, angle)


@translates("LEAKY_RELU")
def leaky_relu(emit: Emitter, x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return emit("LeakyRelu", emit.floats(x), alpha=alpha)


@translates("GELU")
def gelu(emit: Emitter, x: Tensor, *, approximate: bool = False) -> Tensor:
    return emit("Gelu", emit.floats(x), approximate="tanh" if approximate else "none")


@translates("SOFTMAX")
def softmax(emit: Emitter, x: Tensor, *, beta: float = 0.0) -> Tensor:
    x = emit.floats(x)
    return emit("Softmax", x if beta == 1 else emit("Mul", x, beta), axis=-1)


@translates("SELECT_V2")
def select_v2(emit: Emitter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return emit.raw("Where", condition, a, b)


@translates("SELECT")
def select(emit: Emitter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A vector of conditions picks whole rows. Single elements may differ in rank."""
    declared = emit.outputs[0].shape
    if all(x.shape is not None and x.size == 1 for x in (condition, a, b)) and {*declared} <= {1}:
        return emit.reshape(select_v2(emit, condition, a, b), *[1] * len(declared))
    if emit.rank(condition) == 1 < emit.rank(a):
        condition = emit("Unsqueeze", condition, range(1, emit.rank(a)))
    return select_v2(emit, condition, a, b)


@translates("BUCKETIZE")
def bucketize(emit: Emitter, x: Tensor, *, boundaries: Array | tuple[()] = ()) -> Tensor:
    """Even integers are compared as float32, and NaN is past every boundary."""
    column = emit("Unsqueeze", x if x.dtype == np.float64 else emit.cast(x, np.float32), [-1])
    passed = emit("Not", emit("Less", column, np.array(boundaries, column.dtype)))
    return emit("ReduceSum", emit.cast(passed, np.int32), [-1], keepdims=0)


@translates("RFFT2D")
def rfft2d(emit: Emitter, x: Tensor, lengths: Tensor) -> Tensor:
    return emit("tflite.Rfft2d", x, lengths)
