"""Operators that change only a shape, and so emit nothing."""

from __future__ import annotations

from manylane.backends.cpu.workload import CpuWorkload
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape
from manylane.graph import Layer


class Reshape(CpuWorkload):
    ops = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return True

    def arrange(self, tape: Tape, x: Operand, *others: Operand | None) -> Operand:
        shape = self.shapes(x, *others)[0]
        tape.check_size(shape, x.dtype)
        return x.view(shape)
