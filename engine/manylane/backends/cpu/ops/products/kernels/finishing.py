"""What happens to sums on their way to memory: bounds, requantization and partial stores."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.records import Ending, Levels
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    Vector,
    clamp,
    convert,
    copy_bytes,
    inline,
    maximum,
    reinterpret,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import call_routine
from manylane.backends.cpu.vectors.narrowing import join, nearest_int, saturate


@inline
def plain_ending() -> Ending:
    """All fields are given, since machine code would leave out those that have defaults."""
    return Ending(0, 4, -np.inf, np.inf, 0, 0)


@inline
def write_floats(y: Pointer, values: Any, count: int, low: float, high: float) -> None:
    """Stores a constant `count` of vectors, within two bounds."""
    for j in range(count):
        store(typed(y, np.float32) + j * LANES, clamp(values[j], low, high))


@inline
def write_bytes(y: Pointer, values: Any, count: int, low: float, high: float) -> None:
    """The same, rounded. The bounds lie within int8 or uint8, so the low bits suit both."""
    for j in range(0, count - 1, 2):
        first, second = clamp(values[j], -np.inf, high), clamp(values[j + 1], -np.inf, high)
        words = saturate(join(nearest_int(first), nearest_int(second)), np.int16)
        store(y + j * LANES, maximum(words, np.int16(low)))
    if count % 2:
        store(y + (count - 1) * LANES, nearest_int(clamp(values[count - 1], low, high)))


@inline
def activate_pixels(ending: Ending, y: Any, pixels: int, channels: int, slopes: Floats) -> None:
    if ending.activation:
        call_routine(ending.activation, y, channels, y, channels, pixels, channels, slopes)


@inline
def real_bytes(x: Vector, levels: Levels) -> Vector:
    """Bytes less their zero point, as float32. Beside 2**23, a float's last place is one."""
    large = reinterpret(convert(x, np.int32) ^ (0x4B000000 | levels.flip), np.float32)
    return large - (0x800000 + levels.zero)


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
