"""A product whose columns are split afterwards becomes a product for each part.

Nothing is copied then, and each part can take in its own activation or gate.
"""

from __future__ import annotations

import itertools

from manylane.graph import Graph, Layer
from manylane.optimizer.axes import axis_of
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, constant, rule

_FEWEST_COLUMNS = 64
"""Narrower parts would leave much of a register tile idle."""


def divide_products(graph: Graph) -> bool:
    return graph.has("Split") and Rules(_split_of_product).rewrite(graph)


@rule("Split")
def _split_of_product(rewriter: Rewriter, split: Layer) -> Replacement:
    whole = split.operand(0)
    add = rewriter.private_producer(whole, "Add")
    product = rewriter.private_producer(add.operand(0) if add else whole, "MatMul")
    if not product or axis_of(split) != whole.rank - 1:
        return None
    weights, bias = product.operand(1), add and add.operand(1)
    widths = [n for y in split.outputs if isinstance(n := y.dims[-1], int) and n >= _FEWEST_COLUMNS]
    if weights.value is None or weights.rank != 2 or len(widths) < len(split.outputs):
        return None
    if bias and (bias.value is None or bias.dims != weights.dims[1:]):
        return None
    parts = []
    for start, end in itertools.pairwise(itertools.accumulate(widths, initial=0)):
        columns = constant(weights.array[:, start:end], name=weights.name)
        (part,) = rewriter.copy(product, [product.operand(0), columns])
        if add and bias:
            (part,) = rewriter.copy(add, [part, constant(bias.array[start:end], name=bias.name)])
        parts.append(part)
    return parts
