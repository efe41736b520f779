"""TopK."""

from __future__ import annotations

from manylane.backends.cpu.ops.reductions.records import TopKStep
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import ceil_div, minimum, when

_MOVES_PER_LAP = 4096


class TopK(CpuWorkload):
    ops = ("TopK",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        x = layer.operand(0)
        is_last = layer.attributes["axis"] in (-1, len(x.shape or ()) - 1)
        return x.dtype == FLOAT and is_last and len(layer.outputs) == 2

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("ranking.top_k")

    def arrange(self, tape: Tape, x: Operand, wanted: Operand) -> list[Operand]:
        shape = self.shapes(x, wanted)[0]
        values, indices = (tape.allocate(shape, dtype) for dtype in self.dtypes)
        for _ in when(values.count):
            length, k = x.shape[-1], shape[-1]
            rows, moves = x.count // length, length + k
            move_ns = 2 + minimum(k, 16)
            items, chunk = split(rows, 10 + minimum(moves, _MOVES_PER_LAP) * move_ns)
            largest = self.attributes["largest"]
            step = TopKStep(x, values, indices, rows, chunk, length, k, largest, _MOVES_PER_LAP)
            tape.emit(self.kernel, items, step, laps=ceil_div(moves, _MOVES_PER_LAP))
            tape.count(x.count, x.nbytes + values.nbytes + indices.nbytes)
        return [values, indices]
