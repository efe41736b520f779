"""Arithmetic between 8-bit tensors, such as a residual Add, as one instruction of a chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from manylane.backends.cpu.ops.elementwise.bounds import UNBOUNDED, bounds_of
from manylane.backends.cpu.ops.elementwise.chain import Chain, Value, constant
from manylane.backends.cpu.ops.elementwise.instructions import is_elementwise
from manylane.backends.cpu.workload import FLOAT
from manylane.graph import Layer, Tensor

_COMBINATIONS = ("Add", "Sub", "Mul")
_COST = 5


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
    """The instruction for Q(DQ(a) + DQ(b)) or the like, perhaps clipped, if `part` is just that."""
    producers, last = {layer.output: layer for layer in part}, part[-1]
    if last.op != "QuantizeLinear" or not (levels := eight_bit_levels(last)):
        return None
    layer, bounds = producers.get(last.operand(0)), UNBOUNDED
    if layer and (clipped := bounds_of(layer)):
        layer, bounds = producers.get(layer.operand(0)), clipped
    if not layer or layer.op not in _COMBINATIONS or layer.output.dtype != FLOAT:
        return None
    sides = []
    for source in map(producers.get, layer.operands):
        own = eight_bit_levels(source) if source and source.op == "DequantizeLinear" else None
        if not source or not own or source.operand(0) in producers:
            return None
        sides.append((source.operand(0), own))
    # Quantizing keeps the order, so it makes no difference that the clipping comes after it.
    limits = np.iinfo(last.output.dtype.name)
    with np.errstate(over="ignore"):
        quotients = np.array(bounds, np.float32) / levels.scale
    low, high = np.clip(quotients, limits.min - levels.zero, limits.max - levels.zero)
    operands = [constant(number) for number in (levels.scale, low, high, levels.zero)]
    for x, own in sides:
        operands += value(x), constant(own.scale), constant(own.zero)
    types = [x.dtype for x, _ in sides]
    return chain.add("operations.requantize", layer.op, types, last.output.dtype, operands, _COST)
