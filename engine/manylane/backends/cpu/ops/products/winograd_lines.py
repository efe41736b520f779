"""Convolutions along the last axis alone, by Winograd's algorithm."""

from __future__ import annotations

import math
from typing import Any

from manylane.backends.cpu.ops.products.axes import axes_of, check_scratch, cut
from manylane.backends.cpu.ops.products.packed import keep_panels
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import LINE_POSITIONS, LINE_TILE, LinesStep
from manylane.backends.cpu.ops.products.weighted import Weighted, flat_header
from manylane.backends.cpu.ops.products.winograd import pitch_of, takes_floats
from manylane.backends.cpu.weights.formats import Format
from manylane.backends.cpu.weights.winograd import LINES
from manylane.backends.cpu.workload import Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Layer
from manylane.tracing import ceil_div

_SHORTEST_LINE, _WIDEST_GAP = 64, 8
_MOST_WEIGHTS = 600_000
"""Each item reads all of them, and must still be short enough to pause after."""
_ITEM_PRODUCTS, _FEWEST_TILES, _MOST_TILES = 1_500_000, 24, 96


class WinogradLines(Weighted):
    @staticmethod
    def suits(linear: Linear) -> bool:
        attributes, shape = linear.anchor.attributes, linear.weights.shape
        if linear.anchor.op != "Conv" or linear.scale is not None or not takes_floats(linear):
            return False
        rank, length = len(shape) - 2, (linear.y.shape or (None, None))[-2]
        pads = [pad for at, pad in enumerate(attributes["pads"] or ()) if (at + 1) % rank]
        return (
            {*shape[2:-1], *(attributes["strides"] or ()), attributes["group"]} == {1}
            and not any(pads)
            and shape[-1] >= 3
            and linear.across[1] <= _WIDEST_GAP
            and linear.weights.size <= _MOST_WEIGHTS
            and not (isinstance(length, int) and length < _SHORTEST_LINE)
        )

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        self.kernel, self.header = (
            self.use("winograd_lines.convolve"),
            self.keep(flat_header(linear)),
        )
        weights = LINES.transform(linear.weights.reshape(self.channels, -1, self.kernel_shape[-1]))
        self.panels, self.packed = keep_panels(self, Format.FLOAT32, weights, {})
        self.most_tiles = min(max(_ITEM_PRODUCTS // weights.size, _FEWEST_TILES), _MOST_TILES)

    def emit(self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, *_: Any) -> None:
        panels, width = self.panels, axes_of(x, y, self.window(x))[-1]
        tiles = ceil_div(width.outputs, LINE_TILE * width.dilation) * width.dilation
        width = cut(width._replace(outputs=tiles), self.most_tiles)._replace(outputs=width.outputs)
        block = width.block
        x_pitch, y_pitch = (pitch_of(n, self.target.lanes) for n in (panels.steps, self.channels))
        spread = block + panels.segments * width.dilation
        check_scratch(4 * LINE_POSITIONS * (spread * x_pitch + block * y_pitch) + 8 * spread + 64)
        shape = panels.sweep(LINE_POSITIONS * y_pitch, panels.count, rows_outer=panels.count == 1)
        step = LinesStep(
            x, self.packed, panels.nbytes, self.header, residual, y, width, panels.steps,
            x_pitch, y_pitch, shape, self.ending,
        )  # fmt: skip
        tape.emit(self.kernel, math.prod(x.shape[:-2]) * width.blocks, step)
