"""Softmax, and the normalizations that work along one axis or along the trailing ones."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from manylane.backends.cpu.ops.normalization.records import (
    APPLY,
    SUMMARIZE,
    WHOLE,
    Lines,
    LinesStep,
)
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand, known
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer, Tensor
from manylane.tracing import all_of, ceil_div, minimum, require, when, where

_ROW_PIECE, _COLUMN_PIECE = 1 << 16, 1 << 12
_KINDS = {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "LayerNormalization": "layer",
    "RMSNormalization": "rms",
}


class AlongAxis(CpuWorkload):
    ops: ClassVar[tuple[str, ...]] = ("Softmax", "LogSoftmax", "LpNormalization")

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        kind = _KINDS.get(layer.op) or f"l{layer.attributes['p']}"
        self.kernel = self.use("lines.normalize", kind=kind)

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> Operand:
        y, (scale, bias) = self.output(tape, x, *others), (*others, None, None)[:2]
        if scale and bias is None and self.op == "LayerNormalization":
            bias = known(np.zeros([*map(int, scale.shape)], FLOAT))
        length, inner = self.extents(x.shape, self.attributes["axis"] % len(x.shape))
        for _ in when(x.count):
            require(
                all_of(each.count == length for each in (scale, bias) if each),
                lambda: f"its scale and bias must have {length} values each",
            )
            items, lines = _divide(x.count, length, inner, self.target.lanes)
            epsilon = self.attributes.get("epsilon", 0.0)
            for _ in when(lines.pieces == 1):
                tape.emit(self.kernel, items, LinesStep(x, y, scale, bias, None, epsilon, lines))
            for _ in when(lines.pieces != 1):  # long lines are summarized in pieces first
                summaries = tape.allocate((lines.tasks, 2, self.target.lanes), FLOAT)
                for phase in (SUMMARIZE, APPLY):
                    step = LinesStep(
                        x, y, scale, bias, summaries, epsilon, lines._replace(phase=phase)
                    )
                    tape.emit(self.kernel, items, step)
            tape.count(5 * x.count, 2 * x.nbytes)
        return y

    def extents(self, shape: tuple[int, ...], axis: int) -> tuple[int, int]:
        """The length of a line, and the distance between its elements."""
        return shape[axis], math.prod(shape[axis + 1 :])


def _divide(count: int, length: int, inner: int, lanes: int) -> tuple[int, Lines]:
    longest, element_ns = where(inner == 1, (_ROW_PIECE, 0.5), (_COLUMN_PIECE, 4.0))
    pieces = ceil_div(length, longest)
    piece = ceil_div(length, pieces)
    tasks = count // (length * inner) * ceil_div(inner, lanes) * pieces
    items, chunk = split(tasks, minimum(2 * piece, 10) + piece * element_ns)
    return items, Lines(length, inner, piece, pieces, tasks, chunk, WHOLE)


class OverTrailingAxes(AlongAxis):
    ops = ("LayerNormalization", "RMSNormalization")

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        x, *weights = layer.operands
        return (
            super().accepts(layer)
            and len(layer.outputs) == 1
            and not layer.output.exact  # the kernel multiplies by a reciprocal
            and layer.attributes["stash_type"] != "float64"
            and all(_spans_a_row(each, x, layer.attributes["axis"]) for each in weights)
        )

    def extents(self, shape: tuple[int, ...], axis: int) -> tuple[int, int]:
        return math.prod(shape[axis:]), 1


def _spans_a_row(weight: Tensor, x: Tensor, axis: int) -> bool:
    """Whether `weight` has exactly one value for each element of a row, if it broadcasts at all."""
    if weight.shape is None or (x.shape is None and axis >= 0):
        return False
    row = (None,) * -axis if x.shape is None else x.shape[axis:]
    shape = (1,) * len(row) + weight.shape
    return all(size == 1 for size in shape[: -len(row)]) and all(
        size == wanted or (isinstance(size, int) and size > 1)
        for size, wanted in zip(shape[-len(row) :], row, strict=True)
    )
