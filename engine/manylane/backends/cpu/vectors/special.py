"""The rarer functions of float32 vectors, and conversions to and from float16."""

import math
from typing import Any

import numpy as np

from manylane.backends.cpu.vectors import (
    Vector,
    convert,
    fma,
    inline,
    magnitude,
    maximum,
    minimum,
    reinterpret,
    round_even,
    where,
)
from manylane.backends.cpu.vectors.elementary import exp, log, polynomial
from manylane.backends.cpu.vectors.lanewise import from_libm, mask_bits

# Taylor's series of expm1(x) / x, and of sin(x) / x in x**2
EXPM1 = tuple(1 / math.factorial(n) for n in range(8, 0, -1))
SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(6, -1, -1))


@inline
def expm1(x: Vector) -> Vector:
    return where(magnitude(x) < 0.5, x * polynomial(x, EXPM1), exp(x) - 1.0)


@inline
def log1p(x: Vector) -> Vector:
    """The quotient makes up for what the sum has rounded away."""
    total = x + 1.0
    return where((total == 1.0) | (x == np.inf), x, log(total) * (x / (total - 1.0)))


@inline
def softplus(x: Vector) -> Vector:
    return maximum(0.0, x) + log1p(exp(-magnitude(x)))


@inline
def mish(x: Vector) -> Vector:
    """tanh(log(1 + e)) is n / (n + 2), where n is e * (e + 2)."""
    e = exp(minimum(20.0, x))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def _wave(name: str, shift: float) -> Any:
    """sin(x + shift * pi). Taking whole half turns away in float64 is exact enough up to 1e6."""
    exact = from_libm(name)

    def wave(x: Vector) -> Vector:
        wide = convert(x, np.float64)
        turns = round_even(fma(wide, 1 / math.pi, shift))
        rest = convert(fma(turns - shift, -math.pi, wide), np.float32)
        rest = where(convert(turns, np.int32) & 1 == 1, -rest, rest)
        result, far = rest * polynomial(rest * rest, SINE), magnitude(x) > 1e6
        return where(far, exact(x), result) if mask_bits(far) else result

    return inline(wave)


sin, cos = _wave("sin", 0.0), _wave("cos", 0.5)


@inline
def from_half(x: Vector) -> Vector:
    """float16, given as its bits. No step has a denormal, which some CPUs are slow at."""
    bits = convert(x, np.int32)
    size = bits & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, (size & 0) + (224 << 23), 112 << 23)
    small = reinterpret(convert(size, np.float32) * 2.0**-24, np.int32)
    return reinterpret(where(size < 0x400, small, normal) | (bits ^ size) << 16, np.float32)


@inline
def to_half(x: Vector) -> Vector:
    """The bits of the nearest float16, with ties to even."""
    size = reinterpret(magnitude(x), np.int32)
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    # Beside one half, the last place of a float32 is that of a denormal float16.
    small = reinterpret(magnitude(x) + 0.5, np.int32) - 0x3F000000
    bits = where(size < 113 << 23, small, where(normal > 0x7C00, 0x7C00, normal))
    return where(x != x, 0x7E00, bits) | reinterpret(x, np.int32) >> 16 & 0x8000
