"""What Arm's products need of staged rows: their totals, and their steps in pairs."""

from typing import NamedTuple

import numpy as np

from manylane.backends.cpu.ops.products.records import ROW_WORDS, TOTAL
from manylane.backends.cpu.vectors import (
    LANES,
    Ints,
    Pointer,
    address,
    convert,
    inline,
    load,
    load_lanes,
    reduce_sum,
    store,
    typed,
)
from manylane.backends.cpu.vectors.edges import spread
from manylane.backends.cpu.vectors.shuffles import zipper

_STRIDE = 16
_by_steps = zipper(LANES // 2)


class Rows(NamedTuple):
    """As `sweep` takes them. Each has so many `segments` of `run` bytes, at its `starts`."""

    x: Pointer
    stride: int
    offsets: Ints
    starts: Ints
    number: int
    segments: int
    run: int


@inline
def note_totals(rows: Rows, factors: Pointer) -> None:
    for row in range(rows.number):
        sums, rest = spread(np.int32(0), _STRIDE), 0
        for segment in range(rows.segments):
            x = typed(_start(rows, row) + rows.starts[segment], np.int8)
            for at in range(0, rows.run & -_STRIDE, _STRIDE):
                sums += convert(load_lanes(x + at, _STRIDE), np.int32)
            for at in range(rows.run & -_STRIDE, rows.run):
                rest += x[at]
        typed(factors, np.int32)[row * ROW_WORDS + TOTAL] = reduce_sum(sums) + rest


@inline
def pair_up(rows: Rows, target: Pointer) -> None:
    """Each segment is filled up to whole steps with zeros. An odd last row is its own partner."""
    y, steps, left = typed(target, np.int64), rows.run >> 3, rows.run & 7
    for row in range(0, rows.number, 2):
        first, second = _start(rows, row), _start(rows, min(row + 1, rows.number - 1))
        for segment in range(rows.segments):
            start = rows.starts[segment]
            a, b = typed(first + start, np.int64), typed(second + start, np.int64)
            for at in range(0, steps - 1, 2):
                two = _by_steps(load(typed(a + at, np.int32)), load(typed(b + at, np.int32)))
                for half in range(2):
                    store(typed(y + 2 * (at + half), np.int32), two[half])
            if steps & 1:
                y[2 * steps - 2], y[2 * steps - 1] = a[steps - 1], b[steps - 1]
            y += 2 * steps
            if left:
                y[0], y[1] = a[steps] & (1 << 8 * left) - 1, b[steps] & (1 << 8 * left) - 1
                y += 2


@inline
def _start(rows: Rows, row: int) -> Pointer:
    return rows.x + (rows.offsets[row] if address(rows.offsets) else row * rows.stride)
