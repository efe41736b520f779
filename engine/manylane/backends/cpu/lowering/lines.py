"""Softmax, and the normalizations that work along one axis or along the trailing ones."""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar

import numpy as np

from manylane.backends.cpu.geometry import APPLY, SUMMARIZE, WHOLE, Lines
from manylane.backends.cpu.tape import Operand, Tape, known, split
from manylane.backends.cpu.workload import FLOAT, NativeWorkload, Settings
from manylane.errors import ModelError
from manylane.graph import Layer, Tensor

_ROW_PIECE, _COLUMN_PIECE = 1 << 16, 1 << 12
_KINDS = {
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "LayerNormalization": "layer",
    "RMSNormalization": "rms",
}


class AlongAxis(NativeWorkload):
    ops: ClassVar[tuple[str, ...]] = ("Softmax", "LogSoftmax", "LpNormalization")

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        kind = _KINDS.get(layer.op) or f"l{layer.attributes['p']}"
        self.kernel = self.use("lines.normalize", kind=kind)

    def plan(self, tape: Tape, *inputs: Any) -> Operand:
        x, y = inputs[0], self.output(tape, *inputs)
        scale, bias = (*inputs, None, None)[1:3]
        if not x.count:
            return y
        if scale and bias is None and self.op == "LayerNormalization":
            bias = known(np.zeros(scale.shape, FLOAT))
        length, inner = self.extents(x.shape, self.attributes["axis"] % len(x.shape))
        if any(each and each.count != length for each in (scale, bias)):
            raise ModelError(f"its scale and bias must have {length} values each")
        items, phases = _divide(x.count, length, inner, self.target.lanes)
        shape = phases[0].tasks, 2, self.target.lanes
        summaries = tape.allocate(shape, FLOAT) if len(phases) > 1 else None
        for lines in phases:
            tape.emit(
                self.kernel,
                items,
                x=x,
                y=y,
                scale=scale,
                bias=bias,
                summaries=summaries,
                epsilon=self.attributes.get("epsilon", 0.0),
                lines=lines,
            )
        tape.count(5 * x.count, 2 * x.nbytes)
        return y

    def extents(self, shape: tuple[int, ...], axis: int) -> tuple[int, int]:
        """The length of a line, and the distance between its elements."""
        return shape[axis], math.prod(shape[axis + 1 :])


@functools.lru_cache(maxsize=16)
def _divide(count: int, length: int, inner: int, lanes: int) -> tuple[int, list[Lines]]:
    """The items, and a step for each phase: long lines are summarized in pieces first."""
    pieces = -(-length // (_ROW_PIECE if inner == 1 else _COLUMN_PIECE))
    piece = -(-length // pieces)
    tasks = count // (length * inner) * -(-inner // lanes) * pieces
    items, chunk = split(tasks, min(2 * piece, 10) + piece * (0.5 if inner == 1 else 4))
    phases = (SUMMARIZE, APPLY) if pieces > 1 else (WHOLE,)
    return items, [Lines(length, inner, piece, pieces, tasks, chunk, phase) for phase in phases]


class OverTrailingAxes(AlongAxis):
    ops = ("LayerNormalization", "RMSNormalization")

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        x, *weights = layer.operands
        return (
            super().accepts(layer)
            and len(layer.outputs) == 1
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
