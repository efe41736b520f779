"""Elementwise operators and conversions."""

from __future__ import annotations

import functools
import math

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import TRANSLATIONS, Emitter, translates
from manylane.graph import Array, Tensor

_UNARY = {
    "ABS": "Abs",
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGICAL_NOT": "Not",
    "LOGISTIC": "Sigmoid",
    "LOG_SOFTMAX": "LogSoftmax",
    "NEG": "Neg",
    "RELU": "Relu",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "TANH": "Tanh",
}
_BINARY = {
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "DIV": "Div",
    "EQUAL": "Equal",
    "FLOOR_MOD": "Mod",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "POW": "Pow",
    "PRELU": "PRelu",
    "SUB": "Sub",
}
_CLIPS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}

TRANSLATIONS |= {
    "NOT_EQUAL": lambda emit, a, b: emit("Not", emit("Equal", a, b)),
    "RSQRT": lambda emit, x: emit("Reciprocal", emit("Sqrt", x)),
    "SQUARE": lambda emit, x: emit("Mul", x, x),
    "REAL": lambda emit, x: emit.several("tflite.ComplexParts", 2, x)[0],
    "IMAG": lambda emit, x: emit.several("tflite.ComplexParts", 2, x)[1],
    "CAST": lambda emit, x: emit.cast(x, emit.outputs[0].dtype),
    "DENSIFY": lambda emit, x: x,  # a sparse constant is made dense as it is read
}


@translates(*_UNARY)
def unary(emit: Emitter, x: Tensor) -> Tensor:
    return emit(_UNARY[emit.operation.kind], x)


@translates(*_BINARY)
def binary(emit: Emitter, a: Tensor, b: Tensor, *, activation: int = 0) -> Tensor:
    if a.dtype != b.dtype:
        raise ModelError(f"its inputs are of types {a.dtype} and {b.dtype}")
    return emit.activate(emit(_BINARY[emit.operation.kind], a, b), activation)


@translates(*_CLIPS)
def clip(emit: Emitter, x: Tensor) -> Tensor:
    return emit("Clip", x, *_CLIPS[emit.operation.kind])


@translates("ADD_N")
def add_n(emit: Emitter, *terms: Tensor) -> Tensor:
    return functools.reduce(lambda total, term: emit("Add", total, term), terms)


@translates("SQUARED_DIFFERENCE")
def squared_difference(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    difference = emit("Sub", a, b)
    return emit("Mul", difference, difference)


@translates("FLOOR_DIV")
def floor_div(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return emit("Floor", emit("Div", a, b))
    return emit.raw("Div", emit.raw("Sub", a, emit.raw("Mod", a, b)), b)


@translates("RIGHT_SHIFT")
def right_shift(emit: Emitter, x: Tensor, amount: Tensor) -> Tensor:
    amount = emit.raw("Clip", amount, 0, 8 * x.dtype.itemsize - 1)
    return emit.raw("BitShift", x, amount, direction="RIGHT")


@translates("ATAN2")
def atan2(emit: Emitter, y: Tensor, x: Tensor) -> Tensor:
    def negative(value: Tensor) -> Tensor:  # true of -0 too
        return emit("Less", emit("Min", value, emit("Reciprocal", value)), 0)

    angle = emit("Atan", emit("Where", emit("Equal", y, 0), y, emit("Div", y, x)))
    turned = emit("Where", negative(y), emit("Sub", angle, math.pi), emit("Add", angle, math.pi))
    return emit("Where", negative(x), turned, angle)


@translates("LEAKY_RELU")
def leaky_relu(emit: Emitter, x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return emit("LeakyRelu", x, alpha=alpha)


@translates("GELU")
def gelu(emit: Emitter, x: Tensor, *, approximate: bool = False) -> Tensor:
    return emit("Gelu", x, approximate="tanh" if approximate else "none")


@translates("SOFTMAX")
def softmax(emit: Emitter, x: Tensor, *, beta: float = 0.0) -> Tensor:
    return emit("Softmax", x if beta == 1 else emit("Mul", x, beta), axis=-1)


@translates("SELECT_V2")
def select_v2(emit: Emitter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return emit.raw("Where", condition, a, b)


@translates("SELECT")
def select(emit: Emitter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A vector of conditions picks whole rows."""
    if emit.rank(condition) == 1 < emit.rank(a):
        condition = emit("Unsqueeze", condition, range(1, emit.rank(a)))
    return select_v2(emit, condition, a, b)


@translates("BUCKETIZE")
def bucketize(emit: Emitter, x: Tensor, *, boundaries: Array | tuple[()] = ()) -> Tensor:
    column = emit("Unsqueeze", emit.cast(x, np.float64), [-1])
    passed = emit("GreaterOrEqual", column, np.array(boundaries, np.float64))
    return emit("ReduceSum", emit.cast(passed, np.int32), [-1], keepdims=0)


@translates("COMPLEX_ABS")
def complex_abs(emit: Emitter, x: Tensor) -> Tensor:
    squares = [emit("Mul", part, part) for part in emit.several("tflite.ComplexParts", 2, x)]
    return emit("Sqrt", emit("Add", *squares))


@translates("RFFT2D")
def rfft2d(emit: Emitter, x: Tensor, lengths: Tensor) -> Tensor:
    return emit("tflite.Rfft2d", x, lengths)


@translates("BITCAST")
def bitcast(emit: Emitter, x: Tensor) -> Tensor:
    if emit.outputs[0].dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError("between types of different widths")
    return emit.raw("BitCast", x, to=emit.outputs[0].dtype)


@translates("QUANTIZE")
def quantize(emit: Emitter, x: Tensor) -> Tensor:
    if emit.outputs[0].quantization is None or (x.dtype.kind != "f" and not x.quantization):
        raise UnsupportedError(f"from {x.dtype} to {emit.outputs[0].dtype}")
    return emit.real(x)


@translates("DEQUANTIZE")
def dequantize(emit: Emitter, x: Tensor) -> Tensor:
    """Weights that are only stored narrow feed float operators, so they are widened at once."""
    if x.dtype.kind in "iu" and not x.quantization:
        raise ModelError("its input has no scale")
    if x.value is None:
        return emit.cast(emit.real(x), np.float32)
    return Tensor.constant(real_values(x), x.name)


def real_values(constant: Tensor) -> Array:
    values = constant.array.astype(np.float32)
    if quantization := constant.quantization:
        shape = [-1 if axis == quantization.axis else 1 for axis in range(values.ndim)]
        values -= np.array(quantization.zero_point, np.float32).reshape(shape)
        values *= np.array(quantization.scale, np.float32).reshape(shape)
    return values


@translates("FAKE_QUANT")
def fake_quant(
    emit: Emitter,
    x: Tensor,
    *,
    low: float = 0.0,
    high: float = 0.0,
    bits: int = 0,
    narrow_range: bool = False,
) -> Tensor:
    """Rounds to a grid that is shifted until 0 lies on it."""
    if not (2 <= bits <= 16 and low < high):
        raise ModelError(f"it cannot fit [{low}, {high}] into {bits} bits")
    steps = 2**bits - 1 - narrow_range
    step = (high - low) / steps
    start = -step * min(max(math.floor(0.5 - low / step), 0), steps)
    position = emit("Clip", emit("Div", emit("Sub", x, start), step), 0, steps)
    return emit("Add", emit("Mul", emit("Floor", emit("Add", position, 0.5)), step), start)
