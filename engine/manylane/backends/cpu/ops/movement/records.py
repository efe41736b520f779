"""What the kernels that move elements and their lowering agree on."""

from typing import NamedTuple

from manylane.backends.cpu.parameters import Ints, Pointer


class Tiles(NamedTuple):
    """`total` tiles, `chunk` to an item, of at most `height` of `rows` by `width` of `columns`.

    `axes` is a table of `rank` axes, innermost first. Each has a length, each operand's stride,
    and how far a step moves along the rows and the columns.
    """

    items: int
    total: int
    chunk: int
    rank: int
    rows: int
    columns: int
    height: int
    width: int
    axes: Ints


class CopyStep(NamedTuple):
    x: Pointer
    y: Pointer
    nbytes: int
    chunk: int


class JoinStep(NamedTuple):
    whole: Pointer
    parts: Ints
    edges: Ints
    tiles: Tiles
    splits: int


class BorderStep(NamedTuple):
    y: Pointer
    value: Pointer
    itemsize: int
    tiles: Tiles
    before: int
    kept: int
    step: int
    period: int


class TriangleStep(NamedTuple):
    x: Pointer
    y: Pointer
    diagonal: Ints
    upper: int
    itemsize: int
    matrix_rows: int
    tiles: Tiles


class StridedStep(NamedTuple):
    x: Pointer
    y: Pointer
    tiles: Tiles
    x_stride: int
    y_stride: int
