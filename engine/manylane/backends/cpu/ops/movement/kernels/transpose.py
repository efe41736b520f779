"""Transposing tiles in registers."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.movement.kernels.rows import locate
from manylane.backends.cpu.ops.movement.records import StridedStep
from manylane.backends.cpu.vectors import (
    LANES,
    inline,
    item_range,
    kernel,
    load,
    local,
    store,
    transpose,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.shuffles import block_transposer


@inline
def _flip_square(y: Any, y_stride: int, x: Any, x_stride: int) -> None:
    square = local(load(x), LANES)
    for row in range(LANES):
        square[row] = load(x + row * x_stride)
    transpose(square)
    for row in range(LANES):
        store(y + row * y_stride, square[row])


def _in_blocks(height: int, width: int, packed: str = "", flip: Any = None) -> Any:
    """Covers a tile with blocks. The last ones overlap their neighbours, so none is partial."""
    flip = flip or block_transposer(height, width, packed)

    def cover(y: Any, y_stride: int, x: Any, x_stride: int, rows: int, columns: int) -> None:
        for left in range(0, columns, width):
            column = min(left, columns - width)
            for top in range(0, rows, height):
                row = min(top, rows - height)
                source, target = x + (row * x_stride + column), y + (column * y_stride + row)
                flip(target, y_stride, source, x_stride)

    return inline(cover)


def tiled(itemsize: int) -> Entry:
    """A tile's rows are contiguous in `x`, and its columns in `y`. The strides count elements."""
    element = getattr(np, {4: "float32", 8: "float64"}.get(itemsize, f"uint{8 * itemsize}"))
    run = max(LANES, 16 // itemsize)
    squares = _in_blocks(LANES, LANES, flip=_flip_square)
    quads, singles = _in_blocks(4, 4), _in_blocks(1, 1)
    # Images have so few channels that no square fits.
    zip_2, zip_3 = (_in_blocks(channels, run, "target") for channels in (2, 3))
    unzip_2, unzip_3 = (_in_blocks(run, channels, "source") for channels in (2, 3))

    @kernel
    def tiled(item: int, p: StridedStep) -> None:
        offsets = local(item, 2)
        for tile in item_range(item, p.tiles.chunk, p.tiles.total):
            rows, columns = locate(p.tiles, tile, offsets, 2)
            source, target = typed(p.x + offsets[0], element), typed(p.y + offsets[1], element)
            block = target, p.y_stride, source, p.x_stride, rows, columns
            if min(rows, columns) >= LANES:
                squares(*block)
            elif min(rows, columns) >= 4:
                quads(*block)
            elif rows == p.y_stride == 2 and columns >= run:
                zip_2(*block)
            elif rows == p.y_stride == 3 and columns >= run:
                zip_3(*block)
            elif columns == p.x_stride == 2 and rows >= run:
                unzip_2(*block)
            elif columns == p.x_stride == 3 and rows >= run:
                unzip_3(*block)
            else:
                singles(*block)

    return tiled
