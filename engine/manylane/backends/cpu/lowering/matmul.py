"""Float32 matrix products whose rows are read in place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from manylane.backends.cpu.lowering.linear import Linear
from manylane.backends.cpu.lowering.panels import choose_tile, lay_out
from manylane.backends.cpu.lowering.product import PackedMatrix, emit_products
from manylane.backends.cpu.lowering.weighted import Weighted, header
from manylane.backends.cpu.tape import Operand, Tape, known, split
from manylane.backends.cpu.workload import FLOAT, NativeWorkload, Settings
from manylane.graph import Layer


class Dense(Weighted):
    """MatMul by a constant, and the convolutions that are one: 1x1, with no stride or padding."""

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings, linear)
        groups, weights = self.attributes.get("group", 1), linear.weights[None]
        if linear.is_convolution:
            weights = weights.reshape(groups, -1, self.depth).swapaxes(1, 2)
        self.matrix = PackedMatrix(
            self, weights, header(linear, groups), linear.activation, linear.bounds
        )

    def emit(self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, *_: Any) -> None:
        self.matrix.multiply(tape, x, y, y.count // self.channels, residual)


class MatMul(NativeWorkload):
    """A product of two tensors that are computed. The second is packed in a step of its own."""

    ops = ("MatMul",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.tile = tile = choose_tile(self.target, 2 * self.target.lanes)
        self.pack = self.use("product.pack", vectors=tile.vectors)
        self.kernel = self.use(
            "product.matrices", rows=tile.rows, vectors=tile.vectors, activation="none"
        )

    def plan(self, tape: Tape, *inputs: Any) -> Operand:
        (a, b), y = inputs, self.output(tape, *inputs)
        if not y.count:
            return y
        rows, depth = (1, *a.shape)[-2:]
        columns = b.shape[-1] if len(b.shape) > 1 else 1
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if math.prod(b.shape[:-2]) == 1:
            rows, batch, a = y.count // columns, (), a.view((y.count // columns, depth))
        panels, groups = lay_out(self.tile, "float32", 1, depth, columns), math.prod(batch)
        packed = tape.allocate((groups * panels.nbytes // 4,), FLOAT)
        items, chunk = split(groups * panels.count, 10 + 2 * depth)
        tape.emit(
            self.pack,
            items,
            x=b,
            x_offsets=_offsets(b.shape, batch),
            y=packed,
            depth=depth,
            width=columns,
            chunk=chunk,
            panels=groups * panels.count,
        )
        distances, operands = (0, panels.nbytes, rows * columns), (a, packed, y, None)
        emit_products(
            tape,
            self.kernel,
            panels,
            groups,
            rows,
            (depth, columns),
            distances,
            operands,
            x_offsets=_offsets(a.shape, batch),
        )
        tape.count(2 * y.count * depth)
        return y


def _offsets(shape: tuple[int, ...], batch: tuple[int, ...]) -> Operand:
    """Where each matrix of the broadcast batch starts."""
    starts = np.arange(math.prod(shape[:-2]), dtype=np.int64) * math.prod(shape[-2:])
    return known(np.broadcast_to(starts.reshape(shape[:-2]), batch) if batch else starts)
