"""The steps of attention, over operands that are read through any strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from manylane.backends.cpu.ops.attention.records import (
    AttentionStep,
    Operands,
    Scoring,
    Sizes,
    Strides,
)
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.errors import ModelError
from manylane.executable.layout import SCRATCH_BYTES
from manylane.graph import Layer
from manylane.graph.dims import broadcast
from manylane.operators.movement.shapes import permutation
from manylane.tracing import all_of, branching, ceil_div, maximum, minimum, no, require, when, where

Order = tuple[int, ...]
Stretches = tuple[tuple[int, int], ...]
"""Axes that are broadcast, each with the position of its length in a list."""


_FEW_QUERIES = 4
_LEAST_KEYS, _MOST_CHUNKS = 64, 32
"""Merging costs as much as a few keys do for each chunk."""


class Attending(CpuWorkload):
    """A workload that has attention among its steps."""

    def __init__(self, layer: Layer, settings: Settings) -> None:
        super().__init__(layer, settings)
        self.many, self.few = self.use("attention.attention"), self.use("decoding.attend")

    def attend(self, tape: Tape, operands: Operands, sizes: Sizes, scoring: Scoring) -> None:
        batch, heads, queries, keys, depth, width, group = sizes
        panel = 2 * self.target.lanes
        score_rows = keys * (2 if scoring.softcap else 1)
        require(
            4 * panel * (score_rows + maximum(depth, width) + panel) <= SCRATCH_BYTES,
            lambda: f"{keys:,} keys are more than attention has room for",
        )
        has_work, pair_ns = batch * heads * queries * width > 0, (depth + width + 16) / 35
        key_ns = heads * (queries * pair_ns + (depth + width) / (5 * maximum(group, 1)))
        chunk = maximum(split(batch * keys, key_ns).size, keys // _MOST_CHUNKS, _LEAST_KEYS)
        chunk = ceil_div(minimum(chunk, maximum(keys, 1)), panel) * panel
        is_few = (queries <= _FEW_QUERIES) & (keys > 0) & (4 * heads * chunk <= SCRATCH_BYTES)
        is_few &= (operands.k_at.row <= 1) & (operands.v_at.column <= 1)
        is_few &= operands.mask_at.column <= 1
        for _ in when(has_work & is_few):
            chunks = ceil_div(keys, chunk)
            partials = tape.allocate((batch * chunks * queries * heads * (width + 2),), FLOAT)
            step = AttentionStep(operands, sizes, scoring, chunk, partials)
            tape.emit(self.few, batch * chunks, step, laps=minimum(chunks, 2))
        for _ in when(has_work & no(is_few)):
            chunk = minimum(split(batch * heads * queries, keys * pair_ns, panel).size, queries)
            step = AttentionStep(operands, sizes, scoring, chunk)
            tape.emit(self.many, batch * heads * ceil_div(queries, chunk), step)
        tape.count(2 * batch * heads * queries * keys * (depth + width))


class Attention(Attending):
    """`orders` are the transposes through which it reads Q, K and V, and writes its result.

    K and V each have their `stretches`, to lengths that are in their `targets`.
    """

    def arrange(
        self, tape: Tape, q: Operand, k: Operand, v: Operand, mask: Operand | None, *targets: Any
    ) -> Operand:
        shapes, given = (q.shape, k.shape, v.shape, mask.shape if mask else ()), self.attributes
        orders, is_grouped = given["orders"], given.get("grouped", False)
        stretched = map(_stretched, (k, v), orders[1:], given["stretches"], targets)
        question = (q.shape, *stretched, shapes[3]), orders, is_grouped
        sizes = Sizes(*branching(lambda: _sizes(*question), (Attention, *question)))
        order = orders[3]
        plain = (sizes.batch, sizes.heads, sizes.queries, sizes.width)[4 - len(order) :]
        y = tape.allocate([plain[axis] for axis in order], FLOAT)
        views = [*orders[:3], range(len(shapes[3])), [*map(order.index, range(len(order)))]]
        operands = Operands(q, k, v, mask, y, *map(strides_of, (*shapes, y.shape), views))
        scoring = Scoring(given["scale"], given.get("softcap", 0.0), given["zero_nans"])
        self.attend(tape, operands, sizes, scoring)
        return y


def _stretched(x: Operand, order: Order, stretches: Stretches, target: Any) -> tuple[int, ...]:
    lengths = {order[axis]: target.ints()[position] for axis, position in stretches}
    shape = tuple(lengths.get(axis, dim) for axis, dim in enumerate(x.shape))
    require(
        all_of((x.shape[axis] == 1) | (x.shape[axis] == shape[axis]) for axis in lengths),
        lambda: f"shape {list(x.shape)} cannot be broadcast to {list(shape)}",
    )
    return shape


def _sizes(
    shapes: Sequence[tuple[int, ...]], orders: Sequence[Order], is_grouped: bool
) -> tuple[Any, ...]:
    """The fields of `Sizes`, checked."""
    if any(len(shape) != len(orders[0]) for shape in shapes[:3]) or len(shapes[3]) > len(orders[0]):
        raise ModelError(f"shapes {[list(shape) for shape in shapes]} do not fit attention")
    for order in orders:
        permutation(len(shapes[0]), order)
    q, k, v = (
        (*[1] * (4 - len(order)), *[shape[axis] for axis in order])
        for shape, order in zip(shapes[:3], orders, strict=False)
    )
    group = maximum(q[1] // maximum(k[1], 1), 1) if is_grouped else 1
    repeated = [(x[0], x[1] * group) for x in (k, v)]
    scores = broadcast((*broadcast(q[:2], *repeated), q[2], k[3]), shapes[3])
    if q[3] != k[2] or scores[3] != v[2]:
        raise ModelError(f"queries {list(q)}, keys {list(k)} and values {list(v)} do not fit")
    return *scores[:3], v[2], q[3], v[3], group


def strides_of(shape: tuple[int, ...], order: Sequence[int]) -> Strides:
    """Of a tensor that is read through a transpose."""
    strides = [where(shape[axis] == 1, 0, math.prod(shape[axis + 1 :])) for axis in order]
    return Strides(*[0] * (4 - len(order)), *strides)
