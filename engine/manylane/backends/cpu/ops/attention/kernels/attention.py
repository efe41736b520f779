"""softmax(Q @ K * scale + mask) @ V, for a few queries at a time, so that scores stay in cache.

Everything is computed transposed, with a query in each lane. Keys and values are then read where
they are, whatever their strides, and the softmax needs no reduction across lanes.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.attention.kernels.scoring import (
    capped,
    head_of,
    keys_seen,
    scale_of,
    sink_of,
)
from manylane.backends.cpu.ops.attention.records import AttentionStep, Strides
from manylane.backends.cpu.ops.products.kernels.counts import by_count, even_parts
from manylane.backends.cpu.ops.products.kernels.registers import accumulator
from manylane.backends.cpu.vectors import (
    LANES,
    TARGET,
    Floats,
    Vector,
    address,
    fma,
    inline,
    kernel,
    load,
    local,
    maximum,
    minimum,
    reduce_any,
    reduce_min,
    splat,
    store,
    transpose,
    typed,
    where,
)
from manylane.backends.cpu.vectors.elementary import LOG2_E, exp2_negative
from manylane.backends.cpu.vectors.shuffles import broadcast, four_at
from manylane.backends.cpu.weights.formats import Format

ROWS, VECTORS = 6 if TARGET.registers == 16 else 8, 2
QUERIES, SIZE = VECTORS * LANES, ROWS * VECTORS
HIDDEN, FAINT = -3e38, -1e30
"""A key with a mask below the first has no weight, beside one with a mask above the second."""
_accumulate, _BY_LANE = accumulator(Format.FLOAT32, VECTORS), TARGET.is_neon


@kernel
def attention(item: int, scratch: Floats, p: AttentionStep) -> None:
    x, sizes, scoring = p.operands, p.sizes, p.scoring
    rest, block = divmod(item, (sizes.queries + p.chunk - 1) // p.chunk)
    batch, head = divmod(rest, sizes.heads)
    q, y = head_of(x.q, x.q_at, batch, head), head_of(x.y, x.y_at, batch, head)
    k = head_of(x.k, x.k_at, batch, head // sizes.group)
    v = head_of(x.v, x.v_at, batch, head // sizes.group)
    mask = head_of(x.mask, x.mask_at, batch, head)
    panel, room = scratch, scratch + (max(sizes.depth, sizes.width) + LANES) * QUERIES
    peaks, totals = local(splat(np.float32(0)), VECTORS), local(splat(np.float32(0)), VECTORS)
    scale = scale_of(scoring, sizes)
    for first in range(block * p.chunk, min(sizes.queries, (block + 1) * p.chunk), QUERIES):
        count = min(QUERIES, sizes.queries - first)
        start = keys_seen(scoring, sizes, batch, first)[0]
        keys = keys_seen(scoring, sizes, batch, first + count - 1)[1] - start
        _to_lanes(panel, q + first * x.q_at.row, x.q_at.row, count, sizes.depth, scale)
        biases = mask + (first * x.mask_at.row + start * x.mask_at.column)
        scores = room
        _start_scores(scores, biases, x.mask_at, count, keys)
        if address(mask) and not scoring.causal:
            skipped, keys = _without_hidden_ends(room, keys, peaks)
            start, scores = start + skipped, room + skipped * QUERIES
        products = scores + (keys * QUERIES if scoring.softcap else 0)
        _multiply(
            products, k + start * x.k_at.column, x.k_at.column, x.k_at.row, keys, sizes.depth,
            panel, not scoring.softcap,
        )  # fmt: skip
        for at in range(0, keys * QUERIES if scoring.softcap else 0, LANES):
            store(scores + at, load(scores + at) + capped(load(products + at), scoring.softcap))
        for query in range(count if scoring.causal else 0):
            low, high = keys_seen(scoring, sizes, batch, first + query)
            _hide(scores + query, 0, low - start)
            _hide(scores + query, high - start, keys)
        _exponentiate(scores, keys, sink_of(scoring, head), peaks, totals)
        values = v + start * x.v_at.row
        _multiply(panel, values, x.v_at.column, x.v_at.row, sizes.width, keys, scores, False)
        target = y + first * x.y_at.row
        _from_lanes(target, x.y_at.row, count, sizes.width, panel, totals, scoring.zero_nans)


@inline
def _hide(scores: Floats, first: int, end: int) -> None:
    for key in range(first, end):
        scores[key * QUERIES] = -np.inf


@inline
def _without_hidden_ends(masks: Floats, keys: int, peaks: Any) -> tuple[int, int]:
    """How many keys at the start the masks hide from all the queries, and how many count then."""
    first, end = 0, keys
    while end and not _shows(masks + (end - 1) * QUERIES):
        end -= 1
    while first < end and not _shows(masks + first * QUERIES):
        first += 1
    if end - first < keys:
        _find_peaks(masks + first * QUERIES, end - first, np.float32(-np.inf), peaks)
        if reduce_min(minimum(peaks[0], peaks[1])) > FAINT:
            return first, end - first
    return 0, keys


@inline
def _shows(masks: Floats) -> bool:
    return reduce_any(~((load(masks) < HIDDEN) & (load(masks + LANES) < HIDDEN)))


@inline
def _to_lanes(
    panel: Floats, x: Floats, stride: int, count: int, length: int, scale: Vector
) -> None:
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
        _to_lanes(scores, mask, at.row, count, keys, splat(np.float32(1)))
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
    if _BY_LANE and row_stride == 1 and rows % LANES == 0:
        for k in range(depth):
            for first in range(0, rows & -LANES, LANES):
                four = four_at(x + k * stride + first)
                for at in range(first * VECTORS, (first + LANES) * VECTORS):
                    queries = load(panel + k * QUERIES + at % VECTORS * LANES)
                    sums[at] = fma(broadcast(four, at // VECTORS - first), queries, sums[at])
    else:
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
def _find_peaks(scores: Floats, keys: int, least: float, peaks: Any) -> None:
    for j in range(VECTORS):
        peaks[j] = splat(least)
    for key in range(keys):
        for j in range(VECTORS):
            peaks[j] = maximum(load(scores + key * QUERIES + j * LANES), peaks[j])


@inline
def _exponentiate(scores: Floats, keys: int, sink: float, peaks: Any, totals: Any) -> None:
    _find_peaks(scores, keys, sink, peaks)
    for j in range(VECTORS):
        totals[j] = exp2_negative((sink - peaks[j]) * LOG2_E) if keys else splat(np.float32(1))
    for key in range(keys):
        for j in range(VECTORS):
            place = scores + key * QUERIES + j * LANES
            power = exp2_negative((load(place) - peaks[j]) * LOG2_E)
            totals[j] += power
            store(place, power)
