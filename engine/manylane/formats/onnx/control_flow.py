"""Closing the subgraphs of If, Loop, Scan and SequenceMap, and giving their inputs types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import GraphProto

from manylane.errors import ModelError, UnsupportedError
from manylane.faults import blame
from manylane.formats.onnx.node import Node
from manylane.graph import Array, Graph, Shape, Tensor, dims
from manylane.operators import infer, make_layer
from manylane.operators.arguments import normalize_axis, with_dim
from manylane.operators.flow.subgraphs import empty_scan, one_for_each

_GUESSES = 3


class Subgraph(NamedTuple):
    """An imported graph that is still open: `captured` maps outer tensors to inputs-to-be."""

    graph: Graph
    captured: dict[Tensor, Tensor]


Importer: TypeAlias = Callable[[GraphProto, Sequence[Tensor]], Subgraph]
"""Imports a subgraph whose inputs have the types, kinds and shapes of the given tensors."""


def _if(node: Node, read: Importer) -> None:
    node.inputs = [node.operand(0)]
    _close(node, **{name: read(node.take(name), []) for name in ("then_branch", "else_branch")})


def _loop(node: Node, read: Importer) -> None:
    node.inputs += [None] * (2 - len(node.inputs))
    proto, carried = node.take("body"), [node.operand(slot) for slot in range(2, len(node.inputs))]
    # Some exporters' bodies take the count and the condition as vectors.
    counters = [
        Tensor("", np.dtype(dtype), (1,) if len(each.type.tensor_type.shape.dim) == 1 else ())
        for dtype, each in zip((np.int64, bool), proto.input, strict=False)
    ]
    body = _read_body(read, proto, counters, carried, [], first_output=1)
    for slot, counter in enumerate(body.graph.inputs[: len(counters)]):
        if counter.shape:
            body.graph.inputs[slot] = scalar = replace(counter, shape=())
            widening = make_layer("Unsqueeze", [scalar, node.constant([0])], name=counter.name)
            body.graph.layers.insert(0, replace(widening, outputs=[counter]))
    node.attributes["empty_scans"] = _empty_scans(proto, body.graph, 1 + len(carried))
    _close(node, body=body)


def _scan(node: Node, read: Importer) -> None:
    if node.version < 9:
        _batched_scan(node, read)
        return
    inputs = [node.operand(slot) for slot in range(len(node.inputs))]
    proto, count = node.take("body"), node.attribute("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise ModelError(f"{node}: it cannot scan {count} of its {len(inputs)} inputs")
    carried, scanned = inputs[:-count], inputs[-count:]
    with blame(node, ModelError):
        axes = one_for_each(node.attributes.get("scan_input_axes"), count)
        slices = list(map(_slice_of, scanned, axes))
    body = _read_body(read, proto, [], carried, slices, first_output=0)
    node.attributes["empty_scans"] = _empty_scans(proto, body.graph, len(carried))
    _close(node, body=body)


def _read_body(
    read: Importer,
    proto: GraphProto,
    leading: list[Tensor],
    carried: list[Tensor],
    trailing: list[Tensor],
    first_output: int,
) -> Subgraph:
    """Expansions need ranks, so the first ones are assumed, as long as the body keeps them."""
    shapes = [each.shape and tuple(dims.unknown() for _ in each.shape) for each in carried]
    while True:
        likes = [replace(each, shape=shape) for each, shape in zip(carried, shapes, strict=True)]
        body = read(proto, [*leading, *likes, *trailing])
        if len(outputs := body.graph.outputs[first_output:]) < len(carried):
            raise ModelError(f"subgraph {proto.name!r} gives fewer values than it carries")
        pairs = zip(shapes, outputs, strict=False)
        if all(a is None or (b.shape is not None and len(a) == b.rank) for a, b in pairs):
            break
        shapes = [None] * len(carried)
    _settle_carried_shapes(body.graph, carried, len(leading), first_output)
    return body


def _batched_scan(node: Node, read: Importer) -> None:
    """Opset 8 had a batch axis first on everything, which makes it one Scan inside another."""
    if node.input(0) is not None:
        raise UnsupportedError("input sequence_lens of Scan at opset 8")
    batches = [node.operand(slot) for slot in range(1, len(node.inputs))]
    rows = [_slice_of(tensor, 0) for tensor in batches]
    inner = replace(node, version=9, inputs=list(rows), layers=[])
    _scan(inner, read)
    captured = {tensor: replace(tensor) for tensor in filter(None, inner.inputs[len(rows) :])}
    inner.inputs[len(rows) :] = captured.values()
    outputs = inner.finish()
    empties = tuple(empty_scan(each, each.shape or ()) for each in outputs)
    node.become("Scan", *batches, num_scan_inputs=len(rows), empty_scans=empties)
    _close(node, body=Subgraph(Graph(rows, outputs, inner.layers), captured))


def _sequence_map(node: Node, read: Importer) -> None:
    inputs = [node.operand(slot) for slot in range(len(node.inputs))]
    _close(node, body=read(node.take("body"), [replace(each, kind="tensor") for each in inputs]))


CONTROL_FLOW: dict[str, Callable[[Node, Importer], None]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}


def _close(node: Node, **subgraphs: Subgraph) -> None:
    """Passes whatever any of the subgraphs captured to all of them, as trailing inputs."""
    outer = list(dict.fromkeys(tensor for each in subgraphs.values() for tensor in each.captured))
    for name, (graph, captured) in subgraphs.items():
        graph.inputs += [captured.get(tensor) or replace(tensor) for tensor in outer]
        node.attributes[name] = graph
    node.inputs += outer
    node.attributes["captures"] = len(outer)


def _slice_of(tensor: Tensor, axis: int) -> Tensor:
    shape = tensor.shape
    if shape is not None:
        shape = with_dim(shape, normalize_axis(axis, len(shape)))
    return Tensor(tensor.name, tensor.dtype, shape)


def _settle_carried_shapes(
    body: Graph, initial: list[Tensor], first_input: int, first_output: int
) -> None:
    """Finds shapes that hold on every iteration: guess the first ones, and loosen what changes."""
    inputs, outputs = body.inputs[first_input:], body.outputs[first_output:]

    def assume(shapes: Sequence[Shape | None]) -> None:
        for tensor, shape in zip(inputs, shapes, strict=False):
            tensor.shape = shape
        for layer in body.layers:
            infer(layer, certain=False)

    guess = [tensor.shape for tensor in initial]
    for _ in range(_GUESSES):
        assume(guess)
        loosened = [
            _loosen(shape, start.shape, output.shape)
            for shape, start, output in zip(guess, initial, outputs, strict=False)
        ]
        if loosened == guess:
            return
        guess = loosened
    assume([None] * len(initial))


def _loosen(guess: Shape | None, start: Shape | None, after: Shape | None) -> Shape | None:
    if guess is None or start is None or after is None or len(after) != len(guess):
        return None
    # A dimension that is no longer the starting one is already open, and fits anything.
    return tuple(
        dims.unknown() if first == guessed != last else guessed
        for first, guessed, last in zip(start, guess, after, strict=True)
    )


def _empty_scans(proto: GraphProto, body: Graph, first: int) -> tuple[Array, ...]:
    """What each scan output is after no iterations, where only the declared sizes can tell."""
    return tuple(
        empty_scan(output, tuple(max(dim.dim_value, 0) for dim in each.type.tensor_type.shape.dim))
        for output, each in zip(body.outputs[first:], proto.output[first:], strict=True)
    )
