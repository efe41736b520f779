"""Products over staged windows: convolutions, and every product of narrow values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.packed import PackedMatrix, keep_panels
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import (
    ANY_WINDOW,
    NARROW_WINDOWS,
    SHARED_WINDOWS,
    Axis,
    DepthwiseStep,
    OverlapStep,
    Rescaling,
    WindowsStep,
)
from manylane.backends.cpu.ops.products.weighted import Weighted, flat_header, header
from manylane.backends.cpu.weights.choice import choose_format
from manylane.backends.cpu.weights.formats import SLOPE, SUMS, Format, Tile
from manylane.backends.cpu.weights.panels import divide, lay_out
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.executable.layout import SCRATCH_BYTES
from manylane.graph import Layer
from manylane.operators.spatial.windows import Window, transposed_window
from manylane.tracing import branching, ceil_div, maximum, require, surely, where

_POINT = Axis(1, 1, 1, 1, 1, 0, 1, 1, 0)


class Windowed(Weighted):
    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        self.groups = groups = self.attributes.get("group", 1)
        weights = linear.weights[None, None]
        if linear.is_convolution:
            run = linear.weights.shape[1] * linear.weights.shape[-1]
            weights = np.moveaxis(linear.weights, 1, -1).reshape(groups, -1, self.depth // run, run)
            weights = np.moveaxis(weights, 1, -1)
        kind, rows = choose_format(weights, self.target, settings.bfloat16), header(linear, groups)
        if kind.is_integer:
            zero = 1 if linear.input_scale else self.levels.zero
            rows[SUMS] = -zero * weights.sum((1, 2), dtype=np.int32)
        self.kernel = self.use("matrices.windows", staged=kind.inputs.name)
        self.panels, self.packed = keep_panels(self, kind, weights, rows)

    def emit(
        self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, rescaling: Rescaling
    ) -> None:
        is_matrix, channels = not self.kernel_shape, self.depth // math.prod(self.kernel_shape)
        if is_matrix:
            images, axes = 1, _matrix_axes(y.count // self.channels)
        else:
            images, axes = x.shape[0], _axes(x, y, self.window(x))
        if all(
            axis.taps == axis.stride == 1 and surely(axis.size == axis.outputs) for axis in axes
        ):
            images = images if rescaling.scales else 1
            axes = _matrix_axes(y.count // self.channels // images)
        depth, height, width = axes
        planes = images * depth.outputs * self.groups
        staged = math.prod(min(axis.stride / axis.taps, 1) for axis in (height, width))
        area = height.outputs * width.outputs
        pixels, shape = divide(self.panels, area, planes, self.channels, staged)
        height, width = _blocks(height, width, pixels)
        width = width._replace(unfolded=width.dilation > 1 or width.stride > width.taps)
        _check_scratch(depth.taps * channels, height, width, 8 * shape.segments)
        step = WindowsStep(
            x, self.packed, residual, y, depth, height, width, self.groups, channels,
            self.panels.nbytes, shape, self.ending, self.levels, rescaling,
        )  # fmt: skip
        tape.emit(self.kernel, planes * height.blocks * width.blocks * shape.panel_blocks, step)


class Depthwise(Weighted):
    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        lanes, order = self.target.lanes, np.arange(self.channels)
        if self.channels > lanes and self.channels % lanes:  # the last two vectors overlap
            order = np.concatenate([order[: self.channels // lanes * lanes], order[-lanes:]])
        weights = linear.weights.reshape(self.channels, -1)[order].T
        rows = {row: values[:, order] for row, values in header(linear).items()}
        panels = lay_out(Format.LANEWISE, Tile(1, 1, lanes), None, weights[None].shape)
        self.packed = self.keep(panels.pack(weights[None, None], rows))
        self.slopes = self.keep(header(linear)[SLOPE].copy()) if self.ending.activation else None
        taps, pads = self.kernel_shape[-1], self.attributes["pads"] or (0, 0)
        stride, dilation = ((self.attributes[key] or (1,))[-1] for key in ("strides", "dilations"))
        padding = max(pads[len(pads) // 2 - 1], pads[-1])
        narrow = self.channels < lanes
        is_listed = (taps, stride, dilation) in (NARROW_WINDOWS if narrow else SHARED_WINDOWS)
        if not is_listed or padding > (taps - 1) * dilation:
            taps, stride, dilation = ANY_WINDOW
        options = {"taps": taps, "stride": stride, "dilation": dilation, "narrow": narrow}
        self.kernel = self.use("depthwise.depthwise", integers=linear.scale is not None, **options)

    def emit(
        self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, rescaling: Rescaling
    ) -> None:
        _, height, width = _axes(x, y, self.window(x))
        pixel_ns = ceil_div(self.channels, self.target.lanes) * (1 + self.depth / 6)
        pixels = split(y.count // self.channels, pixel_ns).size
        height, width = _blocks(height, width, maximum(pixels, 8))
        step = DepthwiseStep(
            x, self.packed, y, height, width, self.channels, self.ending, self.slopes,
            self.levels, rescaling,
        )  # fmt: skip
        tape.emit(self.kernel, x.shape[0] * height.blocks * width.blocks, step)


class Transposed(Weighted):
    """Each input pixel times every tap, then each output pixel adds up what lands on it."""

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        groups = self.attributes["group"]
        weights = np.moveaxis(linear.weights, 1, -1)
        self.matrix = PackedMatrix(self, weights.reshape(groups, len(weights) // groups, -1), {})
        self.header = self.keep(flat_header(linear))
        self.kernel = self.use("overlap.overlap")
        self.sliding |= {key: self.attributes[key] for key in ("output_padding", "output_shape")}

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> Operand:
        y = super().arrange(tape, x, *others)
        tape.count(2 * x.count * self.matrix.columns)
        return y

    def emit(self, tape: Tape, x: Operand, y: Operand, *_: Any) -> None:
        matrix, rows, pixels = self.matrix, math.prod(x.shape[:-1]), y.count // self.channels
        taps = tape.allocate((rows, matrix.groups, matrix.columns), FLOAT)
        matrix.multiply(tape, x, taps, rows)
        spatial = x.shape[1:-1]
        geometry = branching(lambda: transposed_window(spatial, self.kernel_shape, **self.sliding))
        depth, height, width = _axes(x, y, geometry)
        items, chunk = split(pixels, 5 * math.prod(self.kernel_shape) + taps.count / pixels / 4)
        step = OverlapStep(
            taps, self.header, y, depth, height, width, matrix.groups,
            self.channels // matrix.groups, pixels, chunk, self.ending,
        )  # fmt: skip
        tape.emit(self.kernel, items, step)


def _matrix_axes(rows: int) -> Sequence[Axis]:
    return _POINT, _POINT, Axis(rows, rows, 1, 1, 1, 0, rows, 1, 0)


def _axes(x: Operand, y: Operand, geometry: Window) -> Sequence[Axis]:
    """Depth, height and width, each in one block."""
    columns = x.shape[1:-1], y.shape[1:-1], *geometry[:4]
    axes = [Axis._make((*each, each[1], 1, 0)) for each in zip(*columns, strict=True)]
    depth, height, width = (_POINT, _POINT, *axes)[-3:]
    return depth._replace(block=1, blocks=depth.outputs, unfolded=1), height, width


def _blocks(height: Axis, width: Axis, pixels: int) -> tuple[Axis, Axis]:
    """Whole rows, or a part of one, so that a block's outputs are contiguous."""
    height = _cut(height, maximum(round(pixels / width.outputs), 1))
    width = where(3 * pixels < 2 * width.outputs, _cut(width, pixels), width)
    return height._replace(unfolded=_has_gaps(height)), width


def _cut(axis: Axis, most: int) -> Axis:
    block = ceil_div(axis.outputs, ceil_div(axis.outputs, most))
    return axis._replace(block=block, blocks=ceil_div(axis.outputs, block))


def _extent(axis: Axis) -> int:
    span = (axis.block - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
    return where(axis.unfolded, axis.block * axis.taps, span)


def _has_gaps(axis: Axis) -> bool:
    return axis.block * axis.taps < _extent(axis)


def _check_scratch(values_per_pixel: int, height: Axis, width: Axis, tables: int) -> None:
    needed = 4 * values_per_pixel * _extent(height) * _extent(width)
    needed += 16 * height.block * width.block + tables + 1024
    require(
        needed <= SCRATCH_BYTES,
        lambda: f"its windows need {needed:,} bytes, and the limit is {SCRATCH_BYTES:,}",
    )
