"""A product with one-hot columns only picks rows of its weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from manylane.graph import Graph, Layer, Tensor
from manylane.operators.traits import RESHAPES
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, constant, rule

_DEEPEST = 8


class _Columns(NamedTuple):
    """Some columns of a matrix. If they are one-hot, `hot` has each row's column, or -1."""

    tensor: Tensor
    hot: Tensor | None = None


def gather_one_hot_rows(graph: Graph) -> bool:
    return graph.has("Lookup") and Rules(_product).rewrite(graph)


@rule("MatMul")
def _product(rewriter: Rewriter, layer: Layer) -> Replacement:
    """The rows that are picked take the place of their columns, and the identity that of their
    weights. So they are still joined to the other columns, which checks that the rows agree."""
    x, weights = layer.operand(0), layer.operand(1).value
    if weights is None or weights.ndim != 2 or x.rank != 2 or x.dtype != np.float32:
        return None
    parts, outputs = _parts(rewriter, x, _DEEPEST), weights.shape[1]
    widths = [int(part.tensor.dims[-1]) for part in parts]
    gains = [bool(part.hot) and n > outputs for part, n in zip(parts, widths, strict=True)]
    if not any(gains) or not all(widths) or not outputs or not np.isfinite(weights).all():
        return None
    columns, rows, start = [], [], 0
    for (tensor, hot), width, is_picked in zip(parts, widths, gains, strict=True):
        own, start = weights[start : start + width], start + width
        if is_picked:
            table = np.concatenate([own, np.zeros((1, outputs), np.float32)])
            tensor, own = rewriter("Gather", constant(table), hot), np.eye(outputs, dtype="f4")
        columns.append(rewriter("Flatten", tensor, axis=tensor.rank - 1))
        rows.append(own)
    return rewriter.copy(
        layer, [rewriter("Concat", *columns, axis=1), constant(np.concatenate(rows))]
    )


def _parts(rewriter: Rewriter, x: Tensor, depth: int) -> list[_Columns]:
    """What is side by side along the last axis. All other axes count as rows."""
    layer = rewriter.private_producer(x) if depth else None
    if layer and layer.op == "Concat" and layer.attributes["axis"] in (-1, x.rank - 1):
        if all(each.dims[1:-1] == x.dims[1:-1] for each in layer.operands):
            return [part for each in layer.operands for part in _parts(rewriter, each, depth - 1)]
    elif layer and layer.op in RESHAPES and layer.operand(0).dims[-1:] == x.dims[-1:]:
        if _keeps_rows(layer):
            return _parts(rewriter, layer.operand(0), depth - 1)
    elif layer and layer.op == "Cast":
        return [_Columns(x, _hot_column(rewriter, layer.operand(0)))]
    return [_Columns(x)]


def _keeps_rows(reshape: Layer) -> bool:
    """Whether it can take any number of rows, so that no check goes with it."""
    if reshape.op != "Reshape":
        return reshape.op != "Squeeze"
    return reshape.operand(1).ints()[:-1] == [-1]


def _hot_column(rewriter: Rewriter, mask: Tensor) -> Tensor | None:
    """As OneHotEncoder is expanded."""
    equal = rewriter.producer(mask, "Equal")
    reshape = rewriter.feeder(equal, RESHAPES)
    lookup = rewriter.feeder(reshape, "Lookup")
    if not (equal and reshape and lookup) or reshape.output.dims != (*lookup.output.dims, 1):
        return None
    columns, values = equal.operand(1).value, lookup.attributes["values"]
    if columns is None or values.dtype != np.int32 or columns.ndim != 1:
        return None
    is_within = values.min() >= -1 and values.max() < len(columns)
    return lookup.output if is_within and (columns == np.arange(len(columns))).all() else None
