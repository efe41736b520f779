"""Depthwise convolutions, and those of groups so narrow that lane by lane is quickest."""

from __future__ import annotations

import math

import numpy as np

from manylane.backends.cpu.ops.gathering.lowering import Gather
from manylane.backends.cpu.ops.products.axes import axes_of, blocks_of
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import (
    ANY_WINDOW,
    NARROW_GROUPS,
    NARROW_WINDOWS,
    SHARED_WINDOWS,
    DepthwiseStep,
    Rescaling,
)
from manylane.backends.cpu.ops.products.weighted import Weighted, header
from manylane.backends.cpu.weights.choice import lanewise_format
from manylane.backends.cpu.weights.formats import SLOPE, Tile
from manylane.backends.cpu.weights.panels import lay_out
from manylane.backends.cpu.workload import Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer, Tensor
from manylane.tracing import ceil_div, maximum


class Depthwise(Weighted):
    """Where a channel has several filters, each of them first gets its own copy of it."""

    @staticmethod
    def suits(linear: Linear, lanes: int) -> bool:
        groups, (filters, channels, *_) = linear.anchor.attributes["group"], linear.weights.shape
        is_plain = linear.scale is None and not linear.residual and filters >= lanes
        is_square = channels in NARROW_GROUPS and filters == groups * channels
        is_narrow = filters < groups * lanes and (channels == 1 or is_square)
        return linear.is_depthwise or (is_plain and is_narrow)

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        lanes, order = self.target.lanes, np.arange(self.channels)
        self.cache_bytes = settings.cache_bytes
        group, self.gather = linear.weights.shape[1], None
        if group == 1 and not linear.is_depthwise:
            sources = order // (self.channels // self.attributes["group"])
            copying = Layer("Gather", [linear.x, Tensor.constant(sources)], [linear.x], {"axis": 1})
            self.gather, self.sources = Gather(copying, settings), self.keep(sources)
            self.kernels += self.gather.kernels
        if self.channels > lanes and self.channels % lanes:  # the last two vectors overlap
            order = np.concatenate([order[: self.channels // lanes * lanes], order[-lanes:]])
        weights = np.moveaxis(linear.weights, 1, -1).reshape(self.channels, -1)[order].T
        rows = {row: values[:, order] for row, values in header(linear).items()}
        kind = lanewise_format(self.target, linear.scale is not None)
        panels = lay_out(kind, Tile(1, 1, lanes), None, weights[None].shape)
        self.packed = self.keep(panels.pack(weights[None, None], rows))
        self.slopes = self.keep(header(linear)[SLOPE].copy()) if self.ending.activation else None
        taps, pads = self.kernel_shape[-1], self.attributes["pads"] or (0, 0)
        stride, dilation = linear.across
        padding = max(pads[len(pads) // 2 - 1], pads[-1])
        narrow = self.channels < lanes
        is_listed = (taps, stride, dilation) in (
            NARROW_WINDOWS if narrow or group > 1 else SHARED_WINDOWS
        )
        if not is_listed or padding > (taps - 1) * dilation:
            taps, stride, dilation = ANY_WINDOW
        options = {"taps": taps, "stride": stride, "dilation": dilation, "narrow": narrow}
        self.kernel = self.use(
            "depthwise.depthwise", integers=linear.scale is not None, group=group, **options
        )

    def emit(
        self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, rescaling: Rescaling
    ) -> None:
        depth, height, width = axes_of(x, y, self.window(x))
        planes = x.shape[0] * depth.outputs
        if self.gather:
            rows = x.view((math.prod(x.shape[:-1]), x.shape[-1]))
            x = self.gather.take(tape, rows, self.sources, 1)
        pixel_ns = ceil_div(self.channels, self.target.lanes) * (1 + self.depth / 6)
        pixels = split(y.count // self.channels, pixel_ns).size
        height, width = blocks_of(height, width, maximum(pixels, 8), self.by_rows)
        step = DepthwiseStep(
            x, self.packed, y, depth, height, width, self.channels, self.ending, self.slopes,
            self.levels, rescaling, 2 * x.nbytes > self.cache_bytes,
        )  # fmt: skip
        tape.emit(self.kernel, planes * height.blocks * width.blocks, step)
