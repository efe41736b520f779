"""What each elementwise operation computes from vectors. Attributes come as further operands."""

from typing import Any

import numpy as np

from manylane.backends.cpu.vectors import (
    Vector,
    ceil,
    clamp,
    convert,
    floor,
    fma,
    inline,
    magnitude,
    maximum,
    minimum,
    round_even,
    sqrt,
    where,
)
from manylane.backends.cpu.vectors.elementary import erf, exp, gelu, gelu_tanh, log, sigmoid, tanh
from manylane.backends.cpu.vectors.lanewise import from_libm, mask_bits
from manylane.backends.cpu.vectors.special import (
    cos,
    expm1,
    from_half,
    log1p,
    mish,
    sin,
    softplus,
    to_half,
)

_fmod = from_libm("fmod")


@inline
def larger(a: Vector, b: Vector) -> Vector:
    """NaN where either is."""
    return where(a != a, a, maximum(a, b))


@inline
def smaller(a: Vector, b: Vector) -> Vector:
    """NaN where either is."""
    return where(a != a, a, minimum(a, b))


@inline
def _divide_integers(a: Vector, b: Vector) -> Vector:
    """Neither zero nor -1 reaches the instruction, which traps on them."""
    negates = (b < 0) & (b == -1)
    return where(b == 0, b, where(negates, -a, a / where((b == 0) | negates, 1, b)))


@inline
def _integer_remainder(a: Vector, b: Vector) -> Vector:
    return where(b == 0, b, a - _divide_integers(a, b) * b)


@inline
def _with_sign_of_divisor(remainder: Vector, b: Vector) -> Vector:
    return where((remainder != 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder)


@inline
def _integer_power(base: Vector, exponent: Vector) -> Vector:
    result = where((exponent < 0) & (base != 1) & (base != -1), 0, (base & 0) + 1)
    rest = convert(where(exponent < 0, -exponent, exponent), np.uint64)
    while mask_bits(rest != 0):
        result = where(rest & 1 == 1, result * base, result)
        base, rest = base * base, rest >> 1
    return result


def _shifts(bits: int) -> dict[str, Any]:
    """A shift by the whole width or more is undefined in LLVM, and leaves nothing in NumPy."""
    return {
        "ShiftLEFT": lambda x, n: where((n >= 0) & (n < bits), x << (n & bits - 1), 0),
        "ShiftRIGHT": lambda x, n: where(
            (n >= 0) & (n < bits), x >> (n & bits - 1), x >> bits - 1 >> 1
        ),
    }


def _cast(source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    if target.kind == "b":
        return lambda x: x != 0
    if source.kind == "b":
        return lambda x: convert(x != 0, np.uint8)
    if source.kind == "f" and target.kind in "iu" and target != np.uint64:
        # By way of a signed word, so that -1.0 wraps around as it does in NumPy.
        word = np.int32 if np.can_cast(target, np.int32) else np.int64
        return lambda x: convert(x, word)
    return lambda x: x


def quantizer(dtype: str) -> Any:
    """Makes `quantize(x, scale, zero_point)`. NaN gives the lowest value."""
    low, high = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
    exact = np.float32 if np.dtype(dtype).itemsize < 4 else np.float64

    def quantize(x: Vector, scale: Vector, zero: Vector) -> Vector:
        level = convert(round_even(x / scale), exact) + convert(zero, exact)
        return convert(minimum(maximum(level, low), high), np.int32)

    return quantize


_LIBM = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Pow")
_FOR_INTEGERS: dict[str, Any] = {
    "Abs": lambda x: where(x < 0, -x, x),
    "Div": _divide_integers,
    "Mod": lambda a, b: _with_sign_of_divisor(_integer_remainder(a, b), b),
    "Pow": _integer_power,
    "Remainder": _integer_remainder,
}
_FORMULAS: dict[str, Any] = {
    **{name: from_libm(name.lower()) for name in _LIBM},
    "Abs": magnitude,
    "Add": lambda a, b: a + b,
    "And": lambda a, b: (a != 0) & (b != 0),
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseNot": lambda x: ~x,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "Ceil": ceil,
    "Celu": lambda x, alpha: maximum(0, x) + minimum(0, alpha * expm1(x / alpha)),
    "Clip": clamp,
    "Cos": cos,
    "DequantizeLinear": lambda x, scale, zero: (convert(x, np.float32) - zero) * scale,
    "Div": lambda a, b: a / b,
    "Elu": lambda x, alpha: where(x < 0, alpha * expm1(x), x),
    "Equal": lambda a, b: a == b,
    "Erf": erf,
    "Exp": exp,
    "Expm1": expm1,
    "Floor": floor,
    "FromHalf": from_half,
    "Gelu": gelu,
    "GeluTanh": gelu_tanh,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "HardSigmoid": lambda x, alpha, beta: clamp(fma(x, alpha, beta), 0, 1),
    "HardSwish": lambda x: x * clamp(fma(x, 1 / 6, 0.5), 0, 1),
    "Identity": lambda x: x,
    "IsInf": lambda x, down, up: (x == -np.inf) & (down != 0) | (x == np.inf) & (up != 0),
    "IsNaN": lambda x: x != x,
    "LeakyRelu": lambda x, slope: where(x < 0, slope * x, x),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Log": log,
    "Log1p": log1p,
    "Max": larger,
    "Min": smaller,
    "Mish": mish,
    "Mod": lambda a, b: _with_sign_of_divisor(_fmod(a, b), b),
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Not": lambda x: x == 0,
    "Or": lambda a, b: (a != 0) | (b != 0),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: maximum(0, x),
    "Remainder": _fmod,
    "Round": round_even,
    "Selu": lambda x, alpha, gamma: gamma * where(x < 0, alpha * expm1(x), x),
    "Shrink": lambda x, bias, edge: where(x < -edge, x + bias, where(x > edge, x - bias, 0)),
    "Sigmoid": sigmoid,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Sin": sin,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + magnitude(x)),
    "Sqrt": sqrt,
    "Square": lambda x: x * x,
    "Sub": lambda a, b: a - b,
    "Swish": lambda x, alpha: x * sigmoid(alpha * x),
    "Tanh": tanh,
    "ThresholdedRelu": lambda x, alpha: where(x > alpha, x, 0),
    "ToHalf": to_half,
    "Where": lambda condition, a, b: where(condition != 0, a, b),
    "Xor": lambda a, b: (a != 0) ^ (b != 0),
}


def formula(name: str, source: str, target: str) -> Any:
    """The function for a first operand of type `source` and a result of type `target`."""
    dtype = np.dtype(source)
    by_type = _shifts(8 * dtype.itemsize) | (_FOR_INTEGERS if dtype.kind in "iu" else {})
    if name == "Cast":
        function = _cast(dtype, np.dtype(target))
    elif name == "QuantizeLinear":
        function = quantizer(target)
    else:
        function = by_type.get(name) or _FORMULAS[name]
    return inline(function) if function.__module__ == __name__ else function
