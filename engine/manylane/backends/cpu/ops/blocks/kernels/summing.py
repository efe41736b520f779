"""How the products of half a group are summed, by the instructions that the target has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.blocks.records import HALF_GROUP
from manylane.backends.cpu.ops.products.kernels.counts import MOST_ROWS
from manylane.backends.cpu.vectors import (
    LANES,
    TARGET,
    Pointer,
    Vector,
    convert,
    fma,
    inline,
    load,
    local,
    reinterpret,
    splat,
    typed,
)
from manylane.backends.cpu.vectors.dots import (
    dot_bytes,
    dot_signed_bytes,
    dot_words,
    pair_sums,
    quad_sums,
)
from manylane.backends.cpu.vectors.edges import spread
from manylane.backends.cpu.vectors.shuffles import broadcast, four_at

COLUMNS, _BYTES = 2 * LANES, 4 * LANES


class Sums(NamedTuple):
    """The sum of no products, of one more, and as floats. A tile has so many `rows` of them."""

    none: Callable[[], Vector]
    add: Callable[[Vector, Vector, Vector], Vector]
    total: Callable[[Vector], Vector]
    rows: int = 4 if TARGET.registers == 16 else 6


@inline
def _as_shorts(quads: Vector) -> Vector:
    return convert(reinterpret(quads, np.int8), np.int16)


_FLOATS = Sums(
    lambda: splat(np.float32(0)),
    lambda codes, x, sums: fma(convert(codes, np.float32), reinterpret(x, np.float32), sums),
    lambda sums: sums,
)
_INTEGERS = Sums(
    lambda: splat(np.int32(0)),
    lambda codes, x, sums: dot_bytes(codes, x, sums),
    lambda sums: convert(sums, np.float32),
)
_SIGNED = _INTEGERS._replace(add=lambda codes, x, sums: dot_signed_bytes(x, codes, sums))
# Sixteen products of four bits and a byte fit in 16 bits, so they are widened once for a group.
_SHORTS = Sums(
    lambda: reinterpret(splat(np.int32(0)), np.int16),
    lambda codes, x, sums: sums + pair_sums(codes, x),
    lambda sums: convert(dot_words(sums, splat(np.int32(0x10001)), splat(np.int32(0))), np.float32),
)
_LONG_SHORTS = Sums(
    lambda: spread(np.int16(0), _BYTES),
    lambda codes, x, sums: sums + _as_shorts(codes) * _as_shorts(x),
    lambda sums: convert(quad_sums(sums), np.float32),
    rows=4,
)


def sums_for(bits: int, rounded: bool) -> Sums:
    if not rounded:
        return _FLOATS
    if not TARGET.is_neon:
        return _INTEGERS if TARGET.byte_dot or bits == 8 else _SHORTS
    if TARGET.has("dotprod"):  # What `smmla` would save goes on pairing the rows and the codes.
        return _SIGNED
    return _SIGNED._replace(rows=4) if bits == 8 else _LONG_SHORTS


def is_centred(bits: int, rounded: bool) -> bool:
    """Arm multiplies signed bytes, so codes of eight bits have their middle taken off first."""
    return TARGET.is_neon and rounded and bits == 8


def adder(bits: int, rounded: bool) -> Callable[..., None]:
    """For a constant number of `rows` of x, and two vectors of columns."""
    # A lane of x is four bytes or one float, and a word of codes has so many `parts` to match.
    parts, words = (8 if rounded else 32) // bits, HALF_GROUP * bits // 32
    mask = ((1 << bits) - 1) * (0x01010101 if rounded else 1)
    sign, add = 0x80808080 * is_centred(bits, rounded), inline(sums_for(bits, rounded).add)

    @inline
    def unpack(codes: Pointer, step: int, side: int) -> Vector:
        word = load(typed(codes, np.int32) + step // parts * COLUMNS + side * LANES)
        return word >> step % parts * bits & mask ^ sign

    @inline
    def add_half(rows: int, sums: Any, x: Pointer, stride: int, codes: Pointer) -> None:
        fours = local(four_at(typed(codes, np.int32)), MOST_ROWS)
        for step in range(words * parts):
            left, right = unpack(codes, step, 0), unpack(codes, step, 1)
            for i in range(rows):
                if step % 4 == 0:
                    fours[i] = four_at(typed(x + i * stride, np.int32) + step)
                values = broadcast(fours[i], step % 4)
                sums[2 * i] = add(left, values, sums[2 * i])
                sums[2 * i + 1] = add(right, values, sums[2 * i + 1])

    return add_half
