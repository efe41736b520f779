"""Searching sorted tables by halves, with no jump that depends on what is found."""

import numpy as np

from manylane.backends.cpu.ops.tables.records import (
    FLOAT32,
    INT64,
    NAN_KEY,
    GramsStep,
    LookupStep,
    Trie,
)
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    copy_bytes,
    fault,
    inline,
    item_range,
    kernel,
    splat,
    store,
    typed,
)


@inline
def _find(keys: Ints, size: int, key: int) -> int:
    """Where `key` is among ascending `keys`, of which there is at least one, or else `size`."""
    first, left = 0, size
    while left > 1:
        half = left >> 1
        first += half * (keys[first + half] <= key)
        left -= half
    return first if keys[first] == key else size


@inline
def _key(x: Pointer, kind: int, at: int) -> int:
    key = typed(x, np.int64)[at] if kind == INT64 else typed(x, np.int32)[at]
    if kind == FLOAT32:
        magnitude = key & 0x7FFFFFFF
        key = NAN_KEY if magnitude > 0x7F800000 else (key if magnitude else 0)
    return key


@kernel
def look_up(item: int, p: LookupStep) -> int:
    """`values` has one of four or eight bytes for each key, and a last one for other elements."""
    for at in item_range(item, p.chunk, p.total):
        position = _find(p.keys, p.size, _key(p.x, p.kind, at))
        if p.strict and position == p.size:
            return fault(at)
        if p.itemsize == 8:
            copy_bytes(p.y + 8 * at, p.values + 8 * position, 8)
        else:
            copy_bytes(p.y + 4 * at, p.values + 4 * position, 4)
    return 0


@kernel
def count_grams(item: int, lap: int, p: GramsStep) -> None:
    """A lap counts the n-grams of one stride that start in one `span` of each row."""
    skip, part = divmod(lap, p.spans)
    for row in item_range(item, p.chunk, p.rows):
        totals = p.y + row * p.width
        if lap == 0:
            for column in range(0, p.width, LANES):
                store(totals + column, splat(np.float32(0)), p.width - column)
        for start in item_range(part, p.span, p.length):
            tokens = p.x + 4 * (row * p.length + start)
            _descend(p.trie, tokens, p.length - start, skip + 1, totals)


@inline
def _descend(trie: Trie, tokens: Pointer, length: int, stride: int, totals: Floats) -> None:
    node = 0
    for at in range(0, min(length, trie.longest * stride), stride):
        token = np.int64(typed(tokens, np.int32)[at])
        if not 0 <= token < trie.tokens:
            break
        edge = _find(trie.edges, trie.size, node * trie.tokens + token)
        if edge == trie.size:
            break
        node, column = edge + 1, trie.columns[edge]
        if column >= 0 and (at > 0 or stride == 1):
            totals[column] = trie.shares[edge] + (totals[column] if trie.adds else np.float32(0))
