"""TopK."""

from __future__ import annotations

from typing import Any

from manylane.backends.cpu.tape import Operand, Tape, split
from manylane.backends.cpu.workload import FLOAT, NativeWorkload, Settings
from manylane.graph import Layer

_MOVES_PER_STEP = 4096


class TopK(NativeWorkload):
    ops = ("TopK",)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        x = layer.operand(0)
        is_last = layer.attributes["axis"] in (-1, len(x.shape or ()) - 1)
        return x.dtype == FLOAT and is_last and len(layer.outputs) == 2

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("ranking.top_k")

    def plan(self, tape: Tape, *inputs: Any) -> list[Operand]:
        x, shape = inputs[0], self.shapes(*inputs)[0]
        values, indices = (tape.allocate(shape, dtype) for dtype in self.dtypes)
        if values.count:
            length, k = x.shape[-1], shape[-1]
            rows, moves = x.count // length, length + k
            items, chunk = split(rows, 10 + min(moves, _MOVES_PER_STEP) * 2 * k.bit_length())
            for first in range(0, moves, _MOVES_PER_STEP):
                tape.emit(
                    self.kernel,
                    items,
                    x=x,
                    values=values,
                    indices=indices,
                    rows=rows,
                    chunk=chunk,
                    length=length,
                    k=k,
                    largest=self.attributes["largest"],
                    first=first,
                    end=min(first + _MOVES_PER_STEP, moves),
                )
            tape.count(x.count, x.nbytes + values.nbytes + indices.nbytes)
        return [values, indices]
