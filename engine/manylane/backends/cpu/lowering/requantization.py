"""Arithmetic between 8-bit tensors, such as a residual Add, as one instruction of a chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from manylane.backends.cpu.lowering.chain import Chain, Value, constant
from manylane.backends.cpu.lowering.operations import is_elementwise
from manylane.graph import Layer, Tensor

_COMBINATIONS = ("Add", "Sub", "Mul")
_COST = 3


class Levels(NamedTuple):
    scale: np.float32
    zero: int


def eight_bit_levels(layer: Layer) -> Levels | None:
    """The one constant, positive scale and the zero point of an 8-bit quantizer."""
    stored = layer.output if layer.op == "QuantizeLinear" else layer.operand(0)
    parameters = layer.operands[1:]
    if stored.dtype.itemsize != 1 or not is_elementwise(layer):
        return None
    if any(each.value is None or each.size != 1 for each in parameters):
        return None
    scale, zero, *_ = (*[each.array.item() for each in parameters], 0)
    return Levels(np.float32(scale), zero) if 1e-30 < scale < 1e30 else None


def requantize(
    chain: Chain, part: Sequence[Layer], value: Callable[[Tensor], Value]
) -> Value | None:
    """The instruction for Q(DQ(a)) or Q(DQ(a) + DQ(b)), perhaps clipped, if `part` is just that."""
    producers, last = {layer.output: layer for layer in part}, part[-1]
    if last.op != "QuantizeLinear" or not (levels := eight_bit_levels(last)):
        return None
    layer, bounds, used = producers.get(last.operand(0)), (-np.inf, np.inf), {last}
    if layer and (clipped := _bounds(layer)):
        used.add(layer)
        layer, bounds = producers.get(layer.operand(0)), clipped
    if layer is None:
        return None
    combines = layer.op in _COMBINATIONS
    sources = [producers.get(x) for x in layer.operands] if combines else [layer]
    if {*used, layer, *sources} != {*part} or any(x.output.dtype != np.float32 for x in part[:-1]):
        return None
    given = [x and x.op == "DequantizeLinear" and eight_bit_levels(x) for x in sources]
    stored = [x.operand(0) for x in sources if x]
    if not all(given) or any(x in producers for x in stored):
        return None
    # Quantizing keeps the order, so it makes no difference that the clipping comes after it.
    limits = np.iinfo(last.output.dtype.name)
    with np.errstate(over="ignore"):
        quotients = np.array(bounds, np.float32) / levels.scale
    low, high = np.clip(quotients, limits.min - levels.zero, limits.max - levels.zero)
    operands = [constant(number) for number in (levels.scale, low, high, levels.zero)]
    for x, own in zip(stored, filter(None, given), strict=True):
        operands += value(x), constant(own.scale), constant(own.zero)
    operation, types = layer.op if combines else "Identity", [x.dtype for x in stored]
    return chain.add("operations.requantize", operation, types, last.output.dtype, operands, _COST)


def _bounds(layer: Layer) -> tuple[float, float] | None:
    if layer.op == "Relu":
        return 0, np.inf
    if layer.op != "Clip" or any(bound.value is None for bound in layer.operands[1:]):
        return None
    low, high = (
        bound.array.item() if (bound := layer.input(slot)) else missing
        for slot, missing in ((1, -np.inf), (2, np.inf))
    )
    return (low, high) if low <= high else None
