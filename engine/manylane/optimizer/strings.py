"""Numbering a graph's strings as they come in, so that kernels can move them and look them up."""

from __future__ import annotations

import itertools
from collections import defaultdict

import numpy as np

from manylane.graph import Graph, Layer, Tensor
from manylane.operators import make_layer
from manylane.operators.traits import MOVES


def intern_strings(graph: Graph) -> None:
    """Inputs whose strings are only moved and looked up go through one Intern, the first layer."""
    numbered = _only_looked_up(graph)
    inputs = [tensor for tensor in graph.inputs if tensor in numbered]
    if not inputs:
        return
    lookups = [x for x in graph.layers if x.op == "Lookup" and x.operand(0) in numbered]
    keys = [layer.attributes["keys"].tolist() for layer in lookups]
    numbers = {word: at for at, word in enumerate(dict.fromkeys(itertools.chain(*keys)))}
    for layer, own in zip(lookups, keys, strict=True):
        layer.attributes = layer.attributes | {"keys": np.array([*map(numbers.get, own)], np.int32)}
    words, names = np.array([*numbers], object), [f"{each.name}/numbers" for each in inputs]
    intern = make_layer("Intern", inputs, {"words": words}, outputs=names, name="intern")
    for tensor in numbered.difference(inputs):
        tensor.dtype = intern.output.dtype
    replacements = dict(zip(inputs, intern.outputs, strict=True))
    for layer in graph.layers:
        layer.substitute(replacements)
    graph.layers.insert(0, intern)


def _only_looked_up(graph: Graph) -> set[Tensor]:
    """The tensors of strings that come from inputs and end in lookups, by nothing but moves."""
    found = {x for x in graph.inputs if x.kind == "tensor" and x.dtype.hasobject}
    if not found:
        return found
    barred, moves = list(graph.outputs), defaultdict[Tensor, list[Layer]](list)
    for layer in graph.layers:
        strings = _strings(layer.operands)
        if strings and layer.op in MOVES and found.issuperset(strings):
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
