"""Elementary functions of float32 vectors, good to a few units in the last place.

The polynomials are minimax fits, highest power first. NaN and the infinities give what NumPy
gives. Where the tail of a sigmoid or a GELU is too small for a normal float32, it is zero.
"""

import math

import numpy as np

from manylane.backends.cpu.vectors import (
    Vector,
    clamp,
    convert,
    fma,
    inline,
    magnitude,
    maximum,
    minimum,
    reinterpret,
    splat,
    where,
    with_sign,
)

LOG2_E, LN_2, SQRT_2 = math.log2(math.e), math.log(2), math.sqrt(2)
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer and leaves a biased exponent

# 2**x on [-1/2, 1/2]
EXP2 = (0.00132647661, 0.00967151114, 0.055507336, 0.240222421, 0.693146978, 1.0)
# log2(erfc(x / sqrt(2))) / x on [0, 5.3]; it keeps falling up to 14, where the tail underflows
TAIL = (
    -9.11085027e-07,
    4.33298837e-05,
    -0.000800061086,
    0.00808188734,
    -0.0532964709,
    -0.458926172,
    -1.15113671,
)
# erf(x) / x in x**2, for x up to 1/2
ERF = (-0.0244011975, 0.112460763, -0.376107762, 1.12837902)
# (expm1(2 * x) / 2 - x) / x**2, for x within ln(2) / 4 of zero
GROWTH = (0.044611555, 0.133868173, 0.333330823, 0.666661645, 1.00000001)
# 2 * atanh(x) / x in x**2, for x up to 0.172
ATANH = (0.299295061, 0.399746464, 0.666668174, 2.0)


@inline
def polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    total = splat(np.float32(coefficients[0]))
    for index in range(1, len(coefficients)):
        total = fma(total, x, coefficients[index])
    return total


@inline
def exp2_negative(x: Vector) -> Vector:
    """2**x for x below 127, which is all that softmax and the activations need."""
    x = maximum(-127.0, x)
    rounded = x + ROUNDER
    power = reinterpret(reinterpret(rounded, np.int32) << 23, np.float32)
    return power * polynomial(x - (rounded - ROUNDER), EXP2)


@inline
def exp(x: Vector) -> Vector:
    x = clamp(x, -105.0, 89.0)
    whole = fma(x, LOG2_E, ROUNDER) - ROUNDER
    # ln 2 in two parts, of which the first times a small integer is exact.
    rest = fma(whole, 0.693359375 - LN_2, fma(whole, -0.693359375, x)) * LOG2_E
    # The power in two factors, since near either end of the range it is no normal number itself.
    exponent = convert(whole, np.int32)
    half = exponent >> 1
    return polynomial(rest, EXP2) * _power_of_two(half) * _power_of_two(exponent - half)


@inline
def _power_of_two(exponent: Vector) -> Vector:
    return reinterpret(exponent + 127 << 23, np.float32)


@inline
def log(x: Vector) -> Vector:
    is_denormal = x < 2.0**-126
    bits = reinterpret(where(is_denormal, x * 2.0**23, x), np.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = reinterpret(bits - (exponent << 23), np.float32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    whole = convert(where(is_denormal, exponent - 23, exponent), np.float32)
    result = fma(whole, LN_2, ratio * polynomial(ratio * ratio, ATANH))
    special = where(x == 0.0, -np.inf, where(x < 0.0, np.nan, x))
    return where((x > 0.0) & (x < np.inf), result, special)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / _one_plus_decay(x)


@inline
def swish(x: Vector) -> Vector:
    return x / _one_plus_decay(x)


@inline
def _one_plus_decay(x: Vector) -> Vector:
    """1 + exp(-x). At the ends of the clamp, the power of two is infinity and zero."""
    x = clamp(x, -88.7, 88.0)
    rounded = fma(x, -LOG2_E, ROUNDER)
    power = reinterpret(reinterpret(rounded, np.int32) << 23, np.float32)
    return fma(power, polynomial(fma(x, -LOG2_E, ROUNDER - rounded), EXP2), 1.0)


@inline
def tanh(x: Vector) -> Vector:
    """By way of half of exp(2x) - 1, whose one is taken off where that loses nothing."""
    size = minimum(10.0, magnitude(x))
    rounded = fma(size, 2 * LOG2_E, ROUNDER)
    power = reinterpret(reinterpret(rounded, np.int32) << 23, np.float32)
    rest = fma(rounded - ROUNDER, -LN_2 / 2, size)
    half = fma(power, fma(rest * rest, polynomial(rest, GROWTH), rest), fma(power, 0.5, -0.5))
    return with_sign(half / (half + 1.0), x)


@inline
def erf(x: Vector) -> Vector:
    far = with_sign(fma(_normal_tail(x * SQRT_2), -2.0, 1.0), x)
    return where(magnitude(x) < 0.5, x * polynomial(x * x, ERF), far)


@inline
def gelu(x: Vector) -> Vector:
    tail = _normal_tail(x)
    return x * where(x > 0.0, 1.0 - tail, tail)


@inline
def gelu_tanh(x: Vector) -> Vector:
    return x / _one_plus_decay(x * fma(x * x, 0.044715 * GELU_SLOPE, GELU_SLOPE))


@inline
def _normal_tail(x: Vector) -> Vector:
    """The chance that a standard normal variable exceeds |x|."""
    distance = minimum(14.0, magnitude(x))
    return exp2_negative(fma(distance, polynomial(distance, TAIL), -1.0))
