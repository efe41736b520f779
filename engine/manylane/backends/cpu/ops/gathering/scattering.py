"""ScatterND and ScatterElements: a copy of the data, and then the updates."""

from __future__ import annotations

import math

from manylane.backends.cpu.ops.gathering.lowering import Indexed, element_places
from manylane.backends.cpu.ops.gathering.records import (
    REDUCTIONS,
    ScatterElementsStep,
    ScatterSlicesStep,
)
from manylane.backends.cpu.ops.movement.records import CopyStep
from manylane.backends.cpu.ops.movement.strided import BYTE_NS, TILE_BYTES
from manylane.backends.cpu.ops.movement.tiling import even_part
from manylane.backends.cpu.workload import FLOAT, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import ceil_div, maximum, when

_LAP_BYTES = 1 << 20
_TUPLE_BYTES = 64
"""Finding a slice's place takes about as long as copying so many bytes."""


class Scatter(Indexed):
    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        combining = REDUCTIONS if layer.output.dtype == FLOAT else ("none",)
        return super().accepts(layer) and layer.attributes["reduction"] in combining

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.copier = self.use("copy.copy")
        self.reduction = REDUCTIONS.index(self.attributes["reduction"])

    def copied(self, tape: Tape, x: Operand, indices: Operand, updates: Operand) -> Operand:
        y = self.output(tape, x, indices, updates)
        items, chunk = split(x.nbytes, BYTE_NS, multiple=64)
        tape.emit(self.copier, items, CopyStep(x, y, x.nbytes, chunk))
        return y


class ScatterND(Scatter):
    ops = ("ScatterND",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("scatter.slices")

    def arrange(self, tape: Tape, x: Operand, indices: Operand, updates: Operand) -> Operand:
        y = self.copied(tape, x, indices, updates)
        depth, count = int(indices.shape[-1]), math.prod(indices.shape[:-1])
        lengths, size = x.shape[:depth], math.prod(x.shape[depth:]) * self.itemsize
        width = even_part(maximum(size, 1), TILE_BYTES, 64)
        chunk = _LAP_BYTES // (width + _TUPLE_BYTES)
        tuples = indices.dtype.itemsize, depth, lengths
        step = ScatterSlicesStep(
            updates, indices, y, *tuples, self.reduction, count, chunk, size, width
        )
        for _ in when(count):  # Indices are checked even where the slices are empty.
            items, laps = maximum(ceil_div(size, width), 1), ceil_div(count, chunk)
            tape.emit(self.kernel, items, step, laps=laps, fault=self.outside(lengths))
        return y


class ScatterElements(Scatter):
    ops = ("ScatterElements",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("scatter.elements", itemsize=self.itemsize)

    def arrange(self, tape: Tape, x: Operand, indices: Operand, updates: Operand) -> Operand:
        y = self.copied(tape, x, indices, updates)
        for _ in when(updates.count):
            places = element_places(y, indices, updates, self.attributes["axis"])
            step, fault = ScatterElementsStep(places, self.reduction), self.outside([places.length])
            tape.emit(self.kernel, 1, step, laps=places.tiles.items, fault=fault)
        return y
