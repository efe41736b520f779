"""Planning copies between strided layouts, which most data movement comes down to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from manylane.backends.cpu.ops.movement.records import StridedStep, Tiles
from manylane.backends.cpu.ops.movement.tiling import (
    Axis,
    even_part,
    merge_axes,
    strides_of,
    tile_table,
)
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import maximum, minimum, no, remembered, surely, when, where

TILE_BYTES = 8192
"""A tile's source and its target fit in the first-level cache together."""
BYTE_NS = 0.04
ROW_NS = 0.7

_LONG_AXIS = 8
_TRANSPOSED_SIDE = 64


def cover(
    axes: Sequence[Axis], shape: tuple[int, int], tile_ns: float, along: tuple[int, int] = (-2, -1)
) -> Tiles:
    """Covers `axes` with tiles of `shape`, which lie `along` two of them."""
    return _cover(tuple(axes), shape, tile_ns, along)


@remembered
def _cover(
    axes: tuple[Axis, ...], shape: tuple[int, int], tile_ns: float, along: tuple[int, int]
) -> Tiles:
    rows, columns = (at + len(axes) if surely(at < 0) else at for at in along)
    total, table = tile_table(axes, rows, columns, *shape)
    items, chunk = split(total, tile_ns + 10)
    rank = len(table) // (len(axes[0]) + 2)
    extent = _pick(axes, rows)[0], _pick(axes, columns)[0]
    return Tiles(items, total, chunk, rank, *extent, *shape, table)


def _pick(axes: Sequence[Axis], position: int) -> Axis:
    picked = axes[0]
    for at, axis in enumerate(axes[1:], 1):
        picked = where(position == at, axis, picked)
    return picked


@remembered
def row_tile(rows: int, size: int, row_ns: float = ROW_NS) -> tuple[tuple[int, int], float]:
    """A tile's shape and cost, for `rows` of `size` bytes that each cost `row_ns` besides.

    It never cuts through an element.
    """
    width = even_part(maximum(size, 1), TILE_BYTES, 64)
    height = even_part(rows, TILE_BYTES // width)
    return (height, width), height * width * (row_ns / maximum(size, 1) + BYTE_NS)


def cover_rows(rows: int, size: int, row_ns: float) -> Tiles:
    """For `rows` of `size` bytes, neither zero. A tile's offsets are its row and its column."""
    return cover([(rows, 1, 0), (size, 0, 1)], *row_tile(rows, size, row_ns))


@remembered
def _long_axis(*axes: Axis) -> tuple[int, Axis]:
    """Each tile costs some divisions, so its rows had better be many."""
    inner = most = 0
    for at, axis in enumerate(axes):
        length = minimum(axis[0], _LONG_AXIS)
        inner, most = where(length >= most, at, inner), maximum(length, most)
    return inner, _pick(axes, inner)


def shifted(operand: Operand, nbytes: int) -> Operand:
    """What is left of an operand after `nbytes`."""
    start = nbytes // operand.dtype.itemsize
    return operand.view((operand.count - start,), start)


class Movement(CpuWorkload):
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
        self.strided = self.use("bytewise.strided")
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
        size = x.dtype.itemsize
        axes = merge_axes(zip(lengths, strides, strides_of(lengths, size), strict=True))
        if not axes or (len(axes) == 1 and surely(axes[0][1] == size)):
            tape.check_size(shape, x.dtype)
            return x.view(shape, start // size)
        y = tape.allocate(shape, x.dtype)
        for _ in when(y.count):
            self.copy(tape, shifted(x, start), y, axes)
            tape.count(0, 2 * y.nbytes)
        return y

    def copy(self, tape: Tape, x: Operand, y: Operand, axes: list[Axis]) -> None:
        """`axes` are merged, and in the order of `y`."""
        size = x.dtype.itemsize
        *outer, (length, x_stride, y_stride) = axes = axes or [(1, 0, 0)]
        is_run, flips, across = (x_stride == size) & (y_stride == size), False, 0
        for at, axis in enumerate(outer if self.transposes else ()):
            is_dense = (axis[1] == size) & (axis[0] > 1) & no(is_run)
            flips, across = flips | is_dense, where(is_dense, at, across)
        for _ in when(flips):
            self._transpose(tape, x, y, axes, across)
        for _ in when(no(flips)):
            axes = [*outer, (where(is_run, 1, length), x_stride, y_stride)]
            self._copy_rows(tape, x, y, axes, size * where(is_run, length, 1))

    def _copy_rows(self, tape: Tape, x: Operand, y: Operand, axes: list[Axis], size: int) -> None:
        inner, (rows, x_stride, y_stride) = _long_axis(*axes)
        tiles = cover([*axes, (size, 1, 1)], *row_tile(rows, size), (inner, -1))
        tape.emit(self.strided, tiles.items, StridedStep(x, y, tiles, x_stride, y_stride))

    def _transpose(self, tape: Tape, x: Operand, y: Operand, axes: list[Axis], across: int) -> None:
        (rows, x_stride, _), (columns, _, y_stride) = axes[-1], _pick(axes, across)
        size, area = self.itemsize, 2 * TILE_BYTES // self.itemsize
        height = even_part(rows, maximum(_TRANSPOSED_SIDE, area // columns), 16)
        width = even_part(columns, area // height, 16)
        tiles = cover(axes, (height, width), 0.25 * height * width, (-1, across))
        tape.emit(
            self.tiled, tiles.items, StridedStep(x, y, tiles, x_stride // size, y_stride // size)
        )
