"""Numbering a graph's strings as they come in, so that kernels can move them and look them up."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from manylane.graph import Array, Graph, Layer, Tensor
from manylane.operators import make_layer
from manylane.operators.traits import MOVES


def intern_strings(graph: Graph) -> None:
    """Inputs whose strings are only moved and looked up go through one Intern, the first layer."""
    numbered = _only_looked_up(graph)
    inputs = [tensor for tensor in graph.inputs if tensor in numbered]
    if not inputs:
        return
    lookups = [x for x in graph.layers if x.op == "Lookup" and x.operand(0) in numbered]
    moves = [layer for layer in graph.layers if layer.output in numbered]
    constants = [x for layer in moves for x in _strings(layer.operands) if x.value is not None]
    tables = [layer.attributes["keys"] for layer in lookups] + [x.array for x in constants]
    known = dict.fromkeys(word for table in tables for word in table.ravel().tolist())
    numbers = {word: at for at, word in enumerate(known)}

    def numbers_of(table: Array) -> Array:
        return np.array([numbers[word] for word in table.flat], np.int32).reshape(table.shape)

    for layer in lookups:
        layer.attributes = layer.attributes | {"keys": numbers_of(layer.attributes["keys"])}
    stand_ins = {x: Tensor.constant(numbers_of(x.array), x.name) for x in constants}
    for layer in moves:
        layer.substitute(stand_ins)
    words, names = np.array([*numbers], object), [f"{each.name}/numbers" for each in inputs]
    intern = make_layer("Intern", inputs, {"words": words}, outputs=names, name="intern")
    for tensor in numbered.difference(inputs):
        tensor.dtype = intern.output.dtype
    replacements = dict(zip(inputs, intern.outputs, strict=True))
    for layer in graph.layers:
        layer.substitute(replacements)
    graph.layers.insert(0, intern)


def _only_looked_up(graph: Graph) -> set[Tensor]:
    """The tensors of strings that lead from inputs to lookups, by nothing but moves and choices."""
    found = {x for x in graph.inputs if x.kind == "tensor" and x.dtype.hasobject}
    if not found:
        return found
    barred, moves = list(graph.outputs), defaultdict[Tensor, list[Layer]](list)
    for layer in graph.layers:
        strings = [x for x in _strings(layer.operands) if x.value is None]
        if strings and layer.is_a(MOVES, "Where") and found.issuperset(strings):
            found.update(layer.outputs)
            for tensor in (*strings, *layer.outputs):
                moves[tensor].append(layer)
        elif layer.op != "Lookup":
            barred += strings
    while barred:
        found.discard(tensor := barred.pop())
        for layer in moves.pop(tensor, ()):
            barred += _strings([*layer.operands, *layer.outputs])
    return found


def _strings(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype.hasobject]
