"""What the passes must know of QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from manylane.graph import Graph, Layer, Tensor, Unknown, expanded, scalar
from manylane.operators.traits import RESHAPES, WEIGHTED
from manylane.optimizer.axes import axis_of, permutation
from manylane.optimizer.rewriter import Replacement, Rewriter, constant, rule

_ARITHMETIC = ("Add", "Concat", "Div", "Max", "Min", "Mul", "PRelu", "Sub")


def integer_operands(graph: Graph) -> set[Tensor]:
    """The tensors that a backend may want as the integers that they are dequantized from."""
    wanted: set[Tensor] = set()
    requantized: set[Tensor] = set()
    for layer in reversed(expanded(graph.layers)):
        if layer.op in WEIGHTED or (layer.op in _ARITHMETIC and layer.output in requantized):
            wanted.update(layer.operands)
        elif layer.op == "Gather" or (
            layer.is_a(RESHAPES, "Transpose", "Identity") and layer.output in wanted
        ):
            wanted.add(layer.operand(0))
        elif layer.op == "QuantizeLinear" or (
            layer.op in ("Relu", "Clip") and layer.output in requantized
        ):
            requantized.add(layer.operand(0))
    return wanted


def quantized_constant(rewriter: Rewriter, tensor: Tensor) -> Layer | None:
    """The layer that dequantizes `tensor` from constants, if that is how it comes about."""
    layer = rewriter.producer(tensor, "DequantizeLinear")
    return layer if layer and layer.is_constant else None


def is_per_tensor(quantizer: Layer) -> bool:
    return quantizer.operand(1).size == 1 and not quantizer.attributes["block_size"]


def quantize_alike(a: Layer, b: Layer) -> bool:
    """Whether two quantizers share one ordinary scale, one zero point and one 8-bit type."""

    def parameters(layer: Layer) -> tuple[object, ...]:
        stored = layer.output if layer.op == "QuantizeLinear" else layer.operand(0)
        scale, zero = scalar(layer.input(1)), scalar(layer.input(2), 0)
        usual = stored.dtype in (np.int8, np.uint8) and layer.operand(1).dtype == np.float32
        if not usual or scale is None or zero is None or not 1e-30 < scale < 1e30:
            raise Unknown
        return stored.dtype, scale, zero

    return parameters(a) == parameters(b)


def requantized(rewriter: Rewriter, quantizer: Layer, x: Tensor, order: Sequence[int]) -> Tensor:
    """`quantizer` applied to `x`, which is its first input with the axes in another order."""
    if is_per_tensor(quantizer):
        return rewriter.copy(quantizer, [x, *quantizer.inputs[1:]])[0]
    parameters = quantizer.operands[1:]
    if quantizer.attributes["block_size"]:
        parameters = [constant(each.array.transpose(order), name=each.name) for each in parameters]
    axis = list(order).index(axis_of(quantizer))
    return rewriter.copy(quantizer, [x, *parameters], axis=axis)[0]


def transposed_constant(rewriter: Rewriter, tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A constant, quantized or not, with its axes in another order. May raise `Unknown`."""
    if dequantize := quantized_constant(rewriter, tensor):
        stored = transposed_constant(rewriter, dequantize.operand(0), order)
        return requantized(rewriter, dequantize, stored, order)
    return constant(tensor.array.transpose(order), name=tensor.name)


def reshaped_constant(rewriter: Rewriter, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A constant, quantized or not, in another shape. May raise `Unknown`."""
    dequantize = quantized_constant(rewriter, tensor)
    if not dequantize:
        return constant(tensor.array.reshape(shape), name=tensor.name)
    stored = dequantize.operand(0)
    inputs = [reshaped_constant(rewriter, stored, shape), *dequantize.inputs[1:]]
    if is_per_tensor(dequantize):
        return rewriter.copy(dequantize, inputs)[0]
    old, old_axis = stored.array.shape, axis_of(dequantize)
    for axis, size in enumerate(shape):
        intact = size == old[old_axis] and math.prod(shape[:axis]) == math.prod(old[:old_axis])
        if intact and not dequantize.attributes["block_size"]:
            return rewriter.copy(dequantize, inputs, axis=axis)[0]
    raise Unknown


@rule(RESHAPES, "Transpose")
def move_quantized_constant(rewriter: Rewriter, layer: Layer) -> Replacement:
    """Transposes or reshapes the integers, so that DequantizeLinear stays next to its reader."""
    if not quantized_constant(rewriter, x := layer.operand(0)):
        return None
    if layer.op == "Transpose":
        return transposed_constant(rewriter, x, permutation(layer))
    return reshaped_constant(rewriter, x, [int(dim) for dim in layer.output.dims])


@rule("QuantizeLinear")
def remove_requantization(rewriter: Rewriter, layer: Layer) -> Replacement:
    dequantize = rewriter.producer(layer.operand(0), "DequantizeLinear")
    return dequantize.operand(0) if dequantize and quantize_alike(dequantize, layer) else None
