"""Finds the floats whose last bit matters, since an operator that jumps comes after them.

49 / 49 is 1, whereas 49 * (1 / 49) is just below it, and Floor makes that a whole unit. A model can
count on such a result only if it is free of noise. A sum over trained weights is not: it depends on
the order of its terms, which every engine chooses differently. So whatever comes from one is
*noisy*, may be rewritten freely, and shields all that is before it.
"""

from __future__ import annotations

import numpy as np

from manylane.derivations import derivation
from manylane.graph import Array, Graph, Layer, Tensor, expanded, subgraphs
from manylane.operators.arguments import is_float
from manylane.operators.traits import (
    DECODERS,
    JUMPS,
    MIXING,
    PRODUCTS,
    QUANTIZERS,
    SAMPLERS,
    SHAPE_READERS,
)

_TRAINED_VALUES = 16
_GLANCE, _SAMPLE = 64, 4096


def mark_exact(graph: Graph) -> None:
    """Sets `exact` on the outputs of all layers, those in subgraphs too."""
    exact = {y for y in graph.outputs if y.exact}  # The graph may be a part of another.
    _trace(graph, exact, _noisy(graph, set()))
    for each in graph.walk():
        for layer in each.layers:
            for tensor in layer.outputs:
                tensor.exact = tensor in exact


def has_jumps(graph: Graph) -> bool:
    """Whether `mark_exact` has anything to find. No pass adds a jump."""
    layers = (layer for each in graph.walk() for layer in expanded(each.layers))
    return any(y.exact for y in graph.outputs) or any(x.op in SAMPLERS or _jumps(x) for x in layers)


def _trace(graph: Graph, exact: set[Tensor], noisy: set[Tensor]) -> None:
    """Adds to `exact` what the graph's jumps depend on, and what its members already there do."""
    for layer in reversed(expanded(graph.layers)):
        if layer.op not in SHAPE_READERS:
            needed = _trace_into(layer, exact, noisy) if subgraphs(layer) else _needs(layer, exact)
            exact.update(x for x in needed if _holds_floats(x) and x not in noisy)


def _needs(layer: Layer, exact: set[Tensor]) -> list[Tensor]:
    if _jumps(layer) or not exact.isdisjoint(layer.outputs):
        return layer.operands
    return layer.operands[1:] if layer.op in SAMPLERS else []


def _trace_into(layer: Layer, exact: set[Tensor], noisy: set[Tensor]) -> list[Tensor]:
    """Which value goes where is not followed: if one of them matters, all do."""
    matters = False
    for body in subgraphs(layer).values():
        results = [y for y in body.outputs if _holds_floats(y) and y not in noisy]
        if not exact.isdisjoint(layer.outputs):
            exact.update(results)
        _trace(body, exact, noisy)
        matters |= not exact.isdisjoint(body.inputs)
        if matters and layer.op != "If" and not exact.issuperset(results):
            exact.update(results)  # They are the next round's inputs.
            _trace(body, exact, noisy)
    # A loop that makes no round hands its inputs on.
    return layer.operands if matters or not exact.isdisjoint(layer.outputs) else []


def _jumps(layer: Layer) -> bool:
    """Any way from floats to integers, booleans or the coarsest floats is a jump."""
    for y in layer.outputs:
        if y.dtype.itemsize == 1 or not is_float(y.dtype):
            return layer.op in JUMPS or any(map(_holds_floats, layer.operands))
    return layer.op in JUMPS


def _noisy(graph: Graph, noisy: set[Tensor]) -> set[Tensor]:
    for layer in expanded(graph.layers):
        bodies = subgraphs(layer)
        for body in bodies.values():
            count = layer.attributes.get("captures", 0)
            captured = zip(body.inputs[::-1], layer.operands[::-1][:count], strict=False)
            noisy.update(inner for inner, outer in captured if outer in noisy)
            _noisy(body, noisy)
        if not bodies and _gives_noise(layer, noisy):
            noisy.update(layer.outputs)
    return noisy


def _gives_noise(layer: Layer, noisy: set[Tensor]) -> bool:
    if layer.is_a(QUANTIZERS, DECODERS, "DynamicQuantizeLinear"):
        return (x := layer.operand(0)) in noisy or (x.value is not None and _is_trained(x.value))
    if layer.op in SHAPE_READERS or _jumps(layer):
        return False
    weights = [x.value for x in layer.operands[:2] if x.value is not None]
    if weights and layer.op in PRODUCTS:
        return any(map(_is_trained, weights))
    if layer.op == "Gather" and (table := layer.operand(0).value) is not None:
        return table.ndim > 1 and _is_trained(table)
    data = [x for x in layer.operands if x in noisy or (x.value is None and _holds_floats(x))]
    return bool(data) and (any if layer.op in MIXING else all)(x in noisy for x in data)


@derivation
def _is_trained(weights: Array) -> bool:
    """Filters that people write have few different values, or only round ones."""
    step = weights.size // _SAMPLE | 1
    # A glance is enough for most.
    return _is_varied(weights.flat[: step * _GLANCE : step]) or _is_varied(weights.flat[::step])


def _is_varied(sample: Array) -> bool:
    if sample.itemsize == 1:  # Quantized. Four bits have only 16 values to choose from.
        return len(set(sample.tobytes())) >= _TRAINED_VALUES // 2
    if not is_float(sample.dtype):
        return False
    scaled = sample.astype(np.float64) * 256
    return len(set(scaled[np.abs(scaled - np.rint(scaled)) > 0].tolist())) >= _TRAINED_VALUES


def _holds_floats(tensor: Tensor) -> bool:
    return is_float(tensor.dtype)
