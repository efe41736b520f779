"""Float32 matrix products whose rows are read in place."""

from __future__ import annotations

import math
from typing import Any

from manylane.backends.cpu.ops.movement.tiling import broadcast_strides, merge_axes
from manylane.backends.cpu.ops.products.packed import PackedMatrix, emit_products, sweep_for
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import PackStep
from manylane.backends.cpu.ops.products.weighted import Weighted, header
from manylane.backends.cpu.weights.formats import Format
from manylane.backends.cpu.weights.panels import lay_out
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import when, where


class Dense(Weighted):
    """MatMul by a constant, and the convolutions that are one: 1x1, with no stride or padding."""

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        groups, weights = self.attributes.get("group", 1), linear.weights[None]
        if linear.is_convolution:
            weights = weights.reshape(groups, -1, self.depth).swapaxes(1, 2)
        self.matrix = PackedMatrix(self, weights, header(linear, groups), self.ending)

    def emit(self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, *_: Any) -> None:
        self.matrix.multiply(tape, x, y, y.count // self.channels, residual)


class MatMul(CpuWorkload):
    """A product of two tensors that are computed. The second is packed in a step of its own."""

    ops = ("MatMul",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.tile, self.sweep = sweep_for(self, Format.FLOAT32, 2 * self.target.lanes)
        self.pack = self.use("matrices.pack", vectors=self.tile.vectors)
        self.kernel = self.use("matrices.multiply")

    def arrange(self, tape: Tape, a: Operand, b: Operand) -> Operand:
        y = self.output(tape, a, b)
        for _ in when(y.count):
            self._emit(tape, a, b, y)
        return y

    def _emit(self, tape: Tape, a: Operand, b: Operand, y: Operand) -> None:
        rows, depth = (1, *a.shape)[-2:]
        columns = b.shape[-1] if len(b.shape) > 1 else 1
        batch = y.shape[: max(len(a.shape), len(b.shape), 2) - 2]
        # With one matrix on the right, all those on the left are the rows of one product.
        is_shared = math.prod(b.shape[:-2]) == 1
        groups, rows = where(is_shared, (1, math.prod(batch) * rows), (math.prod(batch), rows))
        panels = lay_out(Format.FLOAT32, self.tile, self.sweep, (1, depth, columns))
        packed = tape.allocate((groups * panels.nbytes // 4,), FLOAT)
        items, chunk = split(groups * panels.count, 10 + 2 * depth)
        table, count = _batch_table(b.shape, batch), groups * panels.count
        tape.emit(self.pack, items, PackStep(b, table, packed, depth, columns, chunk, count))
        emit_products(
            tape, self.kernel, panels, groups, rows, (depth, columns),
            (0, panels.nbytes, rows * columns), (a, packed, y, None),
            batch=_batch_table(a.shape, batch),
        )  # fmt: skip
        tape.count(2 * y.count * depth)


def _batch_table(shape: tuple[int, ...], batch: tuple[int, ...]) -> list[int]:
    strides = broadcast_strides(shape[:-2], math.prod(shape[-2:]), batch)
    axes = merge_axes(zip(batch, strides, strict=True))
    return [len(axes), *[word for axis in reversed(axes) for word in axis]]
