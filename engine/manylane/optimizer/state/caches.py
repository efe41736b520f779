"""Turns each cache so that the axis along which it grows is its first.

To grow is then to append, and a run can write its output where its input is. Transposes keep the
graph's meaning, and attention reads through them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from manylane.graph import Graph, Layer, Links, Shape, Tensor, subgraphs
from manylane.operators import make_layer
from manylane.optimizer.axes import axis_of, inverse
from manylane.optimizer.cleanup import clean_up, transposed
from manylane.optimizer.rewriter import Replacement, Rewriter
from manylane.optimizer.shapes import dimensions

_GROUPED = "com.microsoft.GroupQueryAttention"


class Cache(NamedTuple):
    """`writer` makes `present` by adding to `past`, along `axis`, something like `addition`.

    An `If` does that in one of its branches. In a branch that does not, there is no writer.
    """

    past: Tensor
    present: Tensor
    writer: Layer | None
    axis: int
    addition: Shape

    @property
    def order(self) -> tuple[int, ...]:
        return self.axis, *(axis for axis in range(self.past.rank) if axis != self.axis)


def find_cache(past: Tensor, present: Tensor, links: Links) -> Cache | None:
    writer = links.producer(present, "Concat", "If", _GROUPED)
    if writer is None or past not in writer.inputs:
        return None
    if writer.op == "If":
        if present.shape is None or past is writer.inputs[0]:
            return None
        inner = [_in_branch(past, present, writer, each) for each in subgraphs(writer).values()]
        found = next((cache for cache in inner if cache.writer), None)
        return found and Cache(past, present, writer, found.axis, found.addition)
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


def _in_branch(past: Tensor, present: Tensor, choice: Layer, branch: Graph) -> Cache:
    past = branch.inputs[choice.inputs.index(past) - 1]
    present = branch.outputs[choice.outputs.index(present)]
    found = find_cache(past, present, Links(branch.layers, branch.outputs))
    return found or Cache(past, present, None, 0, ())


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
    written = defaultdict[Layer | None, list[Cache]](list)
    for cache in caches:
        written[cache.writer].append(cache)

    def change(rewriter: Rewriter, layer: Layer) -> Replacement:
        if layer.op == "Dimensions" and layer.output.symbolic is not None:
            return dimensions(rewriter, layer.output.symbolic, layer.output.dtype)
        if layer.op == "If" and layer in written:
            return _turn_branches(rewriter, layer, written[layer])
        if layer.op == "Concat" and layer in written:
            cache = written[layer][0]
            parts = [transposed(rewriter, part, cache.order) for part in layer.operands]
            axis = cache.order.index(axis_of(layer))
            return transposed(
                rewriter, rewriter.add("Concat", *parts, axis=axis), inverse(cache.order)
            )
        return None

    Rewriter(graph).sweep(change)
    clean_up(graph)


def _turn_branches(rewriter: Rewriter, choice: Layer, caches: Sequence[Cache]) -> list[Tensor]:
    for branch in subgraphs(choice).values():
        inner = [_in_branch(cache.past, cache.present, choice, branch) for cache in caches]
        pairs = zip(inner, caches, strict=True)
        turn_caches(branch, [ours._replace(axis=theirs.axis) for ours, theirs in pairs])
    taken = {cache.past: transposed(rewriter, cache.past, cache.order) for cache in caches}
    results = [*rewriter.copy(choice, [taken.get(x, x) for x in choice.operands])]
    for cache in caches:
        slot = choice.outputs.index(cache.present)
        results[slot] = transposed(rewriter, results[slot], inverse(cache.order))
    return results
