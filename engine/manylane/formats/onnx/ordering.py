"""Putting a graph's nodes in an order in which they can run. Not every exporter does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from manylane.errors import ModelError


def in_running_order(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The file's own order, but with any node that is needed sooner moved ahead."""
    nodes = list(nodes)
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    entered: set[int] = set()
    finished: set[int] = set()
    for root in range(len(nodes)):
        stack = [root]
        while stack:
            at = stack[-1]
            if at not in entered:
                entered.add(at)
                needed = {producers[name] for name in _needs(nodes[at]) if name in producers}
                waiting = sorted(needed - finished, reverse=True)
                if not entered.isdisjoint(waiting):
                    raise ModelError(f"the graph has a cycle through {nodes[at].output[0]!r}")
                stack += waiting
            elif stack.pop() not in finished:
                finished.add(at)
                yield nodes[at]


def _needs(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from _free_names(attribute.g)


def _free_names(graph: GraphProto) -> set[str]:
    names = {name for node in graph.node for name in _needs(node)}
    names.update(output.name for output in graph.output)
    return names.difference(
        (name for node in graph.node for name in node.output),
        (each.name for each in graph.input),
        (each.name for each in graph.initializer),
        (each.values.name for each in graph.sparse_initializer),
    )
