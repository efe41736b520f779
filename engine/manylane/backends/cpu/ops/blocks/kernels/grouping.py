"""Staging the rows of a product with block weights, group by group."""

import numpy as np

from manylane.backends.cpu.ops.blocks.records import HALF_GROUP, StageStep
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    address,
    fma,
    inline,
    item_range,
    kernel,
    load,
    load_lanes,
    maximum,
    reduce_max,
    reduce_sum,
    reinterpret,
    splat,
    sqrt,
    store,
    typed,
)
from manylane.backends.cpu.vectors.edges import spread
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.narrowing import nearest_int, saturate
from manylane.backends.cpu.vectors.shuffles import rearranger

_LEAST_PEAK = int(np.float32(1e-30).view(np.int32))
"""The reciprocal of a much smaller one would overflow."""


def stage(bits: int, rounded: bool) -> Entry:
    middle = float(1 << bits - 1)
    # A word's low halves of bytes are its even codes, and meet four bytes of x at once.
    order = (0, 2, 4, 6, 1, 3, 5, 7) if bits == 4 else range(8)
    as_codes_lie = rearranger([first + at for first in (0, 8) for at in order])

    @inline
    def as_bytes(y: Pointer, x: Floats, length: int) -> None:
        """Magnitudes are compared as integers, so that a NaN is the peak, and spoils the group."""
        peaks = spread(np.int32(_LEAST_PEAK), HALF_GROUP)
        for at in range(0, length, HALF_GROUP):
            peaks = maximum(peaks, load_lanes(typed(x + at, np.int32), HALF_GROUP) & 0x7FFFFFFF)
        peak = reinterpret(spread(reduce_max(peaks), 1), np.float32)
        factor, sums = reduce_sum(127.0 / peak), spread(np.int32(0), HALF_GROUP)
        for at in range(0, length, HALF_GROUP):
            steps = nearest_int(load_lanes(x + at, HALF_GROUP) * factor)
            store(typed(y + at, np.int8), as_codes_lie(saturate(steps, np.int8)))
            sums += steps
        worth = typed(y + length, np.float32)
        worth[0] = reduce_sum(peak / 127.0)
        worth[1] = worth[0] * np.float32(-middle) * np.float32(reduce_sum(sums))

    @inline
    def as_floats(y: Pointer, x: Floats, length: int) -> None:
        target, sums = typed(y, np.float32), splat(np.float32(0))
        for at in range(0, length, LANES):
            store(target + at, load(x + at))
            sums += load(x + at)
        target[length], target[length + 1] = 1.0, reduce_sum(sums * -middle)

    write = as_bytes if rounded else as_floats

    @kernel
    def run(item: int, scratch: Floats, p: StageStep) -> None:
        count, length = p.groups.number, p.groups.length
        for row in item_range(item, p.chunk, p.rows):
            _padded(scratch, p.x + row * p.depth, count * length, p)
            for group in range(count):
                y = p.y + (row * count + group) * p.groups.staged_bytes
                write(y, scratch + group * length, length)

    return run


@inline
def _padded(y: Floats, x: Floats, length: int, p: StageStep) -> None:
    squares = splat(np.float32(0))
    for at in range(0, length, LANES):
        values = load(x + at, p.depth - at)
        squares = fma(values, values, squares)
        store(y + at, values)
    if address(p.gains):
        factor = 1.0 / sqrt(splat(reduce_sum(squares) / np.float32(p.depth) + p.epsilon))
        for at in range(0, p.depth, LANES):
            store(y + at, load(y + at) * factor * load(p.gains + at, p.depth - at), p.depth - at)
