"""What comes before grouped attention: turning queries and keys, and adding to the caches."""

import numpy as np

from manylane.backends.cpu.ops.attention.kernels.rotary import rotate_head
from manylane.backends.cpu.ops.attention.kernels.scoring import head_of
from manylane.backends.cpu.ops.attention.records import AppendStep, Cache
from manylane.backends.cpu.vectors import (
    LANES,
    address,
    fault,
    inline,
    kernel,
    load,
    splat,
    store,
)
from manylane.executable.layout import OVERLAPS


@kernel
def append(item: int, p: AppendStep) -> int:
    """An item has its part of the new rows, and its part of the old. It reports a bad position."""
    sizes, layout = p.sizes, p.layout
    for batch in range(sizes.batch):
        start, end = _start(p, batch), p.lasts[batch] + 1
        if end <= 0 or (layout.added and start + layout.added > layout.after):
            return fault(end - 1)
        changes_past = (start if layout.added else end) < layout.before
        if changes_past and (_is_in_place(p.keys) or _is_in_place(p.values)):
            return OVERLAPS
    for row in _part(item, p.items, sizes.batch * sizes.queries):
        batch, query = divmod(row, sizes.queries)
        position = _position(p, batch, query)
        if p.angles.pairs and not 0 <= position < p.angles.length:
            return fault(position)
        _add_row(p, batch, query, position)
    _carry(p, p.keys, item)
    _carry(p, p.values, item)
    return 0


@inline
def _part(item: int, items: int, count: int) -> range:
    return range(item * count // items, (item + 1) * count // items)


@inline
def _start(p: AppendStep, batch: int) -> int:
    return max(p.lasts[batch] + 1 - p.sizes.queries, 0)


@inline
def _is_in_place(cache: Cache) -> bool:
    return address(cache.past) == address(cache.present)


@inline
def _position(p: AppendStep, batch: int, query: int) -> int:
    angles = p.angles
    if not address(angles.positions):
        return _start(p, batch) + query
    if angles.counts_on:
        return angles.positions[0] + query
    return angles.positions[batch * angles.pitch + query]


@inline
def _add_row(p: AppendStep, batch: int, query: int, position: int) -> None:
    sizes, angles, at = p.sizes, p.angles, p.layout.present_at
    depth, row = sizes.depth, batch * sizes.queries + query
    cos, sin = angles.cos + position * angles.pairs, angles.sin + position * angles.pairs
    for head in range(sizes.heads):
        y, x = p.turned + (row * sizes.heads + head) * depth, p.q + row * p.pitch + head * depth
        rotate_head(y, x, depth, cos, sin, angles.pairs, angles.interleaved)
    row, place = batch * p.layout.added + query, (_start(p, batch) + query) * at.row
    for head in range(sizes.heads // sizes.group if query < p.layout.added else 0):
        for cache, pairs in ((p.keys, angles.pairs), (p.values, np.int64(0))):
            y = head_of(cache.present, at, batch, head) + place
            x = cache.new + row * cache.pitch + head * depth
            rotate_head(y, x, depth, cos, sin, pairs, angles.interleaved)


@inline
def _carry(p: AppendStep, cache: Cache, item: int) -> None:
    """Copies the past, and clears what lies beyond a sequence's end, which may be anything."""
    sizes, layout = p.sizes, p.layout
    kept = layout.before if _is_in_place(cache) else 0
    for batch in range(sizes.batch):
        start, live = _start(p, batch), min(p.lasts[batch] + 1, layout.before)
        for offset in _part(item, p.items, layout.after - kept):
            row = kept + offset
            is_new = start <= row < start + layout.added
            for head in range(0 if is_new else sizes.heads // sizes.group):
                x = head_of(cache.past, layout.past_at, batch, head) + row * layout.past_at.row
                y = head_of(cache.present, layout.present_at, batch, head)
                y += row * layout.present_at.row
                for at in range(0, sizes.depth, LANES):
                    left = sizes.depth - at
                    store(y + at, load(x + at, left) if row < live else splat(np.float32(0)), left)
