"""Arithmetic sequences and cumulative sums."""

import numpy as np

from manylane.backends.cpu.ops.movement.kernels.rows import locate
from manylane.backends.cpu.ops.reductions.records import CumSumStep, RangeStep
from manylane.backends.cpu.vectors import (
    LANES,
    item_range,
    kernel,
    load,
    local,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry


def arithmetic(dtype: str) -> Entry:
    """`terms` holds the first term and the difference, in 64 bits."""
    element = getattr(np, dtype)
    wide = np.float64 if np.dtype(dtype).kind == "f" else np.int64

    @kernel
    def arithmetic(item: int, p: RangeStep) -> None:
        first, difference = typed(p.terms, wide)[0], typed(p.terms, wide)[1]
        for at in item_range(item, p.chunk, p.length):
            typed(p.y, element)[at] = first + at * difference

    return arithmetic


def running_sum(dtype: str) -> Entry:
    """Each lap adds `span` positions to a cumulative sum, going on from what is in `y` already.

    A tile's columns are contiguous, and its rows `down` elements apart. Position zero is at the
    element `origin`, and each is `stride` elements on.
    """
    element = getattr(np, dtype)

    @kernel
    def running_sum(item: int, lap: int, p: CumSumStep) -> None:
        stride = p.stride
        first, last = lap * p.span, min((lap + 1) * p.span, p.length)
        offset, zero = local(item, 1), element(0)
        for tile in item_range(item, p.tiles.chunk, p.tiles.total):
            rows, width = locate(p.tiles, tile, offset, 1)
            for row in range(rows):
                start = offset[0] + p.origin + row * p.down
                terms, sums = typed(p.x, element) + start, typed(p.y, element) + start
                whole = width - width % LANES
                for position in range(first, last if whole else first):
                    for at in range(position * stride, position * stride + whole, LANES):
                        totals = load(sums + (at - stride)) if position else splat(zero)
                        if position >= p.exclusive:
                            totals += load(terms + (at - p.exclusive * stride))
                        store(sums + at, totals)
                for column in range(whole, width):
                    total = sums[column + (first - 1) * stride] if first else zero
                    for position in range(first, last):
                        if position >= p.exclusive:
                            total = element(
                                total + terms[column + (position - p.exclusive) * stride]
                            )
                        sums[column + position * stride] = total

    return running_sum
