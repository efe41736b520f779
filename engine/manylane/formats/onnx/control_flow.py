"""Closing the subgraphs of If, Loop, Scan and SequenceMap, and giving their inputs types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import GraphProto

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.onnx.node import Node
from manylane.graph import Array, Graph, Shape, Tensor, dims
from manylane.operators import infer
from manylane.operators.arguments import normalize_axis, with_dim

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
    carried = [node.operand(slot) for slot in range(2, len(node.inputs))]
    counters = [Tensor("", np.dtype(np.int64), ()), Tensor("", np.dtype(bool), ())]
    body = read(
        node.take("body"), [*counters, *(replace(tensor, shape=None) for tensor in carried)]
    )
    _settle_carried_shapes(body.graph, carried, first_input=2, first_output=1)
    node.attributes["empty_scans"] = _empty_scans(body.graph.outputs[1 + len(carried) :])
    _close(node, body=body)


def _scan(node: Node, read: Importer) -> None:
    if node.version < 9:
        _batched_scan(node, read)
        return
    inputs = [node.operand(slot) for slot in range(len(node.inputs))]
    count = node.attributes["num_scan_inputs"]
    carried, scanned = inputs[:-count], inputs[-count:]
    axes = node.attributes.get("scan_input_axes") or [0] * len(scanned)
    slices = [_slice_of(tensor, axis) for tensor, axis in zip(scanned, axes, strict=True)]
    body = read(node.take("body"), [*(replace(tensor, shape=None) for tensor in carried), *slices])
    _settle_carried_shapes(body.graph, carried, first_input=0, first_output=0)
    node.attributes["empty_scans"] = _empty_scans(body.graph.outputs[len(carried) :])
    _close(node, body=body)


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
    outputs = list(filter(None, inner.finish()))
    node.become("Scan", *batches, num_scan_inputs=len(rows), empty_scans=_empty_scans(outputs))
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
    if len(outputs) < len(initial):
        raise ModelError(f"subgraph {body.name!r} gives fewer values than it carries")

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


def _empty_scans(outputs: Sequence[Tensor]) -> tuple[Array, ...]:
    """What each scan output is after no iterations."""
    return tuple(
        np.empty((0, *(dim if isinstance(dim, int) else 0 for dim in each.shape or ())), each.dtype)
        for each in outputs
    )
