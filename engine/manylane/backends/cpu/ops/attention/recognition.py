"""Attention as exporters spell it: two products around a softmax, with scales and transposes."""

from __future__ import annotations

import math
from typing import NamedTuple

from manylane.backends.cpu.ops.attention.lowering import Attention, Order, Stretches
from manylane.backends.cpu.ops.attention.matching import keeps_last, needed_only_by, untransposed
from manylane.backends.cpu.workload import FLOAT
from manylane.backends.native.workload import Fusion
from manylane.graph import Dim, Layer, Links, Tensor
from manylane.graph.dims import same_unless_empty
from manylane.operators.traits import RESHAPES

_BATCH, _HEADS, _ROWS, _COLUMNS = range(4)


class _View(NamedTuple):
    """An operand of a product: `x`, with its axes in this `order`, times `scale`.

    Where it `stretches`, it is broadcast to lengths that are in `target`.
    """

    x: Tensor
    order: Order
    scale: float = 1.0
    target: Tensor | None = None
    stretches: Stretches = ()

    @property
    def heads(self) -> Dim:
        return self.x.dims[self.order[_HEADS]]


class _Scores(NamedTuple):
    """`softcap * tanh(product * scale / softcap)`, or without a cap `product * scale`."""

    product: Layer
    scale: float
    softcap: float


def fuse_attention(softmax: Layer, links: Links) -> Fusion | None:
    rank = len(softmax.output.shape or ())
    if softmax.op != "Softmax" or softmax.output.dtype != FLOAT or not 2 <= rank <= 4:
        return None
    weights = _without_nans(softmax.output, links)
    mix = links.sole_consumer(weights, "MatMul")
    if softmax.attributes["axis"] % rank != rank - 1 or not mix or mix.inputs[1] is weights:
        return None
    if mix.output.shape is None or mix.output.exact:
        return None
    add = _private(softmax.operand(0), links, "Add")
    for tensor, mask in (add.operands, add.operands[::-1]) if add else [(softmax.operand(0), None)]:
        scores = _scores(tensor, links)
        operands = [*scores.product.operands, mix.operand(1)] if scores else []
        if scores and mask is not tensor and all(len(x.shape or ()) == rank for x in operands):
            is_plain = len(set(operands)) == 3
            zero_nans = weights is not softmax.output
            return _fusion(scores, mask, mix, zero_nans, links) if is_plain else None
    return None


def _fusion(
    scores: _Scores, mask: Tensor | None, mix: Layer, zero_nans: bool, links: Links
) -> Fusion:
    plain = tuple(range(mix.output.rank))
    q, k, v = (_View(x, plain) for x in (*scores.product.operands, mix.operand(1)))
    is_even = q.heads == k.heads == v.heads
    q = _earliest(q, links, any_order=False)
    k, v = _earliest(k, links), _earliest(v, links, any_scale=False)
    keys, values = _unrepeated(k, _COLUMNS, links), _unrepeated(v, _ROWS, links)
    is_grouped = False
    if is_even and keys and values and keys.heads == values.heads:
        k, v, is_grouped = _earliest(keys, links), _earliest(values, links, any_scale=False), True
    last, y_order = mix, plain
    merge = links.sole_consumer(mix.output, "Transpose")
    if merge and keeps_last(merge.attributes["perm"]):
        last, y_order = merge, tuple(merge.attributes["perm"])
    attributes = {
        "scale": scores.scale * q.scale * k.scale,
        "softcap": scores.softcap,
        "orders": (q.order, k.order, v.order, y_order),
        "grouped": is_grouped,
        "stretches": (k.stretches, v.stretches),
        "zero_nans": zero_nans,
    }
    inputs = [q.x, k.x, v.x, mask, k.target, v.target]
    part = needed_only_by(last, inputs, links)
    return Fusion(part, "Attention", inputs, [last.output], attributes, Attention, shaped_by=(4, 5))


