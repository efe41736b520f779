"""softmax(Q @ K * scale + mask) @ V, for a few queries at a time, so that scores stay in cache.

Everything is computed transposed, with a query in each lane. Keys and values are then read where
they are, whatever their strides, and the softmax needs no reduction across lanes.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.attention.records import AttentionStep, Strides
from manylane.backends.cpu.ops.products.kernels.registers import accumulator, by_count, even_parts
from manylane.backends.cpu.vectors import (
    LANES,
    TARGET,
    Floats,
    address,
    inline,
    kernel,
    load,
    local,
    maximum,
    splat,
    store,
    transpose,
    typed,
    where,
)
from manylane.backends.cpu.vectors.elementary import LOG2_E, exp2_negative
from manylane.backends.cpu.weights.formats import Format

ROWS, VECTORS = 6 if TARGET.registers == 16 else 8, 2
QUERIES, SIZE = VECTORS * LANES, ROWS * VECTORS
_accumulate = accumulator(Format.FLOAT32, VECTORS)


@kernel
def attention(item: int, scratch: Floats, p: AttentionStep) -> None:
    """K is [depth, keys] and V is [keys, width]. Q and y have a column stride of one."""
    q, k, v, mask, y = p.q, p.k, p.v, p.mask, p.y
    rest, block = divmod(item, (p.queries + p.chunk - 1) // p.chunk)
    batch, head = divmod(rest, p.heads)
    q, k, v = (
        _head(q, p.q_at, batch, head),
        _head(k, p.k_at, batch, head),
        _head(v, p.v_at, batch, head),
    )
    mask, y = _head(mask, p.mask_at, batch, head), _head(y, p.y_at, batch, head)
    panel, scores = scratch, scratch + (max(p.depth, p.width) + LANES) * QUERIES
    peaks, totals = local(splat(np.float32(0)), VECTORS), local(splat(np.float32(0)), VECTORS)
    for first in range(block * p.chunk, min(p.queries, (block + 1) * p.chunk), QUERIES):
        count = min(QUERIES, p.queries - first)
        _to_lanes(panel, q + first * p.q_at.row, p.q_at.row, count, p.depth, p.scale)
        _start_scores(scores, mask + first * p.mask_at.row, p.mask_at, count, p.keys)
        _multiply(scores, k, p.k_at.column, p.k_at.row, p.keys, p.depth, panel, True)
        _exponentiate(scores, p.keys, peaks, totals)
        _multiply(panel, v, p.v_at.column, p.v_at.row, p.width, p.keys, scores, False)
        _from_lanes(y + first * p.y_at.row, p.y_at.row, count, p.width, panel, totals, p.zero_nans)


@inline
def _head(tensor: Floats, at: Strides, batch: int, head: int) -> Floats:
    return tensor + (batch * at.batch + head * at.head)


@inline
def _to_lanes(panel: Floats, x: Floats, stride: int, count: int, length: int, scale: float) -> None:
    """panel[i, query] = x[query, i] * scale. Spare lanes repeat the last query."""
    square = local(splat(np.float32(0)), LANES)
    for first in range(0, QUERIES, LANES):
        for at in range(0, length, LANES):
            for lane in range(LANES):
                square[lane] = load(x + min(first + lane, count - 1) * stride + at, length - at)
            transpose(square)
            for i in range(LANES):
                store(panel + (at + i) * QUERIES + first, square[i] * scale)


@inline
def _from_lanes(
    y: Floats, stride: int, count: int, length: int, panel: Floats, totals: Any, zero_nans: int
) -> None:
    square = local(splat(np.float32(0)), LANES)
    for first in range(0, count, LANES):
        share = 1.0 / totals[first // LANES]
        is_void = (share != share) & (splat(np.int32(zero_nans)) != 0)
        for at in range(0, length, LANES):
            for i in range(LANES):
                square[i] = where(is_void, 0.0, load(panel + (at + i) * QUERIES + first) * share)
            transpose(square)
            for lane in range(LANES):
                if first + lane < count:
                    store(y + (first + lane) * stride + at, square[lane], length - at)


@inline
def _start_scores(scores: Floats, mask: Floats, at: Strides, count: int, keys: int) -> None:
    if at.row and at.column:
        _to_lanes(scores, mask, at.row, count, keys, np.float32(1))
    elif at.row:
        for key in range(keys):
            for query in range(QUERIES):
                scores[key * QUERIES + query] = mask[min(query, count - 1) * at.row]
    else:
        for key in range(keys):
            value = splat(mask[key * at.column] if address(mask) else np.float32(0))
            for j in range(VECTORS):
                store(scores + key * QUERIES + j * LANES, value)


@inline
def _tile(
    rows: int,
    y: Floats,
    x: Floats,
    row_stride: int,
    stride: int,
    depth: int,
    panel: Floats,
    add: bool,
) -> None:
    sums, starts = local(splat(np.float32(0)), SIZE), local(x, ROWS)
    for i in range(rows):
        starts[i] = x + i * row_stride
    for i in range(rows * VECTORS):
        sums[i] = load(y + i * LANES) if add else splat(np.float32(0))
    weights = typed(panel, np.uint8)
    _accumulate(sums, rows, starts, stride, depth, weights, weights, None)
    for i in range(rows * VECTORS):
        store(y + i * LANES, sums[i])


_run_tile = by_count(_tile, ROWS)


@inline
def _multiply(
    y: Floats,
    x: Floats,
    row_stride: int,
    stride: int,
    rows: int,
    depth: int,
    panel: Floats,
    add: bool,
) -> None:
    parts, size, larger = even_parts(rows, ROWS)
    for part in range(parts):
        count = size + (part < larger)
        _run_tile(count, (y, x, row_stride, stride, depth, panel, add))
        y, x = y + count * QUERIES, x + count * row_stride


@inline
def _exponentiate(scores: Floats, keys: int, peaks: Any, totals: Any) -> None:
    for j in range(VECTORS):
        peaks[j], totals[j] = splat(np.float32(-np.inf)), splat(np.float32(0))
    for key in range(keys):
        for j in range(VECTORS):
            peaks[j] = maximum(load(scores + key * QUERIES + j * LANES), peaks[j])
    for key in range(keys):
        for j in range(VECTORS):
            place = scores + key * QUERIES + j * LANES
            power = exp2_negative((load(place) - peaks[j]) * LOG2_E)
            totals[j] += power
            store(place, power)
