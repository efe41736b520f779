"""Operators that change only a shape, and so emit nothing."""

from __future__ import annotations

from typing import Any

from manylane.backends.cpu.tape import Operand, Tape
from manylane.backends.cpu.workload import NativeWorkload
from manylane.graph import Layer


class Reshape(NativeWorkload):
    ops = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return True

    def plan(self, tape: Tape, *inputs: Any) -> Operand:
        return inputs[0].view(self.output_shape(tape, inputs))
