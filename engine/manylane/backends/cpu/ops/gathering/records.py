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


REDUCTIONS = ("none", "add", "mul", "max", "min")


class ScatterSlicesStep(NamedTuple):
    updates: Pointer
    indices: Pointer
    y: Pointer
    index_size: int
    depth: int
    lengths: Ints
    reduction: int
    total: int
    chunk: int
    size: int
    width: int


class ScatterElementsStep(NamedTuple):
    """The `x` of `places` is what is written, and its `y` has the updates."""

    places: ElementsStep
    reduction: int
