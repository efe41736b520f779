"""Products of computed tensors that are too thin to repay packing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from manylane.backends.cpu.ops.computed.records import FEW, Sizes, ThinStep
from manylane.backends.cpu.workload import CpuWorkload
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.tracing import ceil_div, maximum, minimum, no, when

Operands: TypeAlias = tuple[Operand, Sequence[int], Operand, Sequence[int], Operand]
"""Each factor followed by the table of where its matrices start, and then the result."""

_WIDEST_BLOCK = 1024
_SHORTEST_DOT, _LONGEST_DOT = 32, 1 << 20
_VALUES_PER_BLOCK = 1 << 18
_VALUE_NS = 0.05


class Thin:
    def __init__(self, owner: CpuWorkload) -> None:
        self.few_rows, self.few_columns = owner.use("thin.few_rows"), owner.use("thin.few_columns")

    def emit(
        self, tape: Tape, operands: Operands, groups: int, shape: tuple[int, int, int]
    ) -> bool:
        """Says whether it took `groups` products of this shape: rows, depth and columns."""
        rows, depth, columns = shape
        is_narrow = (columns <= FEW) & (depth >= _SHORTEST_DOT) & (depth <= _LONGEST_DOT)
        is_flat = (rows <= FEW) & no(is_narrow)
        fitting = maximum(_VALUES_PER_BLOCK // maximum(depth, 1), 1)
        widest = minimum(maximum(fitting // 64 * 64, 256), _WIDEST_BLOCK)
        for kernel, is_chosen, length, few, most in (
            (self.few_columns, is_narrow, rows, columns, maximum(fitting, 16)),
            (self.few_rows, is_flat, columns, rows, widest),
        ):
            for _ in when(is_chosen):
                block = minimum(length, most)
                blocks = ceil_div(length, block)
                items, chunk = split(groups * blocks, 20 + block * depth * few * _VALUE_NS)
                sizes = Sizes(rows, depth, columns, block, blocks, chunk, groups * blocks)
                tape.emit(kernel, items, ThinStep(*operands, sizes))
        return is_narrow | is_flat
