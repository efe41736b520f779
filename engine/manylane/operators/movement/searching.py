"""Operators that pick elements by their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.graph.dims import unknown
from manylane.operators.arguments import normalize_axis, scalar, widen, with_dim
from manylane.operators.checks import data_then_integers, expect_rank
from manylane.operators.definition import always, operator
from manylane.operators.elements import ANYTHING, INTEGERS, ORDERED
from manylane.operators.traits import ALONG_AXIS

INT64 = np.dtype(np.int64)


def top_k_shapes(x: Tensor, k: Tensor, *, axis: int = -1, **_: Any) -> list[Shape]:
    axis, count = normalize_axis(axis, x.rank), scalar(k)
    if any(isinstance(n, int) and n < 0 for n in (count, x.dims[axis] - count)):
        raise ModelError(f"k is {count}, and axis {axis} has length {x.dims[axis]}")
    return [with_dim(x.dims, axis, count)] * 2


def top_k_types(x: Tensor, k: Tensor, **_: Any) -> list[DType]:
    return [data_then_integers(x, k), INT64]


@operator(
    "TopK",
    shape=top_k_shapes,
    dtype=top_k_types,
    shaped_by=(1,),
    takes=(ORDERED, INTEGERS),
    traits=(ALONG_AXIS,),
)
def top_k(
    x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """Among equal values the lower index comes first. NaN counts as the largest."""
    rows = np.moveaxis(widen(x), axis, -1)
    if largest:
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], stable=True)[..., ::-1]
    else:
        order = np.argsort(rows, stable=True)
    indices = np.moveaxis(order[..., : k.item()], -1, axis)
    return np.take_along_axis(x, indices, axis), indices


@operator("NonZero", outline=lambda x: (max(x.rank, 1), unknown()), dtype=always(INT64))
def non_zero(x: Array) -> Array:
    return np.array(np.nonzero(np.atleast_1d(x)), INT64)


def _picked_shape(x: Tensor, *, axis: int | None, **_: Any) -> Shape:
    return (
        (unknown(),) if axis is None else with_dim(x.dims, normalize_axis(axis, x.rank), unknown())
    )


def compress_outline(x: Tensor, condition: Tensor, *, axis: int | None) -> Shape:
    if condition.shape is not None:
        expect_rank(condition, "the condition", 1)
    return _picked_shape(x, axis=axis)


@operator("Compress", outline=compress_outline, takes=(ANYTHING, ORDERED))
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition[(length := x.size if axis is None else x.shape[axis]) :].any():
        raise ModelError(f"the condition picks an element past the {length} that there are")
    return np.compress(condition, x, axis)


def unique_outline(x: Tensor, **attributes: Any) -> list[Shape]:
    return [_picked_shape(x, **attributes), (unknown(),), (unknown(),), (unknown(),)]


@operator("Unique", outline=unique_outline, dtype=lambda x, **_: [x.dtype, INT64, INT64, INT64])
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    # Ranks order as the values do, and unlike strings or NaN they can be compared as rows.
    ranks = np.unique_inverse(widen(x)).inverse_indices
    _, firsts, inverse, counts = np.unique(ranks, True, True, True, axis=axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    firsts = firsts[order]
    return x.take(firsts, axis), firsts, np.argsort(order)[inverse.ravel()], counts[order]
