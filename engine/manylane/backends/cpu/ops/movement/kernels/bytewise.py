"""Copies between strided layouts. They count in bytes, so each serves every element type."""

import numpy as np

from manylane.backends.cpu.ops.movement.kernels.rows import copy_rows, fill, locate, repeated_word
from manylane.backends.cpu.ops.movement.records import (
    BorderStep,
    JoinStep,
    StridedStep,
    TriangleStep,
)
from manylane.backends.cpu.vectors import Ints, Pointer, address, inline, item_range, kernel, local
from manylane.backends.cpu.vectors.entry import resolve

PATTERN_BYTES = 4096


@kernel
def strided(item: int, p: StridedStep) -> None:
    """A tile's columns are contiguous bytes, and its rows are the strides apart."""
    offsets = local(item, 2)
    for tile in item_range(item, p.tiles.chunk, p.tiles.total):
        rows, size = locate(p.tiles, tile, offsets, 2)
        source, target = p.x + offsets[0], p.y + offsets[1]
        if p.x_stride == 0 and p.y_stride == size and size <= 8 and size & (size - 1) == 0:
            fill(target, repeated_word(source, size), rows * size)
        else:
            copy_rows(target, p.y_stride, source, p.x_stride, rows, size)


@kernel
def join(item: int, bases: Ints, p: JoinStep) -> None:
    """Part `i` is the bytes from `edges[i]` to `edges[i + 1]` of each row of the whole.

    The two offsets of a tile are its first row and its first byte.
    """
    edges = p.edges
    corner, part = local(item, 2), 0
    for tile in item_range(item, p.tiles.chunk, p.tiles.total):
        rows, width = locate(p.tiles, tile, corner, 2)
        row, at, end = corner[0], corner[1], corner[1] + width
        part = part if at else 0
        while at < end:
            while edges[part + 1] <= at:
                part += 1
            x_stride, y_stride = edges[part + 1] - edges[part], p.tiles.columns
            x = resolve(p.parts[part], bases) + (row * x_stride + at - edges[part])
            y = p.whole + (row * y_stride + at)
            if p.splits:
                x, x_stride, y, y_stride = y, y_stride, x, x_stride
            size = min(end, edges[part + 1]) - at
            if address(x) != address(y):  # A cache grows in place.
                copy_rows(y, y_stride, x, x_stride, rows, size)
            at += size


@inline
def _image(position: int, length: int, period: int) -> int:
    """Where a position outside an axis takes its value from. A period of zero repeats the edge."""
    if period == 0:
        return min(max(position, 0), length - 1)
    position %= period
    return position if position < length else period - position


@kernel
def border(item: int, scratch: Pointer, p: BorderStep) -> None:
    """Pads one axis in place, with `value` if there is one, and else with what it has.

    A row has `before` bytes of padding, `kept` bytes, and more padding; a position along the axis
    takes `step` bytes. The columns of the tiles are the bytes of padding alone.
    """
    tiles = p.tiles
    corner, stride = local(item, 2), tiles.columns + p.kept
    if address(p.value):
        fill(scratch, repeated_word(p.value, p.itemsize), min(tiles.width, PATTERN_BYTES))
    for tile in item_range(item, tiles.chunk, tiles.total):
        rows, width = locate(tiles, tile, corner, 2)
        first, at, end = p.y + corner[0] * stride, corner[1], corner[1] + width
        while at < end:
            place, stop = (at, min(end, p.before)) if at < p.before else (at + p.kept, end)
            if address(p.value):
                source, source_stride, size = scratch, 0, min(stop - at, PATTERN_BYTES)
            else:
                position, within = divmod(place - p.before, p.step)
                source = first + (
                    p.before + _image(position, p.kept // p.step, p.period) * p.step + within
                )
                source_stride, size = stride, min(stop - at, p.step - within)
            copy_rows(first + place, stride, source, source_stride, rows, size)
            at += size


@kernel
def triangle(item: int, p: TriangleStep) -> None:
    """Keeps what is on one side of a diagonal of each matrix, and zeroes the rest."""
    tiles = p.tiles
    corner = local(item, 2)
    shift = min(max(p.diagonal[0], -p.matrix_rows), tiles.columns) + 1 - p.upper
    for tile in item_range(item, tiles.chunk, tiles.total):
        rows, width = locate(tiles, tile, corner, 2)
        for row in range(corner[0], corner[0] + rows):
            start = row * tiles.columns + corner[1]
            left = min(max((row % p.matrix_rows + shift) * p.itemsize - corner[1], 0), width)
            kept, size, zeroed = (left, width - left, 0) if p.upper else (0, left, left)
            copy_rows(p.y + (start + kept), 0, p.x + (start + kept), 0, 1, size)
            fill(p.y + (start + zeroed), np.int64(0), width - size)
