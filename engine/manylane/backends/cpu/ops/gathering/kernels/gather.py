"""Reading by index. Every index is read once, and checked before it is used."""

import numpy as np

from manylane.backends.cpu.ops.movement.kernels.rows import copy_rows, item_range, locate
from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.vectors import (
    LANES,
    Ints,
    Pointer,
    fault,
    inline,
    kernel,
    local,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.shuffles import pick


@inline
def _index(indices: Pointer, index_size: int, at: int) -> int:
    return typed(indices, np.int64)[at] if index_size == 8 else typed(indices, np.int32)[at]


@kernel
def slices(
    item: int,
    x: Pointer,
    indices: Pointer,
    y: Pointer,
    index_size: int,
    depth: int,
    lengths: Ints,
    tiles: Tiles,
    axes: Ints,
) -> int:
    """Each row of a tile is the slice of `x` that `depth` indices into `lengths` lead to."""
    offsets = local(item, 3)
    for tile in item_range(item, tiles.chunk, tiles.total):
        rows, size = locate(tiles, axes, tile, offsets, 3)
        for row in range(rows):
            position = 0
            for axis in range(depth):
                index, length = (
                    _index(indices + offsets[1], index_size, row * depth + axis),
                    lengths[axis],
                )
                if not -length <= index < length:
                    return fault(index)
                position = position * length + (index + length if index < 0 else index)
            source = x + (offsets[0] + position * tiles.columns)
            copy_rows(y + (offsets[2] + row * tiles.columns), 0, source, 0, 1, size)
    return 0


def columns(itemsize: int) -> Entry:
    """The same single elements of every row of `x`. A tile is at least LANES wide."""
    element = getattr(np, "float32" if itemsize == 4 else f"uint{8 * itemsize}")

    @kernel
    def columns(
        item: int,
        x: Pointer,
        indices: Pointer,
        y: Pointer,
        index_size: int,
        length: int,
        tiles: Tiles,
        axes: Ints,
    ) -> int:
        offsets, chosen = local(item, 3), local(item, LANES)
        for tile in item_range(item, tiles.chunk, tiles.total):
            rows, width = locate(tiles, axes, tile, offsets, 3)
            source, target = typed(x + offsets[0], element), typed(y + offsets[2], element)
            for left in range(0, width, LANES):
                column = min(left, width - LANES)
                for lane in range(LANES):
                    index = _index(indices + offsets[1], index_size, column + lane)
                    if not -length <= index < length:
                        return fault(index)
                    chosen[lane] = index + length if index < 0 else index
                for row in range(rows):
                    picked = pick(source + row * length, chosen)
                    store(target + (row * tiles.columns + column), picked)
        return 0

    return columns


def elements(itemsize: int) -> Entry:
    """Each element of `y` has its own index into an axis of `x` that has `length` and `stride`."""
    element = getattr(np, f"uint{8 * itemsize}")

    @kernel
    def elements(
        item: int,
        x: Pointer,
        indices: Pointer,
        y: Pointer,
        index_size: int,
        length: int,
        stride: int,
        row_strides: Ints,
        column_strides: Ints,
        tiles: Tiles,
        axes: Ints,
    ) -> int:
        offsets = local(item, 3)
        for tile in item_range(item, tiles.chunk, tiles.total):
            rows, width = locate(tiles, axes, tile, offsets, 3)
            for _ in range(rows):
                source, listed, target = x + offsets[0], indices + offsets[1], y + offsets[2]
                for _ in range(width):
                    index = _index(listed, index_size, 0)
                    if not -length <= index < length:
                        return fault(index)
                    place = source + (index + length if index < 0 else index) * stride
                    typed(target, element)[0] = typed(place, element)[0]
                    source += column_strides[0]
                    listed += column_strides[1]
                    target += column_strides[2]
                for operand in range(3):
                    offsets[operand] += row_strides[operand]
        return 0

    return elements
