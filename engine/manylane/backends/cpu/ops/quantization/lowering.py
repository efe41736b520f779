"""Quantizers that find their own scale."""

from __future__ import annotations

import math

from manylane.backends.cpu.ops.quantization.records import QuantizeStep, RangesStep, RowsStep
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import maximum


class _Quantizer(CpuWorkload):
    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        return layer.operand(0).dtype == FLOAT and len(layer.outputs) == 3

    def outputs(self, tape: Tape, x: Operand) -> list[Operand]:
        return [tape.allocate(*each) for each in zip(self.shapes(x), self.dtypes, strict=True)]


class DynamicQuantize(_Quantizer):
    ops = ("DynamicQuantizeLinear",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.ranges, self.kernel = self.use("dynamic.ranges"), self.use("dynamic.quantize")

    def arrange(self, tape: Tape, x: Operand) -> list[Operand]:
        y, scale, zero = outputs = self.outputs(tape, x)
        items, chunk = split(maximum(x.count, 1), 0.1, multiple=64)
        extremes = tape.allocate((items, 2), FLOAT)
        tape.emit(self.ranges, items, RangesStep(x, extremes, x.count, chunk))
        step = QuantizeStep(x, extremes, extremes.count, y, scale, zero, x.count, chunk)
        tape.emit(self.kernel, items, step)
        tape.count(4 * x.count)
        return outputs


class QuantizeRows(_Quantizer):
    ops = ("tflite.QuantizeRows",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("dynamic.quantize_rows")

    def arrange(self, tape: Tape, x: Operand) -> list[Operand]:
        y, scales, zeros = outputs = self.outputs(tape, x)
        length = math.prod(x.shape[self.attributes["axis"] :])
        items, chunk = split(scales.count, 30 + length / 3)
        asymmetric = self.attributes["asymmetric"]
        step = RowsStep(x, y, scales, zeros, scales.count, chunk, length, asymmetric)
        tape.emit(self.kernel, items, step)
        tape.count(4 * x.count)
        return outputs
