"""Folds a constant scale or shift per channel into the weights of the layer before it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from manylane.derivations import as_array
from manylane.graph import Array, Graph, Layer, Tensor, Unknown
from manylane.optimizer.axes import axis_of, channel_axis
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, constant, rule


class _Affine(NamedTuple):
    """`x * amount` if `scales`, or else `x + amount`."""

    x: Tensor
    amount: Array
    scales: bool

    def along(self, first: int, count: int = 1) -> Array:
        """One amount for each index of `count` axes. `Unknown` if it varies along any other."""
        shape = (1,) * (self.x.rank - self.amount.ndim) + self.amount.shape
        sizes = tuple(int(dim) for dim in self.x.dims[first : first + count])
        own = shape[first : first + count]
        if np.prod(own) != self.amount.size or np.broadcast_shapes(own, sizes) != sizes:
            raise Unknown
        return np.broadcast_to(self.amount.reshape(own), sizes)

    def of_bias(self, bias: Tensor | None, amounts: Array) -> Tensor | None:
        if bias is None:
            return None if self.scales else constant(amounts.copy())
        value = bias.array * amounts if self.scales else bias.array + amounts
        return constant(value, bias.dtype, bias.name)


def fold_scales_and_shifts(graph: Graph) -> bool:
    return Rules(_fold).rewrite(graph)


@rule("Add", "Div", "Mul", "Sub", is_approximate=True)
def _fold(rewriter: Rewriter, layer: Layer) -> Replacement:
    affine = _as_affine(layer)
    source = rewriter.private_producer(affine and affine.x)
    if not affine or not source or len(source.outputs) > 1:
        return None
    match source.op:
        case "Conv" | "ConvTranspose":
            return _into_convolution(rewriter, source, affine)
        case "LayerNormalization" | "RMSNormalization":
            first = axis_of(source)
            amounts = affine.along(first, affine.x.rank - first)
            return _into_normalization(rewriter, source, affine, amounts)
        case "GroupNormalization" | "InstanceNormalization":
            return _into_normalization(rewriter, source, affine, affine.along(channel_axis(source)))
        case "MatMul" if affine.scales:
            return _scaled_product(rewriter, source, affine)
        case "Add":
            return _into_biased_product(rewriter, source, affine)
    return None


def _as_affine(layer: Layer) -> _Affine | None:
    if layer.output.dtype.kind != "f":
        return None
    x, other = layer.operands
    if other.value is None and layer.op in ("Add", "Mul"):
        x, other = other, x
    if other.value is None or other.rank > x.rank:
        return None
    amount = other.value
    if layer.op in ("Div", "Sub"):
        amount = as_array(1 / amount if layer.op == "Div" else -amount)
    return _Affine(x, amount, layer.op in ("Div", "Mul")) if np.isfinite(amount).all() else None


def _into_convolution(rewriter: Rewriter, conv: Layer, affine: _Affine) -> Replacement:
    amounts, weights = affine.along(channel_axis(conv)), conv.operand(1)
    value, ones = weights.array, (1,) * (weights.rank - 2)
    if affine.scales:
        if conv.op == "Conv":
            factors = amounts.reshape(-1, 1, *ones)
        else:
            groups = conv.attributes["group"]
            factors = amounts.reshape(groups, -1, *ones).repeat(len(value) // groups, axis=0)
        weights = constant(value * factors, name=weights.name)
    return rewriter.copy(conv, [conv.input(0), weights, affine.of_bias(conv.input(2), amounts)])


def _into_normalization(
    rewriter: Rewriter, layer: Layer, affine: _Affine, amounts: Array
) -> Replacement:
    scale, bias = layer.operand(1), affine.of_bias(layer.input(2), amounts)
    if scale.dtype != amounts.dtype or (bias and layer.op == "RMSNormalization"):
        return None
    if affine.scales:
        scale = constant(scale.array * amounts, name=scale.name)
    return rewriter.copy(layer, [layer.input(0), scale, bias])


def _scaled_product(rewriter: Rewriter, product: Layer, affine: _Affine) -> Tensor | None:
    weights = product.operand(1)
    if weights.array.ndim != 2:
        return None
    scaled = constant(weights.array * affine.along(affine.x.rank - 1), name=weights.name)
    return rewriter.copy(product, [product.input(0), scaled])[0]


def _into_biased_product(rewriter: Rewriter, addition: Layer, affine: _Affine) -> Replacement:
    inner = _as_affine(addition)
    product = rewriter.private_producer(inner and inner.x, "MatMul")
    if not inner or not product or inner.x.dims != affine.x.dims:
        return None
    last = affine.x.rank - 1
    bias = affine.of_bias(constant(inner.along(last)), affine.along(last))
    result = _scaled_product(rewriter, product, affine) if affine.scales else inner.x
    return result and rewriter.copy(addition, [result, bias])
