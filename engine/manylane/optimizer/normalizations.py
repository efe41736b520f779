"""Recognises LayerNormalization and RMSNormalization where exporters spell them out.

Only the normalization itself is matched. `affine.py` then folds the scale and the bias into it.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from manylane.graph import Graph, Layer, Tensor
from manylane.optimizer.axes import reduced_axes
from manylane.optimizer.rewriter import Replacement, Rewriter, constant, rewrite, scalar


def recognise_normalizations(graph: Graph) -> None:
    if any(layer.op == "ReduceMean" for layer in graph.layers):
        rewrite(graph, _normalization)


def _normalization(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.op not in ("Div", "Mul") or layer.output.dtype != np.float32:
        return None
    for x, radicand in _quotients_by_root(rewriter, layer):
        addition = rewriter.producer(radicand, "Add")
        for mean_square, epsilon in _either_way(addition):
            mean = _trailing_mean(rewriter, mean_square)
            square = rewriter.feeder(mean, "Mul")
            if not mean or not square or square.inputs != [x, x] or scalar(epsilon) is None:
                continue
            if layer.output.rank == x.rank:
                return _build(rewriter, x, min(reduced_axes(mean)), scalar(epsilon))
    return None


def _build(rewriter: Rewriter, x: Tensor, axis: int, epsilon: float) -> Tensor:
    ones = constant(np.ones([int(dim) for dim in x.dims[axis:]], x.dtype))
    op = "RMSNormalization"
    if centring := rewriter.producer(x, "Sub"):
        mean = _trailing_mean(rewriter, centring.operand(1))
        if mean and mean.operand(0) is centring.operand(0) and min(reduced_axes(mean)) == axis:
            op, x = "LayerNormalization", centring.operand(0)
    return rewriter.add(op, x, ones, axis=axis - x.rank, epsilon=epsilon)


def _quotients_by_root(rewriter: Rewriter, layer: Layer) -> Iterator[tuple[Tensor, Tensor]]:
    """Each `(a, b)` for which the layer computes `a / sqrt(b)`."""
    if layer.op == "Div":
        if radicand := _under_root(rewriter, layer.operand(1), 0.5):
            yield layer.operand(0), radicand
        return
    for x, factor in _either_way(layer):
        reciprocal = rewriter.producer(factor, "Reciprocal", "Div")
        if reciprocal and (reciprocal.op == "Reciprocal" or scalar(reciprocal.input(0)) == 1):
            radicand = _under_root(rewriter, reciprocal.operands[-1], 0.5)
        else:
            radicand = _under_root(rewriter, factor, -0.5)
        if radicand:
            yield x, radicand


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
