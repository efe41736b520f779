"""Recognises reshapes and transposes that, taken together, only pick channels in another order.

ShuffleNet's channel shuffle is written so. As one Gather, it works in any layout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from manylane.graph import Array, Dim, Graph, Layer, Shape, Tensor, Unknown
from manylane.operators.traits import RESHAPES, SPATIAL
from manylane.optimizer.axes import axis_of, permutation
from manylane.optimizer.rewriter import Replacement, Rewriter, Rules, constant, rule

_MAX_STEPS = 5
_MAX_PLANES = 1 << 20
_TRIAL_BATCHES = (2, 13)
"""What an open batch size is tried with: rows that get mixed show at any size above 1."""


def recognise_channel_shuffles(graph: Graph) -> bool:
    return graph.has(SPATIAL) and Rules(_shuffle).rewrite(graph)


@rule(RESHAPES, "Gather")
def _shuffle(rewriter: Rewriter, layer: Layer) -> Replacement:
    if layer.output.rank < 3:
        return None
    chain, result = [layer], layer.output.dims
    while len(chain) < _MAX_STEPS:
        step = rewriter.producer(chain[0].operand(0), RESHAPES, "Transpose")
        if not step:
            return None
        chain.insert(0, step)
        x = step.operand(0)
        alike = x.rank == len(result) and (x.dims[0], x.dims[2:]) == (result[0], result[2:])
        if alike and any(each.op == "Transpose" for each in chain):
            return rewriter.add("Gather", x, constant(_channel_order(x, chain), np.int64), axis=1)
    return None


def _channel_order(x: Tensor, chain: Sequence[Layer]) -> Array:
    """Which channel of `x` each channel of the chain's output is, the same in every row."""
    batch, channels = x.dims[0], int(x.dims[1])
    orders = []
    for rows in (batch,) if isinstance(batch, int) else _TRIAL_BATCHES:
        if not 0 < rows * channels <= _MAX_PLANES:
            raise Unknown
        planes = np.arange(rows * channels).reshape(rows, channels)
        for layer in chain:
            outer = _outer_shape(layer.output.dims, math.prod(x.dims[2:]))
            planes = _follow(layer, planes, [_with_batch(dim, batch, rows) for dim in outer])
        orders += list(planes.reshape(rows, -1) - channels * np.arange(rows)[:, None])
    first = orders[0]
    if not all(np.array_equal(first, order) for order in orders):
        raise Unknown
    if not first.size or first.min() < 0 or first.max() >= channels:
        raise Unknown
    return first


def _follow(layer: Layer, planes: Array, shape: list[int]) -> Array:
    """Does to the numbers of whole planes what `layer` does to the planes."""
    if math.prod(shape) > _MAX_PLANES:
        raise Unknown
    if layer.op == "Transpose":
        order = permutation(layer)
        if order[planes.ndim :] != tuple(range(planes.ndim, len(order))):
            raise Unknown
        planes = planes.transpose(order[: planes.ndim])
    elif layer.op == "Gather":
        indices, axis = layer.operand(1).array, axis_of(layer)
        if axis >= planes.ndim or not ((indices >= 0) & (indices < planes.shape[axis])).all():
            raise Unknown
        planes = np.asarray(planes.take(indices, axis))
    if planes.size != math.prod(shape):
        raise Unknown
    return planes.reshape(shape)


def _outer_shape(shape: Shape, plane: Dim) -> Shape:
    """`shape` without the trailing axes that make up one plane."""
    for split in range(len(shape), -1, -1):
        if math.prod(shape[split:]) == plane:
            return shape[:split]
    raise Unknown


def _with_batch(dim: Dim, batch: Dim, rows: int) -> int:
    """The size of a dimension that is a number, or a multiple of the batch size."""
    return dim if isinstance(dim, int) else int(dim // batch) * rows
