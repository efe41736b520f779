"""Transposed convolutions, and the plain ones that are quicker to compute as those."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.movement.strided import shifted
from manylane.backends.cpu.ops.products.axes import axes_of, blocks_of, check_scratch, cut
from manylane.backends.cpu.ops.products.packed import PackedMatrix, emit_products, keep_panels
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import OverlapStep
from manylane.backends.cpu.ops.products.weighted import Weighted, flat_header, header
from manylane.backends.cpu.weights.formats import Format
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Array, Layer
from manylane.operators.spatial.windows import Window, transposed_window
from manylane.tracing import branching, ceil_div, maximum, minimum

_LINE_FLOATS = 4096
"""The sums of an item's row stay in the L1 cache."""
_FEWEST_COLUMNS = 8


class Overlapped(Weighted):
    """Each input pixel times every tap, then each output pixel adds up what lands on it.

    `weights` are [channels, filters of a group, taps...].
    """

    def __init__(self, layer: Layer, settings: Settings, linear: Linear, weights: Array) -> None:
        super().__init__(layer, settings, linear)
        self.groups = groups = self.attributes["group"]
        self.products, self.matrix, self.lanewise = weights.size // len(weights), None, None
        if weights.shape[:2] == (groups, 1) and groups > 1:
            self.lanewise = self.keep(np.ascontiguousarray(weights.reshape(groups, -1).T))
        else:
            weights = np.moveaxis(weights, 1, -1).reshape(groups, len(weights) // groups, -1)
            self.matrix = PackedMatrix(self, weights, {})
        self.header, self.kernel = self.keep(flat_header(linear)), self.use("overlap.overlap")

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> Operand:
        y = super().arrange(tape, x, *others)
        tape.count(2 * x.count * self.products)
        return y

    def emit(self, tape: Tape, x: Operand, y: Operand, *_: Any) -> None:
        taps, rows, lanes = x, math.prod(x.shape[:-1]), self.target.lanes
        if self.matrix:
            taps = tape.allocate((rows, self.groups, self.matrix.columns), FLOAT)
            self.matrix.multiply(tape, x, taps, rows)
        depth, height, width = axes_of(x, y, self.window(x))
        pitch = ceil_div(width.stride * self.channels, lanes) * lanes
        last = (width.before + width.outputs - 1) // width.stride
        width = width._replace(outputs=last + 1 - width.before // width.stride)
        landing = math.prod(self.kernel_shape) / (depth.stride * height.stride * width.stride)
        lines = math.prod(y.shape[:-2])
        periods = split(lines * width.outputs, pitch / 8 * (2 + landing)).size
        height, _whole = blocks_of(height, width, periods)
        width = cut(width, minimum(periods, maximum(_LINE_FLOATS // pitch, 1)))
        width = width._replace(outputs=y.shape[-2])
        check_scratch(4 * (pitch * (2 * width.block + 1) + 4 * lanes))
        step = OverlapStep(
            taps, self.lanewise, self.header, y, depth, height, width, self.groups,
            self.channels // self.groups, self.ending,
        )  # fmt: skip
        tape.emit(self.kernel, x.shape[0] * depth.outputs * height.blocks * width.blocks, step)


class Transposed(Overlapped):
    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear, linear.weights)
        self.sliding |= {key: self.attributes[key] for key in ("output_padding", "output_shape")}

    def window(self, x: Operand) -> Window:
        spatial = x.shape[1:-1]
        return branching(lambda: transposed_window(spatial, self.kernel_shape, **self.sliding))


class Enlarging(Weighted):
    """A transposed convolution whose taps tile its output, so that nothing has to be added up.

    A row of inputs times one row of taps is a row of outputs.
    """

    @staticmethod
    def suits(linear: Linear, cache_bytes: int) -> bool:
        """Each row reads all the weights."""
        attributes, taps = linear.anchor.attributes, linear.weights.shape[2:]
        return (
            taps == tuple(attributes["strides"] or ())
            and len(taps) == 2
            and taps[1] * linear.channels >= _FEWEST_COLUMNS
            and {attributes["group"], *(attributes["dilations"] or ())} == {1}
            and not any((*(attributes["pads"] or ()), *(attributes["output_padding"] or ())))
            and not attributes["output_shape"]
            and 2 * linear.weights.nbytes <= cache_bytes
        )

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        inputs, _, tall, wide = linear.weights.shape
        weights = linear.weights.transpose(2, 0, 3, 1).reshape(tall, 1, inputs, -1)
        rows = {row: np.tile(values, wide) for row, values in header(linear).items()}
        self.kernel = self.use("matrices.multiply")
        self.panels, self.packed = keep_panels(self, Format.FLOAT32, weights, rows)

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> Operand:
        y = super().arrange(tape, x, *others)
        tape.count(2 * y.count * x.shape[-1])
        return y

    def emit(self, tape: Tape, x: Operand, y: Operand, *_: Any) -> None:
        (images, height, width, inputs), panels = x.shape, self.panels
        tall, line = self.kernel_shape[0], width * panels.columns
        for row in range(tall):
            operands = (
                x,
                shifted(self.packed, row * panels.nbytes),
                shifted(y, 4 * row * line),
                None,
            )
            emit_products(
                tape, self.kernel, panels, images * height, width, (inputs, panels.columns),
                (width * inputs, 0, tall * line), operands, self.ending,
            )  # fmt: skip


class FewFilters(Overlapped):
    """A convolution whose filters would leave most lanes idle. Its taps fill them instead."""

    @staticmethod
    def suits(linear: Linear, lanes: int) -> bool:
        attributes, (filters, channels, *taps) = linear.anchor.attributes, linear.weights.shape
        is_plain = linear.scale is None and not linear.residual and attributes["group"] == 1
        is_plain &= set(attributes["strides"] or (1,)) == {1}
        return is_plain and 4 * filters <= lanes and channels >= 8 and math.prod(taps) > 1

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        flipped = np.flip(linear.weights, tuple(range(2, linear.weights.ndim)))
        super().__init__(layer, settings, linear, flipped.swapaxes(0, 1))

    def window(self, x: Operand) -> Window:
        own = super().window(x)
        axes = zip(own.kernel, own.dilations, own.before, strict=True)
        return own._replace(before=tuple((taps - 1) * gap - before for taps, gap, before in axes))
