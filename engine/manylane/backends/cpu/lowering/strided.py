"""Planning copies between strided layouts, which most data movement comes down to."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from manylane.backends.cpu.machine.kernel import Kernel
from manylane.backends.cpu.tape import Operand, Tape, split
from manylane.backends.cpu.tiling import (
    Axis,
    Tiles,
    even_part,
    merge_axes,
    strides_of,
    tile_table,
)
from manylane.backends.cpu.workload import NativeWorkload, Settings
from manylane.graph import Layer

TILE_BYTES = 8192
"""A tile's source and its target fit in the first-level cache together."""
BYTE_NS = 0.04
ROW_NS = 0.7

_LONG_AXIS = 8
_TRANSPOSED_SIDE = 64


def emit_tiles(
    tape: Tape,
    kernel: Kernel,
    axes: Sequence[Axis],
    shape: tuple[int, int],
    tile_ns: float,
    along: tuple[int, int] = (-2, -1),
    /,
    **arguments: Any,
) -> None:
    """Adds a step that covers `axes` with tiles of `shape`, which lie `along` two of them."""
    items, tiles, table = _cover(tuple(axes), shape, tile_ns, along)
    tape.emit(kernel, items, tiles=tiles, axes=table, **arguments)


@functools.lru_cache(maxsize=256)  # a network's blocks repeat their shapes
def _cover(
    axes: tuple[Axis, ...], shape: tuple[int, int], tile_ns: float, along: tuple[int, int]
) -> tuple[int, Tiles, tuple[int, ...]]:
    rows, columns = along[0] % len(axes), along[1] % len(axes)
    total, table = tile_table(axes, rows, columns, *shape)
    items, chunk = split(total, tile_ns + 10)
    rank = len(table) // (len(axes[0]) + 2)
    return items, Tiles(total, chunk, rank, axes[rows][0], axes[columns][0], *shape), table


def row_tile(rows: int, size: int, row_ns: float = ROW_NS) -> tuple[tuple[int, int], float]:
    """A tile's shape and cost, for `rows` of `size` bytes that each cost `row_ns` besides.

    It never cuts through an element.
    """
    width = even_part(size, TILE_BYTES, 64) if size else 1
    height = even_part(rows, TILE_BYTES // width)
    return (height, width), height * width * (row_ns / (size or 1) + BYTE_NS)


def emit_rows(
    tape: Tape, kernel: Kernel, rows: int, size: int, row_ns: float, /, **arguments: Any
) -> None:
    """Adds a step over `rows` of `size` bytes, whose tiles' offsets are their row and column."""
    if rows and size:
        axes = [(rows, 1, 0), (size, 0, 1)]
        emit_tiles(tape, kernel, axes, *row_tile(rows, size, row_ns), **arguments)


def shifted(operand: Operand, nbytes: int) -> Operand:
    """What is left of an operand after `nbytes`."""
    start = nbytes // operand.dtype.itemsize
    return operand.view((operand.count - start,), start) if start else operand


class Movement(NativeWorkload):
    """A workload that only moves elements, and so takes any type."""

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return layer.output.dtype.itemsize <= 8

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.itemsize = layer.operand(0).dtype.itemsize


class StridedCopy(Movement):
    """`transposes` is for workloads that may change which axis is the contiguous one."""

    transposes = False

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.strided = self.use("movement.strided")
        if self.transposes:
            self.tiled = self.use("transpose.tiled", itemsize=self.itemsize)

    def read(
        self,
        tape: Tape,
        x: Operand,
        shape: Sequence[int],
        lengths: Sequence[int],
        strides: Iterable[int],
        start: int = 0,
    ) -> Operand:
        """What `strides` visit in `x` from byte `start` on, in `shape`: a view if it can be."""
        if 0 in shape:
            return tape.allocate(shape, x.dtype)
        size = x.dtype.itemsize
        axes = merge_axes(zip(lengths, strides, strides_of(lengths, size), strict=True))
        if not axes or (len(axes) == 1 and axes[0][1] == size):
            return x.view(shape, start // size)
        y = tape.allocate(shape, x.dtype)
        # Negative strides reach back before `start`, so a constant has to be there as a whole.
        if start and x.buffer is None and not x.address:
            x = x.view(x.shape)
            x.buffer, x.offset = tape.constant(x.array), 0
        self.copy(tape, shifted(x, start), y, axes)
        tape.count(0, 2 * y.nbytes)
        return y

    def copy(self, tape: Tape, x: Operand, y: Operand, axes: list[Axis]) -> None:
        """`axes` are merged, and in the order of `y`."""
        size = x.dtype.itemsize
        if axes and axes[-1][1:] == (size, size):
            size *= axes.pop()[0]
        elif self.transposes and size in (strides := [axis[1] for axis in axes]):
            self._transpose(tape, x, y, axes, strides.index(size))
            return
        axes = axes or [(1, 0, 0)]
        # Each tile costs some divisions, so its rows had better be many.
        inner = max(range(len(axes)), key=lambda at: (min(axes[at][0], _LONG_AXIS), at))
        rows, x_stride, y_stride = axes[inner]
        emit_tiles(
            tape, self.strided, [*axes, (size, 1, 1)], *row_tile(rows, size), (inner, -1),
            x=x, y=y, x_stride=x_stride, y_stride=y_stride,
        )  # fmt: skip

    def _transpose(self, tape: Tape, x: Operand, y: Operand, axes: list[Axis], across: int) -> None:
        (rows, x_stride, _), (columns, _, y_stride) = axes[-1], axes[across]
        size, area = self.itemsize, 2 * TILE_BYTES // self.itemsize
        height = even_part(rows, max(_TRANSPOSED_SIDE, area // columns), 16)
        width = even_part(columns, area // height, 16)
        emit_tiles(
            tape, self.tiled, axes, (height, width), 0.25 * height * width, (-1, across),
            x=x, y=y, x_stride=x_stride // size, y_stride=y_stride // size,
        )  # fmt: skip
