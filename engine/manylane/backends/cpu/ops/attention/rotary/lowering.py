"""The step of rotary positions, which reads and writes its leading axes in any order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from manylane.backends.cpu.ops.attention.rotary.records import RotaryStep, Rows
from manylane.backends.cpu.ops.movement.tiling import broadcast_strides, strides_of
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.errors import ModelError
from manylane.graph import Layer
from manylane.graph.dims import broadcast
from manylane.tracing import branching, require, where

_SPARE = Rows(1, 0, 0, 0)


class Rotary(CpuWorkload):
    """`orders` are the Transposes before and after it. `stacked` gives each pair an axis."""

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("rotary.rotate")

    def arrange(self, tape: Tape, x: Operand, cos: Operand, sin: Operand) -> Operand:
        start, length, pairs, interleaved, full = turn = [
            self.attributes[name] for name in ("start", "length", "pairs", "interleaved", "full")
        ]
        shapes, orders = (x.shape, cos.shape, sin.shape), self.attributes["orders"]
        sizes = branching(lambda: _leading(shapes, orders[0]), (Rotary, shapes, orders[0]))
        angles = 2 * pairs if full else pairs
        require(
            (x.shape[-1] >= start + length) & (cos.shape[-1] == angles) & (sin.shape[-1] == angles),
            lambda: f"shapes {[*map(list, shapes)]} do not fit {pairs} rotary pairs",
        )
        axes = _axes(shapes, sizes, *orders)
        features = (pairs, 2) if self.attributes["stacked"] else (length,)
        y = tape.allocate([*[axis.length for axis in axes], *features], FLOAT)
        outer, middle, inner = [_SPARE] * (3 - len(axes)) + axes
        items, chunk = split(math.prod(sizes), 4 + length * (0.5 if interleaved else 0.12))
        tape.emit(
            self.kernel, items, RotaryStep(x, cos, sin, y, outer, middle, inner, chunk, *turn)
        )
        tape.count(3 * y.count)
        return y


def _leading(shapes: Sequence[tuple[int, ...]], order: Sequence[int]) -> tuple[Any, ...]:
    """The checked lengths of the axes before the features, as the tables see them."""
    x, *tables = shapes
    if len(x) != len(order) or not all(0 < len(table) <= len(x) for table in tables):
        raise ModelError(f"shapes {[*map(list, shapes)]} do not fit rotary positions")
    return broadcast(tuple(x[axis] for axis in order[:-1]), *[table[:-1] for table in tables])


def _axes(
    shapes: Sequence[tuple[int, ...]],
    sizes: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
) -> list[Rows]:
    """In the order of the output."""
    x, *tables = shapes
    own = [where(size == 1, 0, stride) for size, stride in zip(x, strides_of(x, 1), strict=True)]
    cos, sin = (broadcast_strides(table[:-1], table[-1], sizes) for table in tables)
    return [Rows(sizes[axis], own[before[axis]], cos[axis], sin[axis]) for axis in after[:-1]]
