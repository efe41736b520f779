"""Products with few rows or few columns, which read their large operand once, where it is."""

import numpy as np

from manylane.backends.cpu.ops.computed.records import FEW, Sizes, ThinStep
from manylane.backends.cpu.ops.products.kernels.counts import by_count
from manylane.backends.cpu.ops.products.kernels.matrices import matrix_at
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    fma,
    inline,
    item_range,
    kernel,
    load,
    local,
    reduce_sum,
    splat,
    store,
    typed,
)

STREAMS = 8  # rows of the right operand that are read side by side
CHAINS = FEW


@kernel
def few_rows(item: int, scratch: Pointer, p: ThinStep) -> None:
    """Each row of `b` is scaled and added to sums that stay in the nearest cache."""
    sizes, sums = p.sizes, typed(scratch, np.float32)
    whole = sizes.depth - sizes.depth % STREAMS
    for index in item_range(item, sizes.chunk, sizes.total):
        matrix, block = divmod(index, sizes.blocks)
        first = block * sizes.block
        width = min(sizes.block, sizes.columns - first)
        pitch = width + LANES - 1 & -LANES
        a, b = p.a + matrix_at(p.a_batch, matrix), p.b + matrix_at(p.b_batch, matrix) + first
        for at in range(0, sizes.rows * pitch, LANES):
            store(sums + at, splat(np.float32(0)))
        for k in range(0, whole, STREAMS):
            for row in range(sizes.rows):
                factors, lines = a + row * sizes.depth + k, b + k * sizes.columns
                _add_lines(STREAMS, sums + row * pitch, factors, lines, sizes.columns, width)
        for k in range(whole, sizes.depth):
            for row in range(sizes.rows):
                factors, lines = a + row * sizes.depth + k, b + k * sizes.columns
                _add_lines(1, sums + row * pitch, factors, lines, sizes.columns, width)
        for row in range(sizes.rows):
            y = p.y + (matrix * sizes.rows + row) * sizes.columns + first
            for at in range(0, width, LANES):
                store(y + at, load(sums + row * pitch + at), width - at)


@inline
def _add_lines(count: int, sums: Floats, a: Floats, b: Floats, stride: int, width: int) -> None:
    factors, whole = local(splat(np.float32(0)), STREAMS), width & -LANES
    for k in range(count):
        factors[k] = splat(a[k])
    for at in range(0, whole, LANES):
        total = load(sums + at)
        for k in range(count):
            total = fma(factors[k], load(b + k * stride + at), total)
        store(sums + at, total)
    if whole < width:
        total = load(sums + whole)
        for k in range(count):
            total = fma(factors[k], load(b + k * stride + whole, width - whole), total)
        store(sums + whole, total)


@inline
def _dots(columns: int, y: Floats, a: Floats, b: Floats, rows: int, sizes: Sizes) -> None:
    """`b` is transposed. Few columns have too few sums to hide their latency, so they are split."""
    depth, ways = sizes.depth, CHAINS // columns
    sums, whole = local(splat(np.float32(0)), CHAINS), depth - depth % (ways * LANES)
    for _ in range(rows):
        for at in range(ways * columns):
            sums[at] = splat(np.float32(0))
        for start in range(0, whole, ways * LANES):
            for way in range(ways):
                values = load(a + start + way * LANES)
                for j in range(columns):
                    other = load(b + j * depth + start + way * LANES)
                    sums[way * columns + j] = fma(values, other, sums[way * columns + j])
        for at in range(whole, depth, LANES):
            values = load(a + at, depth - at)
            for j in range(columns):
                sums[j] = fma(values, load(b + j * depth + at, depth - at), sums[j])
        for j in range(columns):
            total = sums[j]
            for way in range(1, ways):
                total += sums[way * columns + j]
            y[j] = reduce_sum(total)
        a, y = a + depth, y + columns


_dots_of = by_count(_dots, FEW)


@kernel
def few_columns(item: int, scratch: Pointer, p: ThinStep) -> None:
    """Each result is a dot product, for which the columns of `b` are first made contiguous."""
    sizes = p.sizes
    for index in item_range(item, sizes.chunk, sizes.total):
        matrix, block = divmod(index, sizes.blocks)
        first, b = block * sizes.block, p.b + matrix_at(p.b_batch, matrix)
        if sizes.columns > 1:
            lines = typed(scratch, np.float32)
            for j in range(sizes.columns):
                for k in range(sizes.depth):
                    lines[j * sizes.depth + k] = b[k * sizes.columns + j]
            b = lines
        a = p.a + matrix_at(p.a_batch, matrix) + first * sizes.depth
        y = p.y + (matrix * sizes.rows + first) * sizes.columns
        _dots_of(sizes.columns, (y, a, b, min(sizes.block, sizes.rows - first), sizes))
