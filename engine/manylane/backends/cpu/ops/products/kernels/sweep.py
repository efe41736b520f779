"""A block of rows times a range of panels, tile by tile: the heart of every matrix product."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.finishing import ACTIVATIONS, copy_few, writer
from manylane.backends.cpu.ops.products.kernels.tile import accumulator, by_count, even_parts
from manylane.backends.cpu.ops.products.records import (
    ARITHMETIC,
    BIAS,
    OFFSET,
    SCALE,
    SLOPE,
    SUMS,
    Sweep,
)
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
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


def sweeper(
    arithmetic: str, rows: int, vectors: int, activation: str = "none", output: str = "float32"
) -> Callable[..., None]:
    """y = activation(bounds(x @ weights + bias + residual)), with tiles of `rows` by `vectors`.

    Rows of x start at `x + offsets[row]`, or `x_stride` bytes apart if `offsets` is None, and
    their segments at `segments[i]` bytes from there, if that is not None. `factors` is None, or
    each row's scale and zero point, for integers that were quantized at run time.
    """
    columns, size = vectors * LANES, rows * vectors
    dtype, itemsize = np.dtype(output).type, np.dtype(output).itemsize
    is_plain, activate = activation == "none", ACTIVATIONS[activation]
    run_tile = by_count(_tile(arithmetic, rows, vectors, output), rows)

    @inline
    def finish_slowly(
        spare: Pointer, count: int, width: int, panel: Floats, y: Any, stride: int
    ) -> None:
        for i in range(count):
            row = spare + i * columns * itemsize
            if not is_plain:
                target = typed(y + i * stride, np.uint8) if width == columns else row
                for at in range(0, columns, LANES):
                    slope = load(panel + SLOPE * columns + at)
                    value = activate(load(typed(row, np.float32) + at), slope)
                    store(typed(target, np.float32) + at, value)
            if width < columns:
                copy_few(typed(y + i * stride, np.uint8), row, width * itemsize)

    @inline
    def sweep(
        x: Pointer,
        x_stride: int,
        offsets: Ints | None,
        segments: Ints | None,
        count: int,
        weights: Pointer,
        block: int,
        shape: Sweep,
        y: Pointer,
        residual: Floats,
        bounds: tuple[float, float],
        factors: Any,
    ) -> None:
        spare = typed(local(splat(np.float32(0)), size), np.uint8)
        first = block * shape.block_panels
        panels = min(shape.block_panels, (shape.columns + columns - 1) // columns - first)
        tiles, height, taller = even_parts(count, rows)
        # Each tile fetches its share of the next panel, so that weights come from memory early.
        share = 0 if shape.rows_outer else shape.panel_bytes // tiles
        pace = min(64, (share + shape.steps * shape.segments) // (shape.steps * shape.segments + 1))
        for outer in range(tiles if shape.rows_outer else panels):
            for inner in range(panels if shape.rows_outer else tiles):
                tile, index = (outer, inner) if shape.rows_outer else (inner, outer)
                row, tall = tile * height + min(tile, taller), height + (tile < taller)
                column = (first + index) * columns
                panel = weights + (first + index) * shape.panel_bytes
                width, at = min(columns, shape.columns - column), row * shape.y_stride + column
                target, stride = typed(y, dtype) + at, shape.y_stride
                addend = residual + (at if address(residual) else 0)
                if width < columns or not is_plain:
                    target, stride = typed(spare, dtype), columns
                    if address(residual):
                        for i in range(tall):
                            source = typed(addend + i * shape.y_stride, np.uint8)
                            copy_few(spare + 4 * i * columns, source, 4 * width)
                        addend = typed(spare, np.float32)
                ahead = panel + (shape.panel_bytes + tile * share), pace
                source_rows = x, x_stride, offsets, segments, row
                run_tile(
                    tall,
                    (source_rows, panel, ahead, shape, target, stride, addend, bounds, factors),
                )
                if width < columns or not is_plain:
                    header = typed(panel, np.float32)
                    finish_slowly(spare, tall, width, header, typed(y, dtype) + at, shape.y_stride)

    return sweep


def _tile(arithmetic: str, rows: int, vectors: int, output: str) -> Any:
    columns, size = vectors * LANES, rows * vectors
    header_bytes = 4 * columns * ARITHMETIC[arithmetic].header_rows
    accumulate, write = accumulator(arithmetic, vectors), writer(output)
    start, finish = _real(columns) if "float" in arithmetic else _integer(columns)
    takes_residual = output == "float32"

    @inline
    def tile(
        count: int,
        source_rows: Any,
        panel: Pointer,
        ahead: Any,
        shape: Sweep,
        y: Any,
        y_stride: int,
        residual: Floats,
        bounds: tuple[float, float],
        factors: Any,
    ) -> None:
        x, x_stride, offsets, segments, row = source_rows
        sums, starts = local(start(panel, 0, factors, row), size), local(x, rows)
        for i in range(count):
            for j in range(vectors):
                sums[i * vectors + j] = start(panel, j * LANES, factors, row + i)
            if takes_residual and not shape.rows_outer:
                prefetch(y + i * y_stride)
                prefetch(residual + i * y_stride)
        weights = panel + header_bytes
        for segment in range(_segment_count(segments, shape)):
            base = x + _look_up(segments, segment, 0)
            for i in range(count):
                starts[i] = base + _look_up(offsets, row + i, x_stride)
            weights = accumulate(
                sums, count, starts, 1, shape.steps, weights, panel + 4 * OFFSET * columns, ahead
            )
            ahead = ahead[0] + shape.steps * ahead[1], ahead[1]
        values = local(splat(np.float32(0)), size)
        for i in range(count):
            for j in range(vectors):
                values[i * vectors + j] = finish(
                    sums[i * vectors + j], panel, j * LANES, factors, row + i
                )
        if takes_residual and address(residual):
            for i in range(count):
                for j in range(vectors):
                    values[i * vectors + j] += load(residual + i * y_stride + j * LANES)
        for i in range(count):
            write(y + i * y_stride, values + i * vectors, vectors, bounds[0], bounds[1])

    return tile


def _real(columns: int) -> tuple[Any, Any]:
    """How sums start, and how they become real values."""

    @inline
    def start(panel: Pointer, at: int, factors: None, row: int) -> Any:
        return load(typed(panel, np.float32) + BIAS * columns + at)

    return start, inline(lambda total, panel, at, factors, row: total)


def _integer(columns: int) -> tuple[Any, Any]:
    """Inputs are multiplied with their zero point in them, so sums start at minus its product."""

    @inline
    def start(panel: Pointer, at: int, factors: Any, row: int) -> Any:
        sums = load(typed(panel, np.int32) + SUMS * columns + at)
        if factors is None:
            return sums
        return sums * factors[1][row]

    @inline
    def finish(total: Any, panel: Pointer, at: int, factors: Any, row: int) -> Any:
        header = typed(panel, np.float32) + at
        scale = load(header + SCALE * columns)
        if factors is not None:
            scale *= factors[0][row]
        return fma(convert(total, np.float32), scale, load(header + BIAS * columns))

    return start, finish


@inline
def _look_up(table: Ints | None, index: int, stride: int) -> int:
    if table is None:
        return index * stride
    return table[index]


@inline
def _segment_count(segments: Ints | None, shape: Sweep) -> int:
    return 1 if segments is None else shape.segments
