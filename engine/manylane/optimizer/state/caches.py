"""Turns each cache so that the axis along which it grows is its first.

To grow is then to append, and a run can write its output where its input is. Transposes keep the
graph's meaning, and attention reads through them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from manylane.graph import Graph, Layer, Links, Shape, Tensor
from manylane.operators import make_layer
from manylane.optimizer.axes import axis_of, inverse
from manylane.optimizer.cleanup import clean_up, transposed
from manylane.optimizer.rewriter import Replacement, Rewriter
from manylane.optimizer.shapes import dimensions

_GROUPED = "com.microsoft.GroupQueryAttention"


class Cache(NamedTuple):
    """`writer` makes `present` by adding to `past`, along `axis`, something like `addition`."""

    past: Tensor
    present: Tensor
    writer: Layer
    axis: int
    addition: Shape

    @property
    def order(self) -> tuple[int, ...]:
        return self.axis, *(axis for axis in range(self.past.rank) if axis != self.axis)


def find_cache(past: Tensor, present: Tensor, links: Links) -> Cache | None:
    writer = links.producer(present, "Concat", _GROUPED)
    if writer is None or past not in writer.inputs:
        return None
    if writer.op == "Concat":
        addition = writer.operands[-1].shape
        if writer.inputs[0] is not past or addition is None or writer.inputs[-1] is past:
            return None
        return Cache(past, present, writer, axis_of(writer), addition)
    query = writer.operand(0)
    heads, shared = writer.attributes["num_heads"], writer.attributes["kv_num_heads"]
    if writer.inputs.index(past) != writer.outputs.index(present) + 2 or query.shape is None:
        return None
    depth = query.dims[-1] // (heads if writer.input(1) else heads + 2 * shared)
    return Cache(past, present, writer, 2, (query.dims[0], shared, query.dims[1], depth))


def turn_caches(graph: Graph, caches: Sequence[Cache]) -> None:
    if not caches:
        return
    for cache in caches:
        past, order = cache.past, cache.order
        kept = replace(past, shape=tuple(past.dims[axis] for axis in order))
        graph.inputs[graph.inputs.index(past)] = kept
        before = make_layer("Transpose", [kept], {"perm": inverse(order)}, name=past.name)
        after = make_layer("Transpose", [cache.present], {"perm": order}, name=cache.present.name)
        before.outputs, after.output.name = [past], cache.present.name
        graph.outputs[graph.outputs.index(cache.present)] = after.output
        graph.layers = [before, *graph.layers, after]
    joins = {cache.writer: cache for cache in caches if cache.writer.op == "Concat"}

    def change(rewriter: Rewriter, layer: Layer) -> Replacement:
        if layer.op == "Dimensions" and layer.output.symbolic is not None:
            return dimensions(rewriter, layer.output.symbolic, layer.output.dtype)
        if cache := joins.get(layer):
            parts = [transposed(rewriter, part, cache.order) for part in layer.operands]
            return transposed(
                rewriter, rewriter.add("Concat", *parts, axis=0), inverse(cache.order)
            )
        return None

    Rewriter(graph).sweep(change)
    clean_up(graph)
