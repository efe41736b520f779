"""Recognises activations that exporters spell out: GELU, Swish and HardSwish.

Each is `outer(x, gate(inner(x)))`, where `inner` and `outer` are polynomials. Comparing the
polynomials, and not the layers, makes the order in which an exporter multiplies irrelevant.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from manylane.graph import Graph, Layer, Tensor, Unknown, scalar
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, rule

_Polynomial: TypeAlias = Mapping[str, float]
"""Coefficients by term: "gx" is the gate times x, "xxx" is x cubed, and "" is the constant."""

_ARITHMETIC = ("Add", "Div", "Mul")
_GATES = ("Clip", "Erf", "HardSigmoid", "Sigmoid", "Tanh")
_OUTER_DEPTH, _INNER_DEPTH = 3, 5
_TOLERANCE = 2.5e-4
"""Exporters round these constants, at worst to half precision."""

_HALF_GATED = {"x": 0.5, "gx": 0.5}
_TANH_SCALE = math.sqrt(2 / math.pi)


def recognise_activations(graph: Graph) -> bool:
    return graph.has(*_GATES) and Rules(_activation).rewrite(graph)


@rule(*_ARITHMETIC, is_approximate=True)
def _activation(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.output.dtype != np.float32:
        return None
    nearby = list(_ancestors(rewriter, layer.output, _OUTER_DEPTH))
    for gate in filter(None, (rewriter.private_producer(each, *_GATES) for each in nearby)):
        for x in _ancestors(rewriter, gate.operand(0), _INNER_DEPTH):
            if x not in nearby:
                continue
            try:
                inner = _polynomial(rewriter, gate.operand(0), {x: "x"}, _INNER_DEPTH)
                outer = _polynomial(rewriter, layer.output, {x: "x", gate.output: "g"})
            except Unknown:
                continue
            if x.shape == layer.output.shape and (y := _build(rewriter, x, gate, inner, outer)):
                return y
    return None


def _build(
    rewriter: Rewriter, x: Tensor, gate: Layer, inner: _Polynomial, outer: _Polynomial
) -> Tensor | None:
    def matches(expected_inner: _Polynomial, expected_outer: _Polynomial) -> bool:
        return _close(inner, expected_inner) and _close(outer, expected_outer)

    slope = inner.get("x", 1.0)
    match gate.op:
        case "Erf" if matches({"x": math.sqrt(0.5)}, _HALF_GATED):
            return rewriter.add("Gelu", x)
        case "Tanh" if matches({"x": _TANH_SCALE, "xxx": 0.044715 * _TANH_SCALE}, _HALF_GATED):
            return rewriter.add("Gelu", x, approximate="tanh")
        case "Sigmoid" if matches({"x": slope}, {"gx": 1}):
            return rewriter.add("Swish", x, alpha=slope)
        case "HardSigmoid" if matches({"x": 1}, {"gx": 1}):
            if _close(gate.attributes, {"alpha": 1 / 6, "beta": 0.5}):
                return rewriter.add("HardSwish", x)
        case "Clip" if matches({"x": 1, "": 3}, {"gx": 1 / 6}):
            if list(map(scalar, gate.inputs[1:])) == [0, 6]:
                return rewriter.add("HardSwish", x)
    return None


def _arithmetic(rewriter: Rewriter, tensor: Tensor) -> Layer | None:
    current = rewriter.current
    return current if tensor is current.output else rewriter.producer(tensor, *_ARITHMETIC)


def _ancestors(rewriter: Rewriter, tensor: Tensor, depth: int) -> Iterator[Tensor]:
    """`tensor`, and the variables that it is computed from by arithmetic."""
    if tensor.value is None:
        yield tensor
    if depth and (layer := _arithmetic(rewriter, tensor)):
        for operand in dict.fromkeys(layer.operands):
            yield from _ancestors(rewriter, operand, depth - 1)


def _polynomial(
    rewriter: Rewriter, tensor: Tensor, variables: Mapping[Tensor, str], depth: int = _OUTER_DEPTH
) -> _Polynomial:
    if tensor in variables:
        return {variables[tensor]: 1.0}
    if (number := scalar(tensor)) is not None:
        return {"": number}
    if not depth or not (layer := _arithmetic(rewriter, tensor)):
        raise Unknown
    left, right = (_polynomial(rewriter, each, variables, depth - 1) for each in layer.operands)
    if layer.op == "Add":
        return {term: left.get(term, 0) + right.get(term, 0) for term in {*left, *right}}
    if layer.op == "Div":
        if right.keys() != {""} or not right[""]:
            raise Unknown
        right = {"": 1 / right[""]}
    product: defaultdict[str, float] = defaultdict(float)
    for (a, first), (b, second) in itertools.product(left.items(), right.items()):
        product["".join(sorted(a + b))] += first * second
    return product


def _close(found: _Polynomial, expected: _Polynomial) -> bool:
    return found.keys() == expected.keys() and all(
        math.isclose(found[term], value, rel_tol=_TOLERANCE) for term, value in expected.items()
    )
