"""Reducing the middle axis of a tensor that is seen as [outer, length, inner].

A tile is some of the outer rows, by a segment of the length, by at most `span` inner columns. The
result is [outer, segments, inner], and a tile's part of it is contiguous. So a load may run on to
the end of `x`, and a store to the end of the tile's results, which spares them nearly all masks.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.elementwise.kernels.formulas import formula
from manylane.backends.cpu.ops.movement.kernels.rows import locate
from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.ops.reductions.records import FoldStep, Middle
from manylane.backends.cpu.vectors import (
    LANES,
    Ints,
    Vector,
    convert,
    first_lanes,
    inline,
    item_range,
    kernel,
    load,
    local,
    splat,
    store,
    typed,
    where,
)
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.lanewise import across_lanes
from manylane.backends.cpu.vectors.shuffles import pick

STREAMS = 4
"""Independent totals, which hide the latency of combining."""


@inline
def place(middle: Middle, tiles: Tiles, corner: Ints) -> tuple[int, int, int]:
    """Where a tile starts in `x` and in the result, and how many inner columns it has."""
    row, first, column = corner[0], corner[1], corner[2]
    source = (row * tiles.columns + first) * middle.inner + column
    target = (row * middle.segments + first // tiles.width) * middle.inner + column
    return source, target, min(middle.span, middle.inner - column)


def fold(operation: str, prologue: str, source: str, total: str, result: str) -> Entry:
    """Converts to the type `total`, applies `prologue`, and combines, starting from `neutral`."""
    source_type, total_type, result_type = (getattr(np, each) for each in (source, total, result))
    combine, prepare = formula(operation, total, total), formula(prologue, total, total)
    finish = across_lanes(combine)

    @inline
    def term(x: Any, readable: int) -> Vector:
        return prepare(convert(load(x, readable), total_type))

    @inline
    def along_row(x: Any, length: int, readable: int, start: Vector) -> Any:
        whole, total = length - length % (STREAMS * LANES), start
        if whole:
            totals = local(start, STREAMS)
            for stream in range(STREAMS):
                totals[stream] = start
            for at in range(0, whole, STREAMS * LANES):
                for stream in range(STREAMS):
                    totals[stream] = combine(totals[stream], term(x + (at + stream * LANES), LANES))
            total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]))
        for at in range(whole, length, LANES):
            rest = where(first_lanes(length - at), term(x + at, readable - at), start)
            total = combine(total, rest)
        return finish(total)

    @inline
    def down_columns(
        totals: Any, x: Any, length: int, inner: int, width: int, readable: int
    ) -> None:
        if width >= STREAMS * LANES:
            for position in range(length):
                for stream in range(STREAMS):
                    at = position * inner + stream * LANES
                    totals[stream] = combine(totals[stream], term(x + at, LANES))
            return
        for position in range(length):
            for stream in range(STREAMS):
                if stream * LANES < width:
                    at = position * inner + stream * LANES
                    totals[stream] = combine(totals[stream], term(x + at, readable - at))

    @inline
    def across_rows(y: Any, x: Any, rows: int, length: int, start: Vector) -> None:
        """Rows too short for a vector each get a lane. The last group overlaps the one before."""
        starts = local(length, LANES)
        for lane in range(LANES):
            starts[lane] = lane * length
        for top in range(0, rows, LANES):
            row, total = min(top, rows - LANES), start
            for at in range(row * length, (row + 1) * length):
                total = combine(total, prepare(convert(pick(x + at, starts), total_type)))
            store(y + row, total)

    @kernel
    def fold(item: int, p: FoldStep) -> None:
        tiles = p.tiles
        corner, start = local(item, 3), splat(typed(p.neutral, total_type)[0])
        totals, inner = local(start, STREAMS), p.middle.inner
        for tile in item_range(item, tiles.chunk, tiles.total):
            rows, length = locate(tiles, tile, corner, 3)
            first, target, width = place(p.middle, tiles, corner)
            results = typed(p.y, result_type) + target
            if inner == 1 and length < LANES <= rows:
                across_rows(results, typed(p.x, source_type) + first, rows, length, start)
                continue
            for row in range(rows):
                at = first + row * tiles.columns * inner
                values, readable = typed(p.x, source_type) + at, p.middle.elements - at
                if inner == 1:
                    results[row] = along_row(values, length, readable, start)
                    continue
                for left in range(0, width, STREAMS * LANES):
                    for stream in range(STREAMS):
                        totals[stream] = start
                    down_columns(
                        totals, values + left, length, inner, width - left, readable - left
                    )
                    for stream in range(STREAMS):
                        done = row * width + left + stream * LANES
                        if done < (row + 1) * width:
                            store(results + done, totals[stream], rows * width - done)

    return fold
