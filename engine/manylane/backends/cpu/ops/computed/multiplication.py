"""Matrix products of two tensors that are computed."""

from __future__ import annotations

import math
from typing import NamedTuple

from manylane.backends.cpu.ops.computed.records import PACKED_VECTORS
from manylane.backends.cpu.ops.computed.thin import Operands, Thin
from manylane.backends.cpu.ops.movement.tiling import broadcast_strides, merge_axes
from manylane.backends.cpu.ops.products.packed import emit_products, sweep_for
from manylane.backends.cpu.ops.products.records import PackStep
from manylane.backends.cpu.toolchain.kernel import Kernel
from manylane.backends.cpu.weights.formats import Format, Tile
from manylane.backends.cpu.weights.panels import lay_out
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.graph import Layer
from manylane.tracing import no, when, where


class _Packing(NamedTuple):
    tile: Tile
    sweep: Kernel
    pack: Kernel


class MatMul(CpuWorkload):
    """Unless the product is thin, the second is packed in a step of its own."""

    ops = ("MatMul",)

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.narrow, self.wide = (self._packing(vectors) for vectors in PACKED_VECTORS)
        self.kernel = self.use("matrices.multiply")
        self.thin = Thin(self)

    def _packing(self, vectors: int) -> _Packing:
        tile, sweep = sweep_for(self, Format.FLOAT32, vectors * self.target.lanes)
        return _Packing(tile, sweep, self.use("matrices.pack", vectors=tile.vectors))

    def arrange(self, tape: Tape, a: Operand, b: Operand) -> Operand:
        y = self.output(tape, a, b)
        for _ in when(y.count):
            self._emit(tape, a, b, y)
        return y

    def _emit(self, tape: Tape, a: Operand, b: Operand, y: Operand) -> None:
        rows, depth = (1, *a.shape)[-2:]
        columns = b.shape[-1] if len(b.shape) > 1 else 1
        batch = y.shape[: max(len(a.shape), len(b.shape), 2) - 2]
        # With one matrix on the right, all those on the left are the rows of one product.
        is_shared = math.prod(b.shape[:-2]) == 1
        groups, rows = where(is_shared, (1, math.prod(batch) * rows), (math.prod(batch), rows))
        operands = a, _batch_table(a.shape, batch), b, _batch_table(b.shape, batch), y
        shape, narrow, wide = (rows, depth, columns), self.narrow.tile, self.wide.tile
        is_thick = no(self.thin.emit(tape, operands, groups, shape))
        # The wider tile is the faster one, unless it would multiply more padding.
        is_wide = wide != narrow and -columns % wide.columns < narrow.columns
        for packing, is_chosen in ((self.wide, is_wide), (self.narrow, no(is_wide))):
            for _ in when(is_thick & is_chosen):
                self._emit_packed(tape, packing, operands, groups, shape)
        tape.count(2 * y.count * depth)

    def _emit_packed(
        self,
        tape: Tape,
        packing: _Packing,
        operands: Operands,
        groups: int,
        shape: tuple[int, int, int],
    ) -> None:
        (a, a_batch, b, b_batch, y), (rows, depth, columns) = operands, shape
        panels = lay_out(Format.FLOAT32, packing.tile, packing.sweep, (1, depth, columns))
        packed, count = tape.allocate((groups * panels.nbytes // 4,), FLOAT), groups * panels.count
        items, chunk = split(count, 10 + 2 * depth)
        tape.emit(packing.pack, items, PackStep(b, b_batch, packed, depth, columns, chunk, count))
        emit_products(
            tape, self.kernel, panels, groups, rows, (depth, columns),
            (0, panels.nbytes, rows * columns), (a, packed, y, None), batch=a_batch,
        )  # fmt: skip


def _batch_table(shape: tuple[int, ...], batch: tuple[int, ...]) -> list[int]:
    strides = broadcast_strides(shape[:-2], math.prod(shape[-2:]), batch)
    axes = merge_axes(zip(batch, strides, strict=True))
    return [len(axes), *[word for axis in reversed(axes) for word in axis]]
