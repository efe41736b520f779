"""What the kernels that gather and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.ops.movement.records import Tiles
from manylane.backends.cpu.parameters import Ints, Pointer


class SlicesStep(NamedTuple):
    x: Pointer
    indices: Pointer
    y: Pointer
    index_size: int
    depth: int
    lengths: Ints
    tiles: Tiles


class ColumnsStep(NamedTuple):
    x: Pointer
    indices: Pointer
    y: Pointer
    index_size: int
    length: int
    tiles: Tiles


class ElementsStep(NamedTuple):
    x: Pointer
    indices: Pointer
    y: Pointer
    index_size: int
    length: int
    stride: int
    row_strides: Ints
    column_strides: Ints
    tiles: Tiles
