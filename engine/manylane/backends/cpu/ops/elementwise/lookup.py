"""Chains from one 8-bit tensor to another, such as a quantized Sigmoid, as tables of 256 values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from manylane.backends.cpu.ops.elementwise.instructions import QUANTIZERS
from manylane.backends.cpu.ops.elementwise.records import LookupStep
from manylane.backends.cpu.workload import CpuWorkload, Settings
from manylane.backends.native.operands import Operand, known
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer, Tensor
from manylane.operators import evaluate


def tabulated_input(part: Sequence[Layer], inputs: Sequence[Tensor]) -> Tensor | None:
    """The only input that varies, if the chain maps its bytes to bytes and keeps its shape."""
    varying, last = [x for x in inputs if x.value is None or x.value.size != 1], part[-1]
    if len(varying) != 1 or last.op != "QuantizeLinear" or last.output.dtype.itemsize != 1:
        return None
    x, rank = varying[0], len(varying[0].shape or ())
    for layer in part:
        data = layer.operands[: 1 if layer.op in (*QUANTIZERS, "Clip") else None]
        if any(each.value is None for each in layer.operands[len(data) :]):
            return None
        if any(each.value is not None and each.value.ndim > rank for each in data):
            return None
    return x if x.value is None and x.dtype in (np.int8, np.uint8) else None


class Lookup(CpuWorkload):
    def __init__(self, layer: Layer, settings: Settings, part: Sequence[Layer]) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("lookup.lookup")
        x = layer.operand(0)
        every_byte = np.arange(256, dtype=np.uint8).view(x.dtype)
        values = {x: every_byte.reshape(-1, *[1] * (len(x.shape or ()) - 1))}
        for each in part:
            given = [values.get(tensor, tensor.value) if tensor else None for tensor in each.inputs]
            values[each.output] = evaluate(each.op, given, each.attributes)[0]
        rows = values[layer.output].view(np.uint8).reshape(2, 8, 16)
        changes = np.concatenate([rows[:, :1], rows[:, 1:] ^ rows[:, :-1]], axis=1)
        self.table, self.changes = known(rows), known(changes)

    def arrange(self, tape: Tape, x: Operand) -> Operand:
        y = tape.allocate(x.shape, self.dtypes[0])
        items, chunk = split(x.count, 0.15, multiple=64)
        tape.emit(self.kernel, items, LookupStep(x, y, self.table, self.changes, x.count, chunk))
        tape.count(x.count)
        return y
