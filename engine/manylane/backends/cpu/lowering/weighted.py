"""What the workloads of products with constant weights have in common."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from manylane.backends.cpu.lowering.linear import Linear
from manylane.backends.cpu.lowering.movement import Expand
from manylane.backends.cpu.products import BIAS, SCALE, SLOPE, Rescaling
from manylane.backends.cpu.tape import Operand, Tape, known
from manylane.backends.cpu.workload import NativeWorkload, Settings
from manylane.errors import ModelError
from manylane.graph import Array, Layer
from manylane.operators.windows import Window, window

_SLIDING = ("strides", "dilations", "pads", "auto_pad")


class Weighted(NativeWorkload):
    """Inputs: x, the weights, then the residual and x's scale and zero point, if any."""

    absorbed = (1,)

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings)
        self.op, self.attributes = linear.anchor.op, linear.anchor.attributes
        self.bounds, self.zero, self.channels = linear.bounds, linear.zero, linear.channels
        self.depth = linear.weights.size // linear.channels
        self.kernel_shape = linear.weights.shape[2:]
        self.sliding = {key: self.attributes[key] for key in _SLIDING if key in self.attributes}
        if linear.residual:
            self.expand = Expand(Layer("Expand", [linear.residual], [linear.residual]), settings)
            self.kernels += self.expand.kernels

    def plan(self, tape: Tape, *inputs: Any) -> Operand:
        x, weights, residual, scales, zeros = inputs
        y = self.output(tape, x, weights)
        if residual and residual.shape != y.shape:
            residual = self.expand.plan(tape, residual, known(y.shape))
            if residual.shape != y.shape:
                raise ModelError(f"it gives {list(y.shape)}, to be added to {list(residual.shape)}")
        if y.count:
            self.emit(tape, x, y, residual, scales, zeros)
            tape.count(2 * y.count * self.depth)
        return y

    @abstractmethod
    def emit(
        self,
        tape: Tape,
        x: Operand,
        y: Operand,
        residual: Operand | None,
        scales: Operand | None,
        zeros: Operand | None,
    ) -> None:
        """The shapes have been checked, and `y` is not empty."""

    def window(self, x: Operand) -> Window:
        return window(x.shape[1:-1], self.kernel_shape, **self.sliding)


def header(linear: Linear, groups: int = 1) -> dict[int, Array]:
    """The float32 rows of a panel's header, as [groups, columns]."""
    rows = {BIAS: linear.bias, SLOPE: linear.slope, SCALE: linear.scale}
    return {
        row: np.broadcast_to(values.astype(np.float32), linear.channels).reshape(groups, -1)
        for row, values in rows.items()
        if values is not None
    }


def flat_header(linear: Linear) -> Array:
    """The bias, then the slopes, for kernels that finish what a plain product has summed."""
    rows = header(linear)
    return np.concatenate([rows[BIAS], rows[SLOPE]])


def rescaling(
    x: Operand, scales: Operand | None, zeros: Operand | None, per_row: bool
) -> Rescaling:
    count = scales.count if scales else 1
    expected = math.prod(x.shape[:-1]) if per_row else x.shape[0]
    if count not in (1, expected) or (zeros and zeros.count != count):
        raise ModelError(f"it has {count} scales for an input of shape {list(x.shape)}")
    return Rescaling(count > 1 and not per_row, count > 1 and per_row)
