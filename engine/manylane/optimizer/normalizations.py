"""Recognises LayerNormalization and RMSNormalization where exporters spell them out.

Only the normalization itself is matched. `affine.py` then folds the scale and the bias into it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from manylane.graph import Graph, Layer, Tensor, scalar
from manylane.optimizer.axes import reduced_axes
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, constant, rule


class _Spread(NamedTuple):
    """`mean(of * of) + epsilon`, over the axes from `axis` on."""

    of: Tensor
    axis: int
    epsilon: float

    def normalize(self, rewriter: Rewriter, op: str, x: Tensor) -> Tensor:
        ones = constant(np.ones([int(dim) for dim in x.dims[self.axis :]], x.dtype))
        return rewriter.add(op, x, ones, axis=self.axis - x.rank, epsilon=self.epsilon)


def recognise_normalizations(graph: Graph) -> bool:
    return graph.has("ReduceMean") and Rules(_quotient, _distributed).rewrite(graph)


@rule("Div", "Mul", is_approximate=True)
def _quotient(rewriter: Rewriter, layer: Layer) -> Replacement:
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is `x - mean(x)` or `x` itself."""
    if layer.output.dtype != np.float32:
        return None
    if layer.op == "Div":
        candidates = [(layer.operand(0), _under_root(rewriter, layer.operand(1), 0.5))]
    else:
        candidates = [(x, _under_inverse_root(rewriter, other)) for x, other in _either_way(layer)]
    for x, radicand in candidates:
        spread = _spread(rewriter, radicand)
        if spread and spread.of is x and layer.output.rank == x.rank:
            centring = _centring(rewriter, spread)
            if centring:
                return spread.normalize(rewriter, "LayerNormalization", centring.operand(0))
            return spread.normalize(rewriter, "RMSNormalization", x)
    return None


@rule("Add", is_approximate=True)
def _distributed(rewriter: Rewriter, layer: Layer) -> Replacement:
    """TensorFlow's `x * f + (bias - mean(x) * f)`, where `f` is `scale / sqrt(variance)`."""
    if layer.output.dtype != np.float32:
        return None
    scaled, shift = rewriter.feeder(layer, "Mul"), rewriter.producer(layer.input(1), "Sub")
    offset = rewriter.producer(shift.input(1) if shift else None, "Mul")
    if not scaled or not shift or not offset:
        return None
    x, factor = scaled.operands
    weighting = rewriter.producer(factor, "Mul")
    inverse_root, *scale = weighting.operands if weighting else [factor]
    spread = _spread(rewriter, _under_inverse_root(rewriter, inverse_root))
    centring = _centring(rewriter, spread) if spread else None
    if not spread or not centring or centring.operand(0) is not x or layer.output.rank != x.rank:
        return None
    if set(offset.inputs) != {centring.operand(1), factor}:
        return None
    y = spread.normalize(rewriter, "LayerNormalization", x)
    return rewriter.add("Add", rewriter.add("Mul", y, *scale) if scale else y, shift.operand(0))


def _spread(rewriter: Rewriter, tensor: Tensor | None) -> _Spread | None:
    for mean_square, epsilon in _either_way(rewriter.producer(tensor, "Add")):
        mean = _trailing_mean(rewriter, mean_square)
        square = rewriter.feeder(mean, "Mul")
        if mean and square and square.input(0) is square.input(1) and scalar(epsilon) is not None:
            return _Spread(square.operand(0), min(reduced_axes(mean)), scalar(epsilon))
    return None


def _centring(rewriter: Rewriter, spread: _Spread) -> Layer | None:
    """The layer that takes the mean, over the same axes, off the tensor whose spread it is."""
    layer = rewriter.producer(spread.of, "Sub")
    mean = _trailing_mean(rewriter, layer.operand(1)) if layer else None
    if layer and mean and mean.operand(0) is layer.operand(0):
        return layer if min(reduced_axes(mean)) == spread.axis else None
    return None


def _under_inverse_root(rewriter: Rewriter, tensor: Tensor) -> Tensor | None:
    reciprocal = rewriter.producer(tensor, "Reciprocal", "Div")
    if reciprocal and (reciprocal.op == "Reciprocal" or scalar(reciprocal.input(0)) == 1):
        return _under_root(rewriter, reciprocal.operands[-1], 0.5)
    return _under_root(rewriter, tensor, -0.5)


def _under_root(rewriter: Rewriter, tensor: Tensor, exponent: float) -> Tensor | None:
    root = rewriter.producer(tensor, "Sqrt", "Pow")
    if root and exponent == (0.5 if root.op == "Sqrt" else scalar(root.input(1))):
        return root.operand(0)
    return None


def _trailing_mean(rewriter: Rewriter, tensor: Tensor) -> Layer | None:
    """The layer that writes `tensor`, if it averages over the last axes and keeps them."""
    mean = rewriter.producer(tensor, "ReduceMean")
    if not mean or not mean.attributes["keepdims"]:
        return None
    axes, rank = sorted(reduced_axes(mean)), tensor.rank
    return mean if axes and axes == list(range(axes[0], rank)) else None


def _either_way(layer: Layer | None) -> list[tuple[Tensor, Tensor]]:
    if not layer:
        return []
    a, b = layer.operands
    return [(a, b), (b, a)]
