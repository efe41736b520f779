"""Softmax."""

from __future__ import annotations

from typing import Any

from manylane.backends.cpu.tape import Operand, Tape, split
from manylane.backends.cpu.workload import NativeWorkload, Settings
from manylane.graph import Layer


class Softmax(NativeWorkload):
    ops = ("Softmax",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        last = len(layer.operand(0).shape or ()) - 1
        return super().accepts(layer) and layer.attributes["axis"] in (-1, last)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("softmax.softmax")

    def plan(self, tape: Tape, *inputs: Any) -> Operand:
        x, y = inputs[0], self.output(tape, *inputs)
        length = x.shape[-1]
        rows = x.count and x.count // length
        items, chunk = split(rows, 20 + length / 2)
        tape.emit(self.kernel, items, x=x, y=y, rows=rows, chunk=chunk, length=length)
        tape.count(4 * x.count)
        return y
