"""What happens to sums on their way to memory: activations, requantization and partial stores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manylane.backends.cpu.vectors import (
    LANES,
    Pointer,
    Vector,
    clamp,
    copy_bytes,
    fma,
    inline,
    maximum,
    minimum,
    store,
    where,
)
from manylane.backends.cpu.vectors.elementary import gelu, gelu_tanh, sigmoid, tanh
from manylane.backends.cpu.vectors.narrowing import join, nearest_int, saturate

ACTIVATIONS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "none": inline(lambda x, _: x),
    "gelu": inline(lambda x, _: gelu(x)),
    "gelu_tanh": inline(lambda x, _: gelu_tanh(x)),
    "hard_swish": inline(lambda x, _: x * clamp(fma(x, 1 / 6, 0.5), 0.0, 1.0)),
    "leaky": inline(lambda x, slope: where(x < 0.0, x * slope, x)),
    "sigmoid": inline(lambda x, _: sigmoid(x)),
    "swish": inline(lambda x, _: x * sigmoid(x)),
    "tanh": inline(lambda x, _: tanh(x)),
}
"""Functions of a value and its channel's slope. Relu and Clip are every kernel's bounds."""


def writer(output: str) -> Callable[..., None]:
    """Stores a constant `count` of float32 vectors as `output`, within two bounds."""
    dtype = np.dtype(output).type

    @inline
    def write_floats(y: Pointer, values: Any, count: int, low: float, high: float) -> None:
        for j in range(count):
            store(y + j * LANES, clamp(values[j], low, high))

    @inline
    def narrow(whole: Vector, low: float) -> Vector:
        return saturate(maximum(saturate(whole, np.int16), np.int16(low)), dtype)

    @inline
    def write_bytes(y: Pointer, values: Any, count: int, low: float, high: float) -> None:
        for j in range(0, count - 1, 2):
            first, second = minimum(values[j], high), minimum(values[j + 1], high)
            store(y + j * LANES, narrow(join(nearest_int(first), nearest_int(second)), low))
        if count % 2:
            last = minimum(values[count - 1], high)
            store(y + (count - 1) * LANES, narrow(nearest_int(last), low))

    return write_floats if output == "float32" else write_bytes


@inline
def copy_few(target: Pointer, source: Pointer, nbytes: int) -> None:
    """Copies part of a tile's row with moves that overlap. Masked stores are slow on AMD."""
    if nbytes >= 16:
        for at in range(0, nbytes - 16, 16):
            copy_bytes(target + at, source + at, 16)
        copy_bytes(target + (nbytes - 16), source + (nbytes - 16), 16)
    elif nbytes >= 8:
        copy_bytes(target, source, 8)
        copy_bytes(target + (nbytes - 8), source + (nbytes - 8), 8)
    elif nbytes >= 4:
        copy_bytes(target, source, 4)
        copy_bytes(target + (nbytes - 4), source + (nbytes - 4), 4)
    else:
        target[0], target[nbytes >> 1] = source[0], source[nbytes >> 1]
        target[nbytes - 1] = source[nbytes - 1]
