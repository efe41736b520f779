"""Float32 matrix products whose rows are read in place."""

from __future__ import annotations

from typing import Any

from manylane.backends.cpu.ops.products.packed import PackedMatrix
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.weighted import Weighted, header
from manylane.backends.cpu.workload import Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Layer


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
