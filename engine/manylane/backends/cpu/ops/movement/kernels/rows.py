"""What the kernels that move bytes share: finding a tile, and copying or filling short rows."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.vectors import (
    LANES,
    Ints,
    Pointer,
    copy_bytes,
    inline,
    splat,
    store,
    typed,
)

VECTOR_BYTES = 4 * LANES
LONG_ROW = 2048
"""From this many bytes on, the C library's copy repays its call."""


@inline
def locate(tiles: Tiles, tile: int, offsets: Ints, operands: int) -> tuple[int, int]:
    """Gives a tile's height and width, and writes where it starts in each operand to `offsets`."""
    axes, row, column = tiles.axes, 0, 0
    for operand in range(operands):
        offsets[operand] = 0
    for _ in range(tiles.rank):
        index, tile = tile, 0
        if index >= axes[0]:
            tile, index = divmod(index, axes[0])
        for operand in range(operands):
            offsets[operand] += index * axes[1 + operand]
        row += index * axes[operands + 1]
        column += index * axes[operands + 2]
        axes += operands + 3
    return min(tiles.height, tiles.rows - row), min(tiles.width, tiles.columns - column)


def _copier(piece: int, both_ends: bool) -> Any:
    """Copies rows of exactly one piece, or of up to two pieces that overlap in the middle."""

    def copy(y: Pointer, y_stride: int, x: Pointer, x_stride: int, rows: int, size: int) -> None:
        for _ in range(rows):
            copy_bytes(y, x, piece)
            if both_ends:
                copy_bytes(y + (size - piece), x + (size - piece), piece)
            x, y = x + x_stride, y + y_stride

    return inline(copy)


_copy_1, _copy_4 = _copier(1, False), _copier(4, False)
_copy_to_4, _copy_to_8, _copy_to_16, _copy_to_32, _copy_to_64 = (
    _copier(piece, True) for piece in (2, 4, 8, 16, 32)
)


@inline
def copy_rows(y: Pointer, y_stride: int, x: Pointer, x_stride: int, rows: int, size: int) -> None:
    """Copies `rows` runs of `size` bytes. How to copy one is decided once for all of them."""
    if size >= LONG_ROW:
        for row in range(rows):
            copy_bytes(y + row * y_stride, x + row * x_stride, size)
    elif size > 64:
        for _ in range(rows):
            for at in range(0, size - 64, 64):
                copy_bytes(y + at, x + at, 64)
            copy_bytes(y + (size - 64), x + (size - 64), 64)
            x, y = x + x_stride, y + y_stride
    elif size > 32:
        _copy_to_64(y, y_stride, x, x_stride, rows, size)
    elif size > 16:
        _copy_to_32(y, y_stride, x, x_stride, rows, size)
    elif size >= 8:
        _copy_to_16(y, y_stride, x, x_stride, rows, size)
    elif size > 4:
        _copy_to_8(y, y_stride, x, x_stride, rows, size)
    elif size == 4:
        _copy_4(y, y_stride, x, x_stride, rows, size)
    elif size > 1:
        _copy_to_4(y, y_stride, x, x_stride, rows, size)
    elif size == 1:
        _copy_1(y, y_stride, x, x_stride, rows, size)


@inline
def repeated_word(element: Pointer, size: int) -> Any:
    """Eight bytes that repeat an element of 1, 2, 4 or 8."""
    if size == 4:
        return np.int64(typed(element, np.uint32)[0]) * 0x100000001
    if size == 8:
        return typed(element, np.int64)[0]
    if size == 2:
        return np.int64(typed(element, np.uint16)[0]) * 0x1000100010001
    return np.int64(element[0]) * 0x101010101010101


@inline
def fill_beyond(y: Pointer, word: int, size: int) -> None:
    """Fills at least `size` bytes, and fewer than two vectors more."""
    for at in range(0, size, 2 * VECTOR_BYTES):
        store(typed(y + at, np.int64), splat(word))


@inline
def fill(y: Pointer, word: int, size: int) -> None:
    """Fills `size` bytes with a `repeated_word`."""
    at = size & -2 * VECTOR_BYTES
    fill_beyond(y, word, at)
    while at + 8 <= size:
        typed(y + at, np.int64)[0] = word
        at += 8
    while at < size:
        y[at] = word >> 8 * (at & 7)
        at += 1
