"""Writing elements by index."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.graph.dims import differ
from manylane.operators.arguments import normalize_axis, region, widen, with_dim
from manylane.operators.checks import expect_integers, expect_rank, expect_shape, same_type
from manylane.operators.definition import operator
from manylane.operators.elements import ANYTHING, INTEGERS
from manylane.operators.movement.gathering import (
    element_positions,
    gather_elements_shape,
    gather_nd_shape,
    tuple_positions,
)

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "mean": np.add,
}


def scatter_type(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str, **_: Any) -> DType:
    if reduction != "none" and x.dtype.hasobject:
        raise ModelError(f"strings cannot be combined by {reduction!r}")
    expect_integers(indices)
    return same_type(x, updates)


def _scatter(x: Array, positions: tuple[Array, ...], updates: Array, reduction: Reduction) -> Array:
    if reduction == "none":
        result = x.copy()
        result[region(positions)] = updates
        return result
    result = widen(x).copy()
    _COMBINE[reduction].at(result, positions, widen(updates))
    if reduction == "mean":
        counts = np.ones(x.shape, np.int64)
        np.add.at(counts, positions, 1)
        result = result / counts if result.dtype.kind not in "iu" else _quotient(result, counts)
    return result.astype(x.dtype, copy=False)


def _quotient(totals: Array, counts: Array) -> Array:
    return totals // counts.astype(np.uint64 if totals.dtype.kind == "u" else np.int64)


def scatter_elements_shape(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, **_: Any
) -> Shape:
    expect_shape(updates, "the updates", *gather_elements_shape(x, indices, axis=axis))
    return x.dims


@operator("ScatterElements", shape=scatter_elements_shape, dtype=scatter_type)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    return _scatter(x, element_positions(x, indices, axis), updates, reduction)


def scatter_nd_shape(x: Tensor, indices: Tensor, updates: Tensor, **_: Any) -> Shape:
    expect_shape(updates, "the updates", *gather_nd_shape(x, indices))
    return x.dims


@operator("ScatterND", shape=scatter_nd_shape, dtype=scatter_type)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    return _scatter(x[None], tuple_positions(x, indices), updates, reduction)[0, ...]


def tensor_scatter_shape(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, **_: Any
) -> Shape:
    axis = normalize_axis(axis, cache.rank)
    if axis == 0:
        raise ModelError("the axis cannot be the batch's")
    length = expect_rank(update, "the update", cache.rank)[axis]
    expect_shape(update, "the update", *with_dim(cache.dims, axis, length))
    if starts is not None:
        expect_shape(starts, "the write indices", *cache.dims[:1])
    return cache.dims


def tensor_scatter_type(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, **_: Any
) -> DType:
    expect_integers(starts)
    return same_type(cache, update)


@operator("TensorScatter", shape=tensor_scatter_shape, dtype=tensor_scatter_type)
def tensor_scatter(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    result, capacity = cache.copy(), cache.shape[axis]
    starts = np.zeros(len(cache), np.int64) if starts is None else starts.astype(np.int64)
    places = starts[:, None] + np.arange(update.shape[axis])
    if mode == "circular":
        places %= capacity
    if (outside := places[(places < 0) | (places >= capacity)]).size:
        raise ModelError(f"index {outside[0]} is out of range [0, {capacity - 1}]")
    np.moveaxis(result, axis, 1)[np.arange(len(cache))[:, None], places] = np.moveaxis(
        update, axis, 1
    )
    return result


def reverse_sequence_shape(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Shape:
    if x.rank < 2 or batch_axis == time_axis:
        raise ModelError(f"shape {list(x.dims)} must have a batch axis and another for time")
    if lengths.rank != 1 or differ(lengths.size, x.dims[batch_axis]):
        raise ModelError(f"lengths of shape {list(lengths.dims)} do not fit shape {list(x.dims)}")
    return x.dims


@operator("ReverseSequence", shape=reverse_sequence_shape, takes=(ANYTHING, INTEGERS))
def reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Array:
    steps, batches = np.indices((x.shape[time_axis], x.shape[batch_axis]), sparse=True)
    if (outside := lengths[(lengths < 0) | (lengths > len(steps))]).size:
        raise ModelError(f"length {outside[0]} is out of range [0, {len(steps)}]")
    sources = np.where(steps < lengths, lengths.astype(np.int64) - 1 - steps, steps)
    return x.swapaxes(0, time_axis)[sources, batches].swapaxes(0, time_axis)
