"""Products over staged windows: convolutions, and every product of narrow values."""

from __future__ import annotations

import math

import numpy as np

from manylane.backends.cpu.ops.products.axes import (
    axes_of,
    blocks_of,
    check_scratch,
    extent,
    has_gaps,
    matrix_axes,
)
from manylane.backends.cpu.ops.products.packed import keep_panels
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import Rescaling, WindowsStep
from manylane.backends.cpu.ops.products.weighted import Weighted, header
from manylane.backends.cpu.weights.choice import choose_format
from manylane.backends.cpu.weights.formats import SUMS
from manylane.backends.cpu.weights.panels import divide
from manylane.backends.cpu.workload import Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Layer
from manylane.tracing import surely

_SHORTEST_RUN = 16
"""Fewer channels than this are better copied next to those of the other taps."""


class Windowed(Weighted):
    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        self.groups = groups = self.attributes.get("group", 1)
        weights, self.taps_apart = linear.weights[None, None], False
        if linear.is_convolution:
            run, gap = linear.weights.shape[1], linear.across[1]
            self.taps_apart = gap > 1 and run >= _SHORTEST_RUN
            run *= 1 if self.taps_apart else linear.weights.shape[-1]
            weights = np.moveaxis(linear.weights, 1, -1).reshape(groups, -1, self.depth // run, run)
            weights = np.moveaxis(weights, 1, -1)
        kind, rows = choose_format(weights, self.target, settings.bfloat16), header(linear, groups)
        if kind.is_integer:
            zero = 1 if linear.input_scale else self.levels.zero - 128 * (kind.inputs == np.int8)
            rows[SUMS] = -zero * weights.sum((1, 2), dtype=np.int32)
        self.kernel = self.use("matrices.windows", staged=kind.inputs.name, paired=kind.is_paired)
        self.totals = kind.takes_totals and weights.dtype != np.int8
        self.panels, self.packed = keep_panels(self, kind, weights, rows)

    def emit(
        self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, rescaling: Rescaling
    ) -> None:
        is_matrix, channels = not self.kernel_shape, self.depth // math.prod(self.kernel_shape)
        if is_matrix:
            images, axes = 1, matrix_axes(y.count // self.channels)
        else:
            images, axes = x.shape[0], axes_of(x, y, self.window(x))
        if all(
            axis.taps == axis.stride == 1 and surely(axis.size == axis.outputs) for axis in axes
        ):
            images = images if rescaling.scales else 1
            axes = matrix_axes(y.count // self.channels // images)
        depth, height, width = axes
        planes = images * depth.outputs * self.groups
        staged = math.prod(min(axis.stride / axis.taps, 1) for axis in (height, width))
        area = height.outputs * width.outputs
        pixels, shape = divide(self.panels, area, planes, self.channels, staged)
        height, width = blocks_of(height, width, pixels, self.by_rows)
        apart = width.dilation > 1 or width.stride > width.taps
        width = width._replace(unfolded=has_gaps(width) if self.taps_apart else apart)
        paired = 8 * shape.segments * shape.steps * self.panels.kind.is_paired
        tables = (20 + paired) * (height.block * width.block + 1) + 8 * shape.segments + 1024
        check_scratch(4 * depth.taps * channels * extent(height) * extent(width) + tables)
        step = WindowsStep(
            x, self.packed, residual, y, depth, height, width, self.groups, channels,
            self.panels.nbytes, shape, self.ending, self.levels, rescaling, self.totals,
        )  # fmt: skip
        tape.emit(self.kernel, planes * height.blocks * width.blocks * shape.panel_blocks, step)
