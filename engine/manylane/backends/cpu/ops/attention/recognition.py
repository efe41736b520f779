"""Attention as exporters spell it: two products around a softmax, with scales and transposes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from manylane.backends.cpu.ops.attention.lowering import Attention, Order
from manylane.backends.cpu.workload import FLOAT
from manylane.backends.native.workload import Fusion
from manylane.graph import Layer, Links, Tensor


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

    def untransposed(self, tensor: Tensor, *, any_order: bool) -> tuple[Tensor, Order]:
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
