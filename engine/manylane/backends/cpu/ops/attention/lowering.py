"""The steps of attention, over operands that are read through any strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from manylane.backends.cpu.ops.attention.records import AttentionStep, Strides
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.errors import ModelError
from manylane.executable.layout import SCRATCH_BYTES
from manylane.graph import Layer
from manylane.graph.dims import broadcast
from manylane.operators.movement.shapes import permutation
from manylane.tracing import branching, ceil_div, maximum, minimum, require, when, where

Order = tuple[int, ...]


class Attention(CpuWorkload):
    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.kernel = self.use("attention.attention")

    def arrange(
        self, tape: Tape, q: Operand, k: Operand, v: Operand, mask: Operand | None = None
    ) -> Operand:
        shapes = q.shape, k.shape, v.shape, mask.shape if mask else ()
        orders = self.attributes["orders"]
        batch, heads, queries, keys, depth, width = branching(
            lambda: _sizes(shapes, orders), (Attention, shapes, orders)
        )
        order, panel = orders[3], 2 * self.target.lanes
        plain = (batch, heads, queries, width)[4 - len(order) :]
        y = tape.allocate([plain[axis] for axis in order], FLOAT)
        require(
            4 * panel * (keys + maximum(depth, width) + panel) <= SCRATCH_BYTES,
            lambda: f"{keys:,} keys are more than attention has room for",
        )
        views = [*orders[:3], range(len(shapes[3])), [*map(order.index, range(len(order)))]]
        q_at, k_at, v_at, mask_at, y_at = map(_strides, (*shapes, y.shape), views)
        for _ in when(y.count):
            per_query = keys * (depth + width + 16) / 35
            chunk = minimum(split(batch * heads * queries, per_query, panel).size, queries)
            step = AttentionStep(
                q, k, v, mask, y, q_at, k_at, v_at, mask_at, y_at, heads, queries, keys, depth,
                width, chunk, self.attributes["scale"], self.attributes["zero_nans"],
            )  # fmt: skip
            tape.emit(self.kernel, batch * heads * ceil_div(queries, chunk), step)
            tape.count(2 * batch * heads * queries * keys * (depth + width))
        return y


def _sizes(shapes: Sequence[tuple[int, ...]], orders: Sequence[Order]) -> tuple[Any, ...]:
    """The checked batch, heads, queries and keys, and the lengths of a key and of a value."""
    if any(len(shape) != len(orders[0]) for shape in shapes[:3]) or len(shapes[3]) > len(orders[0]):
        raise ModelError(f"shapes {[list(shape) for shape in shapes]} do not fit attention")
    for order in orders:
        permutation(len(shapes[0]), order)
    q, k, v = (
        (*[1] * (4 - len(order)), *[shape[axis] for axis in order])
        for shape, order in zip(shapes[:3], orders, strict=False)
    )
    scores = broadcast((*broadcast(q[:2], k[:2], v[:2]), q[2], k[3]), shapes[3])
    if q[3] != k[2] or scores[3] != v[2]:
        raise ModelError(f"queries {list(q)}, keys {list(k)} and values {list(v)} do not fit")
    return *scores[:3], v[2], q[3], v[3]


def _strides(shape: tuple[int, ...], order: Sequence[int]) -> Strides:
    """Of a tensor that is read through a transpose."""
    strides = [where(shape[axis] == 1, 0, math.prod(shape[axis + 1 :])) for axis in order]
    return Strides(*[0] * (4 - len(order)), *strides)
