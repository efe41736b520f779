"""Products with block weights, whose codes are unpacked in registers. `records` has the layouts."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.blocks.kernels.summing import COLUMNS, adder, is_centred, sums_for
from manylane.backends.cpu.ops.blocks.records import HALF_GROUP, BlocksStep, Groups
from manylane.backends.cpu.ops.products.kernels.counts import by_count, even_parts
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    Vector,
    address,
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
from manylane.backends.cpu.vectors.entry import Entry, call_routine, member
from manylane.executable.layout import BACKWARDS, PARTY_SIZE

VECTOR_BYTES, SIZE = 4 * LANES, 12
_PLACES_BYTES = 4096
"""Of the scratch memory. After it come the staged rows of a party, one after another."""


def multiply(bits: int, rounded: bool) -> Entry:
    """An item is a block of staged rows, which are bytes if `rounded`, times a range of panels."""
    most = sums_for(bits, rounded).rows
    run_tile = by_count(_tile(bits, rounded), most)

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
        tiles, height, taller = even_parts(rows, most)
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
    kind, half = sums_for(bits, rounded), adder(bits, rounded)
    no_sums, total, centred = inline(kind.none), inline(kind.total), is_centred(bits, rounded)
    x_bytes, code_bytes = HALF_GROUP * (1 if rounded else 4), HALF_GROUP * bits // 8 * COLUMNS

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
            rest = codes + code_bytes
            if groups.length > HALF_GROUP:
                half(rows, sums, x + x_bytes, stride, rest)
                rest += code_bytes
            x, codes, ahead = x + groups.staged_bytes, codes + groups.packed_bytes, ahead + pace
            scales = _two_vectors(rest, groups.is_narrow)
            if groups.has_zeros:
                zeros = _two_vectors(rest + (2 - groups.is_narrow) * VECTOR_BYTES, groups.is_narrow)
                for at in range(2 * rows):
                    worth = typed(x + at // 2 * stride, np.float32) - 2
                    zero = zeros[at % 2] - 1.0 if centred else zeros[at % 2]
                    real = fma(total(sums[at]), worth[0], zero * worth[1])
                    store(y + at * LANES, fma(real, scales[at % 2], load(y + at * LANES)))
            else:
                for at in range(2 * rows):
                    worth = typed(x + at // 2 * stride, np.float32) - 2
                    real = total(sums[at])
                    real = real * worth[0] if centred else fma(real, worth[0], worth[1])
                    store(y + at * LANES, fma(real, scales[at % 2], load(y + at * LANES)))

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
