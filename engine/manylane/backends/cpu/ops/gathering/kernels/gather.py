"""Reading by index. Every index is read once, and checked before it is used."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.gathering.records import ColumnsStep, ElementsStep, SlicesStep
from manylane.backends.cpu.ops.movement.kernels.rows import copy_rows, locate
from manylane.backends.cpu.vectors import (
    LANES,
    Pointer,
    fault,
    inline,
    item_range,
    kernel,
    local,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.shuffles import pick


@inline
def read_index(indices: Pointer, index_size: int, at: int) -> int:
    return typed(indices, np.int64)[at] if index_size == 8 else typed(indices, np.int32)[at]


@kernel
def slices(item: int, p: SlicesStep) -> int:
    """Each row of a tile is the slice of `x` that `depth` indices into `lengths` lead to."""
    tiles = p.tiles
    offsets = local(item, 3)
    for tile in item_range(item, tiles.chunk, tiles.total):
        rows, size = locate(tiles, tile, offsets, 3)
        for row in range(rows):
            position = 0
            for axis in range(p.depth):
                index, length = (
                    read_index(p.indices + offsets[1], p.index_size, row * p.depth + axis),
                    p.lengths[axis],
                )
                if not -length <= index < length:
                    return fault(index)
                position = position * length + (index + length if index < 0 else index)
            source = p.x + (offsets[0] + position * tiles.columns)
            copy_rows(p.y + (offsets[2] + row * tiles.columns), 0, source, 0, 1, size)
    return 0


def columns(itemsize: int) -> Entry:
    """The same single elements of every row of `x`. A tile is at least LANES wide."""
    element = getattr(np, "float32" if itemsize == 4 else f"uint{8 * itemsize}")

    @kernel
    def columns(item: int, p: ColumnsStep) -> int:
        offsets, chosen = local(item, 3), local(item, LANES)
        for tile in item_range(item, p.tiles.chunk, p.tiles.total):
            rows, width = locate(p.tiles, tile, offsets, 3)
            source, target = typed(p.x + offsets[0], element), typed(p.y + offsets[2], element)
            for left in range(0, width, LANES):
                column = min(left, width - LANES)
                for lane in range(LANES):
                    index = read_index(p.indices + offsets[1], p.index_size, column + lane)
                    if not -p.length <= index < p.length:
                        return fault(index)
                    chosen[lane] = index + p.length if index < 0 else index
                for row in range(rows):
                    picked = pick(source + row * p.length, chosen)
                    store(target + (row * p.tiles.columns + column), picked)
        return 0

    return columns


def elements(itemsize: int) -> Entry:
    """Each element of `y` has its own index into an axis of `x` that has `length` and `stride`."""
    element = getattr(np, f"uint{8 * itemsize}")

    @inline
    def gather_row(y: Any, x: Any, indices: Any, width: int, p: ElementsStep) -> int:
        length, stride, step = p.length, p.stride // itemsize, p.column_strides[0] // itemsize
        for column in range(width):
            index = np.int64(indices[column])
            if np.uint64(index) >= np.uint64(length):
                if not -length <= index < 0:
                    return fault(index)
                index += length
            y[column] = x[column * step + index * stride]
        return 0

    @kernel
    def elements(item: int, p: ElementsStep) -> int:
        offsets = local(item, 3)
        for tile in item_range(item, p.tiles.chunk, p.tiles.total):
            rows, width = locate(p.tiles, tile, offsets, 3)
            for _ in range(rows):
                x, y = typed(p.x + offsets[0], element), typed(p.y + offsets[2], element)
                if p.index_size == 8:
                    status = gather_row(y, x, typed(p.indices + offsets[1], np.int64), width, p)
                else:
                    status = gather_row(y, x, typed(p.indices + offsets[1], np.int32), width, p)
                if status:
                    return status
                for operand in range(3):
                    offsets[operand] += p.row_strides[operand]
        return 0

    return elements
