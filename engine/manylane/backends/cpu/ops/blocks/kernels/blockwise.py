"""Products with block weights, whose codes are unpacked in registers. `records` has the layouts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.blocks.records import HALF_GROUP, BlocksStep, Groups
from manylane.backends.cpu.ops.products.kernels.registers import by_count, even_parts
from manylane.backends.cpu.vectors import (
    LANES,
    TARGET,
    Floats,
    Ints,
    Pointer,
    Vector,
    address,
    convert,
    copy_bytes,
    fma,
    inline,
    kernel,
    load,
    local,
    prefetch,
    reinterpret,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.dots import dot_bytes, dot_words, pair_sums
from manylane.backends.cpu.vectors.entry import Entry, call_routine, member
from manylane.executable.layout import BACKWARDS, PARTY_SIZE

ROWS, COLUMNS, VECTOR_BYTES = 4 if TARGET.registers == 16 else 6, 2 * LANES, 4 * LANES
SIZE = 2 * ROWS
_PLACES_BYTES = 4096
"""Of the scratch memory. After it come the staged rows of a party, one after another."""


class _Sums(NamedTuple):
    """How the products of one group are summed: at first, with one more, and as floats."""

    none: Callable[[], Vector]
    add: Callable[[Vector, Vector, Vector], Vector]
    total: Callable[[Vector], Vector]


_FLOATS = _Sums(
    lambda: splat(np.float32(0)),
    lambda codes, x, sums: fma(convert(codes, np.float32), reinterpret(x, np.float32), sums),
    lambda sums: sums,
)
_INTEGERS = _Sums(
    lambda: splat(np.int32(0)),
    lambda codes, x, sums: dot_bytes(codes, x, sums),
    lambda sums: convert(sums, np.float32),
)
# Sixteen products of four bits and a byte fit in 16 bits, so they are widened once for a group.
_SHORTS = _Sums(
    lambda: reinterpret(splat(np.int32(0)), np.int16),
    lambda codes, x, sums: sums + pair_sums(codes, x),
    lambda sums: convert(dot_words(sums, splat(np.int32(0x10001)), splat(np.int32(0))), np.float32),
)


def multiply(bits: int, rounded: bool) -> Entry:
    """An item is a block of staged rows, which are bytes if `rounded`, times a range of panels."""
    run_tile = by_count(_tile(bits, rounded), ROWS)

    @kernel
    def run(item: int, party: Ints, scratch: Pointer, p: BlocksStep) -> None:
        groups, share = p.groups, p.share
        row_block, block = divmod(
            item, (share.panels + share.block_panels - 1) // share.block_panels
        )
        stride, places = groups.number * groups.staged_bytes, typed(scratch, np.int64)
        x, first = p.x + row_block * share.block_rows * stride, row_block * share.block_rows
        rows = 0
        for number in range(party[PARTY_SIZE]):
            own = member(party, number, p)
            count = min(own.share.block_rows, own.share.rows - first)
            _note_places(places + 2 * rows, own, first, count)
            if party[PARTY_SIZE] > 1:
                x = scratch + _PLACES_BYTES
                copy_bytes(x + rows * stride, own.x, count * stride)
            rows += count
        tiles, height, taller = even_parts(rows, ROWS)
        panel_bytes = 2 * VECTOR_BYTES + groups.number * groups.packed_bytes
        results = typed(local(splat(np.float32(0)), SIZE), np.float32)
        # Each tile fetches its share of the next panel, so that weights come from memory early.
        pace, onward = (groups.packed_bytes + tiles - 1) // tiles, 1 - 2 * party[BACKWARDS]
        low, high = block * share.block_panels, min(share.panels, (block + 1) * share.block_panels)
        for turn in range(high - low):
            index = high - 1 - turn if party[BACKWARDS] else low + turn
            panel = p.weights + index * panel_bytes
            for tile in range(tiles):
                row, tall = tile * height + min(tile, taller), height + (tile < taller)
                ahead = panel + onward * panel_bytes + tile * groups.number * pace
                run_tile(tall, (x + row * stride, panel, groups, ahead, pace, results))
                _finish(p, results, places + 2 * row, tall, index)

    return run


def _tile(bits: int, rounded: bool) -> Any:
    kind = _INTEGERS if TARGET.byte_dot or bits == 8 else _SHORTS
    no_sums, add, total = map(inline, kind if rounded else _FLOATS)
    # A lane of x is four bytes or one float, and a word of codes has so many `parts` to match.
    parts, mask = (8 if rounded else 32) // bits, (1 << bits) - 1
    mask, words = mask * 0x01010101 if rounded else mask, HALF_GROUP * bits // 32

    @inline
    def half(rows: int, sums: Any, x: Pointer, stride: int, codes: Pointer) -> None:
        for word in range(words):
            left = load(typed(codes, np.int32) + word * COLUMNS)
            right = load(typed(codes, np.int32) + word * COLUMNS + LANES)
            for part in range(parts):
                ours, theirs = left >> part * bits & mask, right >> part * bits & mask
                for i in range(rows):
                    values = splat(typed(x + i * stride, np.int32)[word * parts + part])
                    sums[2 * i] = add(ours, values, sums[2 * i])
                    sums[2 * i + 1] = add(theirs, values, sums[2 * i + 1])

    @inline
    def tile(
        rows: int, x: Pointer, panel: Pointer, groups: Groups, ahead: Pointer, pace: int, y: Floats
    ) -> None:
        sums, stride = local(no_sums(), SIZE), groups.number * groups.staged_bytes
        for at in range(2 * rows):
            store(y + at * LANES, load(typed(panel, np.float32) + at % 2 * LANES))
        codes = panel + 2 * VECTOR_BYTES
        for _ in range(groups.number):
            for at in range(0, pace, 64):
                prefetch(ahead + at)
            for at in range(2 * rows):
                sums[at] = no_sums()
            half(rows, sums, x, stride, codes)
            rest = codes + 2 * words * VECTOR_BYTES
            if groups.length > HALF_GROUP:
                half(rows, sums, x + 4 * words * parts, stride, rest)
                rest += 2 * words * VECTOR_BYTES
            x, codes, ahead = x + groups.staged_bytes, codes + groups.packed_bytes, ahead + pace
            scales = _two_vectors(rest, groups.is_narrow)
            if groups.has_zeros:
                zeros = _two_vectors(rest + (2 - groups.is_narrow) * VECTOR_BYTES, groups.is_narrow)
                for at in range(2 * rows):
                    worth = typed(x + at // 2 * stride, np.float32) - 2
                    centred = fma(total(sums[at]), worth[0], zeros[at % 2] * worth[1])
                    store(y + at * LANES, fma(centred, scales[at % 2], load(y + at * LANES)))
            else:
                for at in range(2 * rows):
                    worth = typed(x + at // 2 * stride, np.float32) - 2
                    centred = fma(total(sums[at]), worth[0], worth[1])
                    store(y + at * LANES, fma(centred, scales[at % 2], load(y + at * LANES)))

    return tile


@inline
def _two_vectors(place: Pointer, is_narrow: int) -> tuple[Vector, Vector]:
    if is_narrow:
        both = load(typed(place, np.int32))
        return reinterpret(both << 16, np.float32), reinterpret(both & -0x10000, np.float32)
    return load(typed(place, np.float32)), load(typed(place, np.float32) + LANES)


@inline
def _note_places(places: Ints, p: BlocksStep, first: int, rows: int) -> None:
    """For each row, the address of its result, and that of its residual or zero."""
    for i in range(rows):
        at = (first + i) * p.columns
        places[2 * i] = address(p.y + at)
        places[2 * i + 1] = address(p.residual + at) if address(p.residual) else 0


@inline
def _finish(p: BlocksStep, results: Floats, places: Ints, rows: int, panel: int) -> None:
    width = LANES if p.gate else COLUMNS
    if p.gate:
        call_routine(p.gate, results, COLUMNS, results, COLUMNS, rows, LANES, results)
    for i in range(rows):
        y, residual = typed(places[2 * i], np.float32), typed(places[2 * i + 1], np.float32)
        for column in range(panel * width, min((panel + 1) * width, p.columns), LANES):
            own, left = results + i * COLUMNS + (column - panel * width), p.columns - column
            value = load(own) * load(own + LANES) if p.gate else load(own)
            if address(residual):
                value += load(residual + column, left)
            store(y + column, value, left)
