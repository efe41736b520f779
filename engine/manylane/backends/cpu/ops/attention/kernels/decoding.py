"""Attention for a few queries, whose time goes on reading the keys and values.

An item has all the heads and a chunk of the keys, which in a cache are one run of memory. For each
head and query it leaves a *partial*: the weighted values, the peak score and the total weight. A
second lap merges those of the chunks.
"""

import numpy as np

from manylane.backends.cpu.ops.attention.kernels.scoring import (
    capped,
    head_of,
    keys_seen,
    scale_of,
    sink_of,
)
from manylane.backends.cpu.ops.attention.records import AttentionStep, Sizes, Strides
from manylane.backends.cpu.ops.products.kernels.counts import by_count
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    address,
    first_lanes,
    fma,
    inline,
    kernel,
    load,
    local,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
    transpose,
    where,
)
from manylane.backends.cpu.vectors.elementary import LOG2_E, exp2_negative

STRIP = 8
"""How many vectors of a head's values are summed at once."""
AHEAD, LINE = 16, 16
"""How many keys ahead to prefetch, and the floats of a cache line."""


@kernel
def attend(item: int, lap: int, scratch: Floats, p: AttentionStep) -> None:
    """Keys and values are contiguous within a head."""
    sizes = p.sizes
    chunks, rows = (sizes.keys + p.chunk - 1) // p.chunk, sizes.queries * sizes.heads
    batch, chunk = divmod(item, chunks)
    pitch = sizes.width + 2
    partials = p.partials + batch * chunks * rows * pitch
    for query in range(0 if lap else sizes.queries):
        first, end = keys_seen(p.scoring, sizes, batch, query)
        first, end = max(first, chunk * p.chunk), min(end, (chunk + 1) * p.chunk)
        own = partials + (chunk * rows + query * sizes.heads) * pitch
        _score(p, scratch, batch, query, first, end)
        for head in range(sizes.heads):
            _weigh(scratch + head * p.chunk, end - first, own + head * pitch, sizes.width)
        _mix(p, scratch, batch, first, end, own)
    if lap or chunks == 1:
        for row in range(chunk * rows // chunks, (chunk + 1) * rows // chunks):
            _merge(p, batch, row, partials + row * pitch, chunks, rows * pitch)


@inline
def _score(p: AttentionStep, scores: Floats, batch: int, query: int, first: int, end: int) -> None:
    """scores[head, key - first], up to a whole number of vectors."""
    x, sizes, zero = p.operands, p.sizes, splat(np.float32(0))
    sums, keys, whole = local(zero, LANES), local(x.k, LANES), sizes.depth & -LANES
    left, scale = sizes.depth - whole, scale_of(p.scoring, sizes)
    for key in range(first, end, LANES):
        for shared in range(sizes.heads // sizes.group):
            k = head_of(x.k, x.k_at, batch, shared) + key * x.k_at.column
            for lane in range(LANES):
                keys[lane] = k + min(lane, end - key - 1) * x.k_at.column
            for member in range(sizes.group):
                head = shared * sizes.group + member
                q = head_of(x.q, x.q_at, batch, head) + query * x.q_at.row
                _fetch(k, x.k_at.column, sizes.depth, member, sizes)
                for lane in range(LANES):
                    sums[lane] = zero
                for at in range(0, whole, LANES):
                    for lane in range(LANES):
                        sums[lane] = fma(load(keys[lane] + at), load(q + at), sums[lane])
                if left:
                    rest = load(q + whole, left)
                    for lane in range(LANES):
                        sums[lane] = fma(load(keys[lane] + whole, left), rest, sums[lane])
                transpose(sums)
                even, odd = sums[0], sums[1]
                for lane in range(2, LANES, 2):
                    even, odd = even + sums[lane], odd + sums[lane + 1]
                total = (even + odd) * scale
                if p.scoring.softcap:
                    total = capped(total, p.scoring.softcap)
                if address(x.mask):
                    mask = head_of(x.mask, x.mask_at, batch, head) + query * x.mask_at.row
                    total += load(mask + key, end - key) if x.mask_at.column else splat(mask[0])
                total = where(first_lanes(end - key), total, -np.inf)
                store(scores + head * p.chunk + (key - first), total)


@inline
def _fetch(rows: Floats, stride: int, length: int, member: int, sizes: Sizes) -> None:
    """Each head of a group asks for its share of the later rows, so that memory never rests."""
    for row in range(AHEAD + member, AHEAD + LANES, sizes.group):
        for at in range(0, length, LINE):
            prefetch(rows + row * stride + at)


@inline
def _weigh(scores: Floats, count: int, partial: Floats, width: int) -> None:
    """Turns scores into weights, and begins a partial."""
    peaks, totals = splat(np.float32(-np.inf)), splat(np.float32(0))
    for at in range(0, count, LANES):
        peaks = maximum(load(scores + at), peaks)
    peak = reduce_max(peaks)
    origin = peak if peak > -np.inf else np.float32(0)
    for at in range(0, count, LANES):
        weights = exp2_negative((load(scores + at) - origin) * LOG2_E)
        totals += weights
        store(scores + at, weights)
    for at in range(0, width, LANES):
        store(partial + at, splat(np.float32(0)), width - at)
    partial[width], partial[width + 1] = peak, reduce_sum(totals)


@inline
def _add_strip(
    vectors: int, y: Floats, weights: Floats, v: Floats, at: Strides, count: int
) -> None:
    sums = local(splat(np.float32(0)), STRIP)
    for j in range(vectors):
        sums[j] = load(y + j * LANES)
    for key in range(count):
        for j in range(vectors):
            sums[j] = fma(load(v + key * at.row + j * LANES), weights[key], sums[j])
    for j in range(vectors):
        store(y + j * LANES, sums[j])


_run_strip = by_count(_add_strip, STRIP)


@inline
def _mix(
    p: AttentionStep, weights: Floats, batch: int, first: int, end: int, partials: Floats
) -> None:
    x, sizes = p.operands, p.sizes
    whole, left = sizes.width & -LANES, sizes.width % LANES
    for key in range(first, end, LANES):
        count = min(LANES, end - key)
        for shared in range(sizes.heads // sizes.group):
            v = head_of(x.v, x.v_at, batch, shared) + key * x.v_at.row
            for member in range(sizes.group):
                head = shared * sizes.group + member
                y, own = partials + head * (sizes.width + 2), weights + head * p.chunk + key - first
                _fetch(v, x.v_at.row, sizes.width, member, sizes)
                for at in range(0, whole, STRIP * LANES):
                    vectors = min(STRIP, (whole - at) // LANES)
                    _run_strip(vectors, (y + at, own, v + at, x.v_at, count))
                if left:
                    rest = load(y + whole, left)
                    for row in range(count):
                        rest = fma(load(v + row * x.v_at.row + whole, left), own[row], rest)
                    store(y + whole, rest, left)


@inline
def _merge(
    p: AttentionStep, batch: int, row: int, partials: Floats, chunks: int, pitch: int
) -> None:
    query, head = divmod(row, p.sizes.heads)
    y = head_of(p.operands.y, p.operands.y_at, batch, head) + query * p.operands.y_at.row
    width, sink = p.sizes.width, splat(sink_of(p.scoring, head))
    peak = sink
    for chunk in range(chunks):
        peak = maximum(partials[chunk * pitch + width], peak)
    total = exp2_negative((sink - peak) * LOG2_E)
    for chunk in range(chunks):
        partial = partials + chunk * pitch + width
        factor = exp2_negative((partial[0] - peak) * LOG2_E)
        total = fma(factor, partial[1], total)
        store(partial, factor, 1)
    is_void = (total != total) & (splat(np.int32(p.scoring.zero_nans)) != 0)
    for at in range(0, width, LANES):
        sums = splat(np.float32(0))
        for chunk in range(chunks):
            partial = partials + chunk * pitch
            sums = fma(load(partial + at, width - at), partial[width], sums)
        store(y + at, where(is_void, 0.0, sums / total), width - at)
