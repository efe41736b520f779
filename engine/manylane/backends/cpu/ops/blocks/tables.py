"""`GatherBlockQuantized`, for a table of rows such as a decoder's embeddings."""

from __future__ import annotations

import numpy as np

from manylane.backends.cpu.ops.blocks.records import TableStep
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.derivations import derivation
from manylane.graph import Array, Layer
from manylane.operators.quantized.packed_weights import unpacked_codes
from manylane.tracing import when


class BlockTable(CpuWorkload):
    ops = ("com.microsoft.GatherBlockQuantized",)
    absorbed = (0, 2, 3)

    @classmethod
    def accepts(cls, layer: Layer) -> bool:
        (table, indices, *others), given = layer.operands, layer.attributes
        if any(each.value is None for each in (table, *others)) or table.rank != 2:
            return False
        is_whole = table.dtype.name.endswith("int4") and table.array.shape[1] % 2 == 0
        return (
            (table.dtype == np.uint8 or is_whole)
            and bool(table.size)
            and (given["gather_axis"] % 2, given["quantize_axis"] % 2) == (0, 1)
            and indices.dtype in (np.int32, np.int64)
            and layer.output.dtype == FLOAT
        )

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        table, scales, zeros = layer.operand(0).array, layer.operand(2).array, layer.input(3)
        is_packed, self.kernel = table.dtype == np.uint8, self.use("table.decode")
        self.bits = self.attributes["bits"] if is_packed else 4
        self.middle = 0 if table.dtype.name == "uint4" else 1 << self.bits - 1
        self.codes = self.keep(table if is_packed else _in_bytes(table, self.middle))
        self.scales, self.zeros = self.keep(scales), None
        if zeros:
            self.zeros = self.keep(
                _zero_points(zeros.array, self.bits, self.middle, scales.shape[1])
            )

    def arrange(self, tape: Tape, _table: Operand, indices: Operand, *_: Operand | None) -> Operand:
        rows, width = self.codes.shape[0], self.codes.shape[1] * 8 // self.bits
        y = tape.allocate((*indices.shape, width), FLOAT)
        for _each in when(y.count):
            items, chunk = split(indices.count, width)
            step = TableStep(
                self.codes, self.scales, self.zeros, indices, y, indices.dtype.itemsize,
                indices.count, chunk, rows, width, self.attributes["block_size"], self.bits,
                self.middle,
            )  # fmt: skip
            tape.emit(self.kernel, items, step)
            tape.count(0, 2 * y.nbytes)
        return y


@derivation
def _in_bytes(table: Array, middle: int) -> Array:
    codes = (table.astype(np.int8) + middle).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


@derivation
def _zero_points(zeros: Array, bits: int, middle: int, blocks: int) -> Array:
    if zeros.dtype == np.uint8:
        return unpacked_codes(zeros, bits)[:, :blocks]
    return (zeros.astype(np.int8) + middle).view(np.uint8)
