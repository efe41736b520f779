"""Walking several strided operands together, one two-dimensional tile at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

Axis: TypeAlias = tuple[int, ...]
"""A length, and then each operand's stride in bytes."""


class Tiles(NamedTuple):
    """`total` tiles, `chunk` to an item, of at most `height` of `rows` by `width` of `columns`.

    A table of `rank` axes goes with it, innermost first. Each has a length, each operand's
    stride, and how far a step moves along the rows and the columns.
    """

    total: int
    chunk: int
    rank: int
    rows: int
    columns: int
    height: int
    width: int


class Middle(NamedTuple):
    """What a reduction's kernel needs besides its tiles. `elements` counts the whole input."""

    inner: int
    span: int
    segments: int
    elements: int


def strides_of(shape: Sequence[int], itemsize: int) -> list[int]:
    """The strides of a contiguous tensor."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return strides[::-1]


def broadcast_strides(shape: Sequence[int], itemsize: int, rank: int) -> list[int]:
    """The strides of a contiguous tensor that is repeated to fill `rank` axes."""
    own = zip(shape, strides_of(shape, itemsize), strict=True)
    return [0] * (rank - len(shape)) + [0 if length == 1 else stride for length, stride in own]


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same places in the same order."""
    merged: list[Axis] = []
    for axis in axes:
        length = axis[0]
        if length == 1:
            continue
        if merged and merged[-1][1:] == tuple([length * stride for stride in axis[1:]]):
            merged[-1] = (merged[-1][0] * length, *axis[1:])
        else:
            merged.append(axis)
    return merged


def even_part(length: int, most: int, multiple: int = 1) -> int:
    """The size of about equal parts of at most `most`, so that the last one is no sliver."""
    parts = -(-length // max(most, 1))
    return min(-(-length // (parts * multiple)) * multiple, length)


def tile_table(
    axes: Sequence[Axis], row_axis: int, column_axis: int, height: int, width: int
) -> tuple[int, tuple[int, ...]]:
    """The number of tiles, and the table of axes that goes with `Tiles`."""
    count, table = 1, list[int]()
    for position in range(len(axes) - 1, -1, -1):
        down = height if position == row_axis else 0
        across = width if position == column_axis else 0
        axis, step = axes[position], down or across or 1
        if (length := -(-axis[0] // step)) > 1:
            table += (length, *[stride * step for stride in axis[1:]], down, across)
            count *= length
    return count, tuple(table)
