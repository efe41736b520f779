"""Walking several strided operands together, one two-dimensional tile at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from manylane.tracing import all_of, ceil_div, is_word, maximum, minimum, remembered, surely, where

Axis: TypeAlias = tuple[int, ...]
"""A length, and then each operand's stride in bytes."""


def strides_of(shape: Sequence[int], itemsize: int) -> list[int]:
    """The strides of a contiguous tensor."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return strides[::-1]


def broadcast_strides(shape: Sequence[int], itemsize: int, target: Sequence[int]) -> list[int]:
    """The strides of a contiguous tensor that is repeated to fill `target`."""
    added = len(target) - len(shape)
    own = zip(shape, strides_of(shape, itemsize), target[added:], strict=True)
    return [0] * added + [
        stride if is_word(length) and length is wanted else where(length == 1, 0, stride)
        for length, stride, wanted in own
    ]


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same places in the same order.

    Where their number depends on the request, those that are spare come first, with a length of 1.
    """
    return list(_merged(*axes))


@remembered
def _merged(*axes: Axis) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        length, *strides = axis
        if surely(length == 1):
            continue
        if not merged:
            merged = [axis]
            continue
        outer, *outer_strides = merged[-1]
        follows = all_of(a == length * b for a, b in zip(outer_strides, strides, strict=True))
        joined = [*merged[:-1], (outer * length, *strides)]
        if surely(follows):
            merged = joined
            continue
        spare = [(1, *[0] * len(strides))]
        longer = where(follows | (outer == 1), spare + joined, [*merged, axis])
        merged = where(length == 1, spare + merged, longer)
    return merged


@remembered
def even_part(length: int, most: int, multiple: int = 1) -> int:
    """The size of about equal parts of at most `most`, so that the last one is no sliver."""
    parts = ceil_div(length, maximum(most, 1))
    return minimum(ceil_div(length, parts * multiple) * multiple, length)


def tile_table(
    axes: Sequence[Axis], row_axis: int, column_axis: int, height: int, width: int
) -> tuple[int, tuple[int, ...]]:
    """The number of tiles, and the table of axes that goes with `Tiles`.

    An empty axis has one tile, of no elements.
    """
    count, table = 1, list[int]()
    for position, (size, *strides) in reversed([*enumerate(axes)]):
        is_rows, is_columns = position == row_axis, position == column_axis
        down, across = where(is_rows, height, 0), where(is_columns, width, 0)
        step = where(is_rows, height, where(is_columns, width, 1))
        if not surely((length := ceil_div(maximum(size, 1), step)) == 1):
            table += (length, *[stride * step for stride in strides], down, across)
            count *= length
    return count, tuple(table)
