"""A block of rows times a range of panels, tile by tile: the heart of every matrix product.

There is one routine for each format and tile. Matrices, windows and Winograd call it by address.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.counts import by_count, even_parts
from manylane.backends.cpu.ops.products.kernels.finishing import copy_few, write_bytes, write_floats
from manylane.backends.cpu.ops.products.kernels.registers import accumulator
from manylane.backends.cpu.ops.products.records import FACTOR, ROW_WORDS, TOTAL, ZERO, Ending, Sweep
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    Vector,
    address,
    convert,
    fma,
    inline,
    load,
    local,
    prefetch,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry, call_routine, routine
from manylane.backends.cpu.vectors.shuffles import held
from manylane.backends.cpu.weights.formats import BIAS, OFFSET, SCALE, SLOPE, SUMS, Format


def sweep(weights_format: str, rows: int, vectors: int) -> Entry:
    """y = activation(bounds(x @ weights + bias + residual)), with tiles of `rows` by `vectors`.

    Rows of x are `x_stride` bytes apart, or else at `offsets`, and their segments lie at `segments`
    bytes from there, if there are several. Integers may come with `factors`, which are
    `ROW_WORDS` for each row.
    """
    kind, columns, size = Format[weights_format], vectors * LANES, rows * vectors
    run_tile, is_integer = by_count(_tile(kind, rows, vectors), rows), kind.is_integer
    unit = 2 if kind.is_paired else 1

    @routine
    def run(
        x: Pointer,
        x_stride: int,
        offsets: Ints,
        segments: Ints,
        factors: Floats,
        count: int,
        weights: Pointer,
        block: int,
        shape: Sweep,
        y: Pointer,
        residual: Floats,
        ending: Ending,
    ) -> None:
        spare, strided = typed(local(splat(np.float32(0)), size), np.uint8), local(count, rows)
        for i in range(rows):
            strided[i] = i * x_stride
        segments = segments if address(segments) else strided
        offsets, listed = (offsets, 1) if address(offsets) else (strided, 0)
        itemsize = ending.itemsize if is_integer else 4
        first, y_stride = block * shape.block_panels, shape.y_stride * itemsize
        panels = min(shape.block_panels, (shape.columns + columns - 1) // columns - first)
        tiles, height, taller = even_parts((count + unit - 1) // unit, rows // unit)
        # Each tile fetches its share of the next panel, so that weights come from memory early.
        reach, share, pace, depth = 0, 0, 0, shape.steps * shape.segments
        if not shape.rows_outer:
            reach, share = shape.panel_bytes, shape.panel_bytes // tiles
            pace = min(64, (share + depth) // (depth + 1))
        for outer in range(tiles if shape.rows_outer else panels):
            for inner in range(panels if shape.rows_outer else tiles):
                tile, index = (outer, inner) if shape.rows_outer else (inner, outer)
                row, tall = tile * height + min(tile, taller), height + (tile < taller)
                if unit > 1:
                    row, tall = unit * row, min(unit * tall, count - unit * row)
                column = (first + index) * columns
                panel = weights + (first + index) * shape.panel_bytes
                width, at = min(columns, shape.columns - column), row * y_stride + column * itemsize
                target, stride = y + at, y_stride
                addend = typed(residual, np.uint8) + (at if address(residual) else 0)
                # A narrow row may run into this block's later rows, which then overwrite it.
                room = width * (count - row - tall + 1 if width == shape.y_stride else 1)
                if room < columns or ending.activation:
                    target, stride = spare, columns * itemsize
                if room < columns and address(residual):
                    for i in range(tall):
                        copy_few(spare + i * stride, addend + i * y_stride, 4 * width)
                    addend = spare
                source = x + row * x_stride, offsets + row * listed, segments
                own_factors = factors + (ROW_WORDS * row if address(factors) else 0)
                ahead = panel + (reach + tile * share), pace
                result = (
                    target,
                    stride,
                    addend,
                    stride if room < columns else y_stride,
                    itemsize,
                    ending,
                )
                run_tile(tall, (source, own_factors, panel, ahead, shape, result))
                if ending.activation:
                    places = y + at, shape.y_stride, spare, columns
                    call_routine(
                        ending.activation, *places, tall, width, panel + 4 * SLOPE * columns
                    )
                elif room < columns:
                    for i in range(tall):
                        copy_few(y + at + i * y_stride, spare + i * stride, width * itemsize)

    return run


def _tile(kind: Format, rows: int, vectors: int) -> Any:
    columns, size, accumulate = vectors * LANES, rows * vectors, accumulator(kind, vectors)
    header_bytes, is_integer = 4 * columns * kind.header_rows, kind.is_integer
    step_bytes, takes_totals = columns * kind.step_bytes, kind.takes_totals
    # Integers are multiplied with their zero point in them, so sums start at minus its product.
    sum_type, origin = (np.int32, SUMS) if is_integer else (np.float32, BIAS)

    @inline
    def tile(
        count: int,
        source: Any,
        factors: Floats,
        panel: Pointer,
        ahead: Any,
        shape: Sweep,
        result: Any,
    ) -> None:
        x, offsets, segments = source
        y, y_stride, residual, residual_stride, itemsize, ending = result
        low, high = ending.low, ending.high
        header, origins = typed(panel, np.float32), typed(panel, sum_type) + origin * columns
        sums, starts = local(load(origins), size), local(x, rows)
        for at in range(count * vectors):
            sums[at] = load(origins + at % vectors * LANES)
        if is_integer and address(factors):
            for at in range(count * vectors):
                own = typed(factors, np.int32) + at // vectors * ROW_WORDS
                sums[at] *= own[ZERO]
                if takes_totals:
                    shifts = typed(panel, sum_type) + OFFSET * columns
                    sums[at] += load(shifts + at % vectors * LANES) * own[TOTAL]
        if itemsize == 4 and not shape.rows_outer:
            for i in range(count):
                prefetch(y + i * y_stride)
            for i in range(count if address(residual) else 0):
                prefetch(residual + i * residual_stride)
        elif itemsize == 4 and shape.streams:
            for at in range(count * vectors):
                prefetch(y + ((count + at // vectors) * y_stride + 4 * LANES * (at % vectors)))
        weights = panel + (header_bytes + shape.skipped * shape.steps * step_bytes)
        for segment in range(shape.segments):
            for i in range(count):
                starts[i] = held(x + segments[segment] + offsets[i])
            weights = accumulate(
                sums, count, starts, 1, shape.steps, weights, panel + 4 * OFFSET * columns, ahead
            )
            ahead = ahead[0] + shape.steps * ahead[1], ahead[1]
        if is_integer and ending.is_bare:
            for at in range(count * vectors):
                line = typed(y + at // vectors * y_stride, sum_type)
                store(line + at % vectors * LANES, sums[at])
            return
        values = local(splat(np.float32(0)), size)
        if is_integer and itemsize == 1:
            for i in range(count):
                for j in range(vectors):
                    values[j] = _real(sums[i * vectors + j], header + j * LANES, columns, 1.0)
                write_bytes(y + i * y_stride, values, vectors, low, high)
            return
        for i in range(count):
            is_scaled = is_integer and address(factors) != 0
            factor = factors[ROW_WORDS * i + FACTOR] if is_scaled else np.float32(1)
            for j in range(vectors):
                value = convert(sums[i * vectors + j], np.float32)
                values[i * vectors + j] = (
                    _real(value, header + j * LANES, columns, factor) if is_integer else value
                )
        if address(residual):
            for at in range(count * vectors):
                row = typed(residual + at // vectors * residual_stride, np.float32)
                other = load(row + at % vectors * LANES)
                values[at] = values[at] * other if ending.is_gated else values[at] + other
        for i in range(count):
            write_floats(y + i * y_stride, values + i * vectors, vectors, low, high)

    return tile


@inline
def _real(total: Vector, header: Floats, columns: int, factor: float) -> Vector:
    scale = load(header + SCALE * columns) * factor
    return fma(convert(total, np.float32), scale, load(header + BIAS * columns))
