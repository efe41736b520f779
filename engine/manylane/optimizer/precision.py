"""Computes half-precision networks in float32, which is what the CPU has arithmetic for."""

from __future__ import annotations

from manylane.graph import Graph, Layer, Tensor, subgraphs
from manylane.operators.arguments import is_float
from manylane.operators.elements import FLOAT32
from manylane.operators.traits import BIT_EXACT
from manylane.optimizer.rewriter import Replacement, Rewriter, Rule, Rules, constant


def widen_half_precision(graph: Graph) -> bool:
    """Every layer is put between Casts, and those that the pass itself made cancel each other.

    The model's own narrowing Casts stay, and with them their rounding, as do those of `exact`
    tensors.
    """
    has_halves = any(_is_half(x) for layer in graph.layers for x in layer.inputs if x)
    return has_halves and Rules(Rule(_Widening())).rewrite(graph)


class _Widening:
    def __init__(self) -> None:
        self._wide: dict[Tensor, Tensor] = {}

    def __call__(self, rewriter: Rewriter, layer: Layer) -> Replacement:
        if not any(map(_is_half, layer.operands)) or not _may_widen(layer):
            return None
        inputs = [tensor and self._widened(rewriter, tensor) for tensor in layer.inputs]
        results = rewriter.copy(layer, inputs)
        pairs = zip(results, layer.outputs, strict=True)
        return [self._narrowed(rewriter, result, like) for result, like in pairs]

    def _widened(self, rewriter: Rewriter, tensor: Tensor) -> Tensor:
        if not _is_half(tensor):
            return tensor
        wide = self._wide.get(tensor)
        if wide is None or (wide.value is None and not rewriter.producer(wide)):
            if tensor.value is None:
                wide = rewriter.add("Cast", tensor, to=FLOAT32)
            else:
                wide = constant(tensor.value, FLOAT32, tensor.name)
            self._wide[tensor] = wide
        return wide

    def _narrowed(self, rewriter: Rewriter, result: Tensor, like: Tensor) -> Tensor:
        if result.dtype == like.dtype:
            return result
        result.name, result.shape = like.name, like.shape
        narrow = rewriter.add("Cast", result, to=like.dtype)
        if not like.exact:
            self._wide[narrow] = result
        return narrow


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 2 and is_float(tensor.dtype)


def _may_widen(layer: Layer) -> bool:
    tensors_only = all(tensor.kind == "tensor" for tensor in (*layer.operands, *layer.outputs))
    return tensors_only and layer.op not in BIT_EXACT and not subgraphs(layer)
