"""The axes of a sliding window, and how they are cut into work items."""

from __future__ import annotations

from collections.abc import Sequence

from manylane.backends.cpu.ops.products.records import Axis
from manylane.backends.native.operands import Operand
from manylane.executable.layout import SCRATCH_BYTES
from manylane.operators.spatial.windows import Window
from manylane.tracing import ceil_div, maximum, require, where

_POINT = Axis(1, 1, 1, 1, 1, 0, 1, 1, 0)


def matrix_axes(rows: int) -> Sequence[Axis]:
    return _POINT, _POINT, Axis(rows, rows, 1, 1, 1, 0, rows, 1, 0)


def axes_of(x: Operand, y: Operand, geometry: Window) -> Sequence[Axis]:
    """Depth, height and width, each in one block."""
    columns = x.shape[1:-1], y.shape[1:-1], *geometry[:4]
    axes = [Axis._make((*each, each[1], 1, 0)) for each in zip(*columns, strict=True)]
    depth, height, width = (_POINT, _POINT, *axes)[-3:]
    return depth._replace(block=1, blocks=depth.outputs, unfolded=1), height, width


def blocks_of(height: Axis, width: Axis, pixels: int, by_rows: bool = False) -> tuple[Axis, Axis]:
    """Whole rows, or a part of one, so that a block's outputs are contiguous."""
    height = cut(height, 1 if by_rows else maximum(round(pixels / width.outputs), 1))
    width = where(3 * pixels < 2 * width.outputs, cut(width, pixels), width)
    return height._replace(unfolded=has_gaps(height)), width


def extent(axis: Axis) -> int:
    span = (axis.block - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
    return where(axis.unfolded, axis.block * axis.taps, span)


def has_gaps(axis: Axis) -> bool:
    return axis.block * axis.taps < extent(axis)


def check_scratch(needed: int) -> None:
    require(
        needed <= SCRATCH_BYTES,
        lambda: f"its windows need {needed:,} bytes, and the limit is {SCRATCH_BYTES:,}",
    )


def cut(axis: Axis, most: int) -> Axis:
    block = ceil_div(axis.outputs, ceil_div(axis.outputs, most))
    return axis._replace(block=block, blocks=ceil_div(axis.outputs, block))
