"""What the workloads of products with constant weights have in common."""

from __future__ import annotations

import math
from abc import abstractmethod

import numpy as np

from manylane.backends.cpu.ops.movement.lowering import Expand
from manylane.backends.cpu.ops.movement.tiling import broadcast_strides
from manylane.backends.cpu.ops.products.recognition import Linear
from manylane.backends.cpu.ops.products.records import Ending, Levels, Rescaling
from manylane.backends.cpu.weights.formats import BIAS, SCALE, SLOPE
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Array, Layer
from manylane.operators.spatial.windows import Window, window
from manylane.tracing import all_of, branching, require, when


class Weighted(CpuWorkload):
    """Inputs: x, the weights, then the residual and x's scale and zero point, if any."""

    absorbed = (1,)

    def __init__(self, layer: Layer, settings: Settings, linear: Linear) -> None:
        super().__init__(layer, settings)
        self.op, self.attributes = linear.anchor.op, linear.anchor.attributes
        self.channels = linear.channels
        flip, activation = 128 * (linear.x.dtype == np.int8), None
        if linear.activation != "none":
            activation = self.use("activations.activate", function=linear.activation)
        self.levels = Levels(linear.zero + flip, flip)
        flags = linear.is_gated, linear.y.dtype == np.int32
        self.ending = Ending(activation, linear.y.dtype.itemsize, *linear.bounds, *flags)
        self.depth = linear.weights.size // linear.channels
        self.kernel_shape = linear.weights.shape[2:]
        self.sliding = linear.sliding
        if linear.residual:
            self.expand = Expand(Layer("Expand", [linear.residual], [linear.residual]), settings)
            self.kernels += self.expand.kernels

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> Operand:
        weights, residual, scales, zeros = others
        y = self.output(tape, x, weights)
        if residual:
            residual = self._stretched(tape, residual, y)
        for _ in when(y.count):
            self.emit(tape, x, y, residual, _rescaling(x, scales, zeros, not self.kernel_shape))
            tape.count(2 * y.count * self.depth)
        return y

    def _stretched(self, tape: Tape, residual: Operand, y: Operand) -> Operand:
        pairs = [*zip(residual.shape[::-1], y.shape[::-1], strict=False)]
        joined = "multiplied by" if self.ending.is_gated else "added to"
        require(
            len(pairs) == len(residual.shape) and all_of((a == b) | (a == 1) for a, b in pairs),
            lambda: f"it gives {list(y.shape)}, to be {joined} {list(residual.shape)}",
        )
        stretched, is_smaller = residual, residual.count != y.count
        for _ in when(is_smaller):
            strides = broadcast_strides(residual.shape, residual.dtype.itemsize, y.shape)
            stretched = self.expand.read(tape, residual, y.shape, y.shape, strides)
        return stretched.otherwise(is_smaller, residual)

    @abstractmethod
    def emit(
        self, tape: Tape, x: Operand, y: Operand, residual: Operand | None, rescaling: Rescaling
    ) -> None:
        """The shapes have been checked, and `y` is not empty."""

    def window(self, x: Operand) -> Window:
        return branching(lambda: window(x.shape[1:-1], self.kernel_shape, **self.sliding))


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


def _rescaling(
    x: Operand, scales: Operand | None, zeros: Operand | None, per_row: bool
) -> Rescaling:
    if not scales:
        return Rescaling()
    count, expected = scales.count, math.prod(x.shape[:-1]) if per_row else x.shape[0]
    require(
        ((count == 1) | (count == expected)) & (zeros.count == count if zeros else True),
        lambda: f"it has {count} scales for an input of shape {list(x.shape)}",
    )
    return Rescaling(scales, zeros, *((0, count > 1) if per_row else (count > 1, 0)))
