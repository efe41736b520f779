"""Attention as exporters spell it: two products around a softmax, with scales and transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from manylane.backends.cpu.ops.attention.records import AttentionStep, Strides
from manylane.backends.cpu.workload import FLOAT, CpuWorkload, Settings
from manylane.backends.native.operands import Operand
from manylane.backends.native.tape import Tape, split
from manylane.backends.native.workload import Fusion
from manylane.errors import ModelError
from manylane.executable.layout import SCRATCH_BYTES
from manylane.graph import Layer, Links, Tensor
from manylane.graph.dims import broadcast
from manylane.operators.movement.shapes import permutation
from manylane.tracing import branching, ceil_div, maximum, minimum, require, when, where

_Order = tuple[int, ...]


@dataclass
class _Match:
    """The layers found so far, last first, and the product of the constant factors among them."""

    links: Links
    part: list[Layer] = field(default_factory=list)
    scale: float = 1.0

    def take(self, tensor: Tensor, *ops: str) -> Layer | None:
        """The producer of a tensor that nothing else needs."""
        return self.links.producer(tensor, *ops) if self.links.sole_consumer(tensor) else None

    def unscaled(self, tensor: Tensor) -> Tensor:
        while layer := self.take(tensor, "Mul", "Div"):
            x, factor = layer.operands
            if layer.op == "Mul" and x.value is not None:
                x, factor = factor, x
            if factor.value is None or factor.size != 1 or x.shape != tensor.shape:
                break
            if not 0 < abs(value := float(factor.value.item())) < math.inf:
                break
            self.scale *= value if layer.op == "Mul" else 1 / value
            self.part.append(layer)
            tensor = x
        return tensor

    def untransposed(self, tensor: Tensor, *, any_order: bool) -> tuple[Tensor, _Order]:
        layer = self.take(tensor, "Transpose")
        if layer and (any_order or _keeps_last(layer)) and layer.attributes["perm"]:
            self.part.append(layer)
            return layer.operand(0), tuple(layer.attributes["perm"])
        return tensor, tuple(range(tensor.rank))


def fuse_attention(softmax: Layer, links: Links) -> Fusion | None:
    rank = len(softmax.output.shape or ())
    if softmax.op != "Softmax" or softmax.output.dtype != FLOAT or not 2 <= rank <= 4:
        return None
    weights, guard = _without_nans(softmax.output, links)
    mix = links.sole_consumer(weights, "MatMul")
    if softmax.attributes["axis"] % rank != rank - 1 or not mix or mix.inputs[1] is weights:
        return None
    add = _Match(links).take(softmax.operand(0), "Add")
    for scores, mask in (add.operands, add.operands[::-1]) if add else [(softmax.operand(0), None)]:
        match = _Match(links, [mix, *guard[::-1], softmax, *filter(None, [add])])
        product = match.take(match.unscaled(scores), "MatMul")
        operands = [*product.operands, mix.operand(1)] if product else []
        if product and mask is not scores and all(len(x.shape or ()) == rank for x in operands):
            match.part.append(product)
            return _fusion(match, operands, mask, bool(guard))
    return None


def _fusion(
    match: _Match, operands: list[Tensor], mask: Tensor | None, zero_nans: bool
) -> Fusion | None:
    y = match.part[0].output
    if len(set(operands)) < 3 or y.shape is None or y.exact:
        return None
    q, q_order = match.untransposed(match.unscaled(operands[0]), any_order=False)
    k, k_order = match.untransposed(match.unscaled(operands[1]), any_order=True)
    v, v_order = match.untransposed(operands[2], any_order=True)
    part, y_order = match.part[::-1], tuple(range(y.rank))
    if (merge := match.links.sole_consumer(y, "Transpose")) and _keeps_last(merge):
        part, y, y_order = [*part, merge], merge.output, tuple(merge.attributes["perm"])
    q, k = match.unscaled(q), match.unscaled(k)
    part = [*(layer for layer in match.part[::-1] if layer not in part), *part]
    orders = q_order, k_order, v_order, y_order
    attributes = {"scale": match.scale, "orders": orders, "zero_nans": zero_nans}
    return Fusion(part, "Attention", [q, k, v, mask], [y], attributes, Attention)


def _without_nans(weights: Tensor, links: Links) -> tuple[Tensor, list[Layer]]:
    """PyTorch guards against rows that are masked whole with Where(IsNaN(p), 0, p)."""
    readers = sorted(links.consumers[weights], key=lambda layer: layer.op)
    if [layer.op for layer in readers] != ["IsNaN", "Where"] or weights in links.outputs:
        return weights, []
    test, choice = readers
    zero = choice.operand(1)
    is_guard = links.sole_consumer(test.output) is choice and choice.inputs[2] is weights
    if is_guard and zero.value is not None and zero.shape in ((), (1,)) and zero.value.item() == 0:
        return choice.output, readers
    return weights, []


def _keeps_last(transpose: Layer) -> bool:
    order = transpose.attributes["perm"]
    return bool(order) and order[-1] == len(order) - 1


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


def _sizes(shapes: Sequence[tuple[int, ...]], orders: Sequence[_Order]) -> tuple[Any, ...]:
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
