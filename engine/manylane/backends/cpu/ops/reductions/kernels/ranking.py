"""TopK along the last axis, with a heap that lives in the output of indices.

An entry packs a value's rank above its inverted index, so that a larger entry is a better one.
The worst is at the root. A row of `length` takes that many moves to offer its values, and `k` more
to sort the heap; each lap makes `span` of those moves.
"""

import numpy as np

from manylane.backends.cpu.ops.reductions.records import TopKStep
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    inline,
    item_range,
    kernel,
    load,
    reduce_any,
    typed,
)

LOW_WORD = (1 << 32) - 1
INFINITY_BITS = 0x7F800000


@kernel
def top_k(item: int, lap: int, p: TopKStep) -> None:
    length, k = p.length, p.k
    first, end = lap * p.span, min((lap + 1) * p.span, length + k)
    for row in item_range(item, p.chunk, p.rows):
        source, heap = p.x + row * length, p.indices + row * k
        for at in range(first, min(end, k)):
            _push(heap, at, _entry(source, at, p.largest))
        at, stop = max(first, k), min(end, length)
        while at < stop:
            if at + LANES > stop or _may_enter(source + at, source[_index(heap[0])], p.largest):
                for index in range(at, min(at + LANES, stop)):
                    entry = _entry(source, index, p.largest)
                    if entry > heap[0]:
                        _replace_worst(heap, k, entry)
            at += LANES
        for move in range(max(first, length), end):
            size, worst = length + k - 1 - move, _index(heap[0])
            _replace_worst(heap, size, heap[size])
            heap[size], p.values[row * k + size] = worst, source[worst]


@inline
def _may_enter(x: Floats, worst: float, largest: int) -> bool:
    return reduce_any(~(load(x) <= worst) if largest else ~(load(x) >= worst))


@inline
def _entry(x: Floats, index: int, largest: int) -> int:
    """All NaNs rank alike, above infinity. So do the two zeros, in their place."""
    bits = typed(x, np.int32)[index]
    size = bits & 0x7FFFFFFF
    rank = INFINITY_BITS + 1 if size > INFINITY_BITS else -size if bits < 0 else size
    return (rank if largest else -rank) << 32 | (LOW_WORD - index)


@inline
def _index(entry: int) -> int:
    return LOW_WORD - (entry & LOW_WORD)


@inline
def _push(heap: Ints, size: int, entry: int) -> None:
    at = size
    while at and heap[(at - 1) >> 1] > entry:
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = entry


@inline
def _replace_worst(heap: Ints, size: int, entry: int) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[min(child + 1, size - 1)] < heap[child]
        if heap[child] > entry:
            break
        heap[at], at = heap[child], child
    heap[at] = entry