def _scores(tensor: Tensor, links: Links) -> _Scores | None:
    tensor, scale = _unscaled(tensor, links)
    softcap = 0.0
    if tanh := _private(tensor, links, "Tanh"):
        tensor, inner = _unscaled(tanh.operand(0), links)
        scale, softcap = scale * inner, abs(scale)
    product = _private(tensor, links, "MatMul")
    return _Scores(product, scale, softcap) if product else None


def _private(tensor: Tensor, links: Links, *ops: str) -> Layer | None:
    """The producer of a tensor that nothing else needs."""
    return links.producer(tensor, *ops) if links.sole_consumer(tensor) else None


def _unscaled(tensor: Tensor, links: Links) -> tuple[Tensor, float]:
    """What constant factors were applied to, and their product."""
    scale = 1.0
    while layer := _private(tensor, links, "Mul", "Div"):
        x, factor = layer.operands
        if layer.op == "Mul" and x.value is not None:
            x, factor = factor, x
        if factor.value is None or factor.size != 1 or x.shape != tensor.shape:
            break
        if not 0 < abs(value := float(factor.value.item())) < math.inf:
            break
        tensor, scale = x, scale * (value if layer.op == "Mul" else 1 / value)
    return tensor, scale


def _earliest(
    view: _View, links: Links, *, any_order: bool = True, any_scale: bool = True
) -> _View:
    """The same operand, from before its transposes and scales."""
    while True:
        x, scale = _unscaled(view.x, links) if any_scale else (view.x, 1.0)
        x, order = untransposed(x, view.order, links, any_order=any_order)
        if x is view.x:
            return view
        view = view._replace(x=x, order=order, scale=view.scale * scale)


def _unrepeated(view: _View, keys_axis: int, links: Links) -> _View | None:
    """What had each head repeated: given a new axis, which was filled and merged with the heads."""
    merge = links.producer(view.x, RESHAPES)
    fill = links.feeder(merge, "Expand", "Tile")
    unsqueeze = links.feeder(fill, RESHAPES)
    if not fill or not unsqueeze or len(view.order) != 4:
        return None
    x, new = unsqueeze.operand(0), view.order[_HEADS] + 1
    if len(x.shape or ()) != 4 or len(fill.output.shape or ()) != 5:
        return None
    if unsqueeze.output.shape != (*x.dims[:new], 1, *x.dims[new:]):
        return None
    filled, stretches = fill.output.dims, []
    for role, axis in enumerate(view.order):
        at, length = axis + (axis >= new), view.x.dims[axis]
        copies = filled[new] if role == _HEADS else 1
        if filled[at] == x.dims[axis] and same_unless_empty(filled[at] * copies, length):
            continue
        # An exporter may take the batch and the number of keys from any input that has them.
        if role not in (_BATCH, keys_axis) or not _asks_for(fill, at - 5, length):
            return None
        stretches.append((role, at - 5))
    target = fill.operand(1) if stretches else None
    return view._replace(x=x, target=target, stretches=tuple(stretches))


def _asks_for(fill: Layer, position: int, length: Dim) -> bool:
    """Whether it is an Expand whose target has that length, at a position from its end."""
    target = fill.operand(1)
    is_known = fill.op == "Expand" and (target.value is not None or target.symbolic is not None)
    asked = target.ints() if is_known else []
    return len(asked) >= -position and same_unless_empty(asked[position], length)


def _without_nans(weights: Tensor, links: Links) -> Tensor:
    """PyTorch guards against rows that are masked whole with Where(IsNaN(p), 0, p)."""
    readers = sorted(links.consumers[weights], key=lambda layer: layer.op)
    if [layer.op for layer in readers] != ["IsNaN", "Where"] or weights in links.outputs:
        return weights
    test, choice = readers
    zero = choice.operand(1)
    is_guard = links.sole_consumer(test.output) is choice and choice.inputs[2] is weights
    if is_guard and zero.value is not None and zero.shape in ((), (1,)) and zero.value.item() == 0:
        return choice.output
    return weights
