"""Reading elements by index."""

from __future__ import annotations

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import differ
from manylane.operators.arguments import checked_indices, normalize_axis, region, with_dim
from manylane.operators.checks import data_then_integers
from manylane.operators.definition import operator
from manylane.operators.traits import MOVES


def gather_shape(x: Tensor, indices: Tensor, *, axis: int = 0) -> Shape:
    return with_dim(x.dims, normalize_axis(axis, x.rank), *indices.dims)


@operator("Gather", shape=gather_shape, dtype=data_then_integers, traits=(MOVES,))
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    # The ellipsis keeps a single element of an object array an array.
    return x[region([*[slice(None)] * axis, checked_indices(indices, x.shape[axis])])]


def gather_elements_shape(x: Tensor, indices: Tensor, *, axis: int = 0) -> Shape:
    axis = normalize_axis(axis, x.rank)
    spare = [size - count for size, count in zip(x.dims, indices.dims, strict=False)]
    too_long = any(isinstance(n, int) and n < 0 for n in spare[:axis] + spare[axis + 1 :])
    if too_long or x.rank != indices.rank:
        raise _misfit(x, indices)
    return indices.dims


def element_positions(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The index of `x` that GatherElements reads and ScatterElements writes."""
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = checked_indices(indices, x.shape[axis])
    return tuple(positions)


@operator("GatherElements", shape=gather_elements_shape, dtype=data_then_integers)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[element_positions(x, indices, axis)]


def gather_nd_shape(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Shape:
    if not 0 <= batch_dims < indices.rank:
        raise ModelError(f"batch_dims is {batch_dims}, and the indices have rank {indices.rank}")
    indexed = batch_dims + int(indices.dims[-1])
    if indexed > x.rank or any(map(differ, x.dims[:batch_dims], indices.dims)):
        raise _misfit(x, indices)
    return indices.dims[:-1] + x.dims[indexed:]


def tuple_positions(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """The index of `x[None]` that GatherND reads and ScatterND writes.

    The added axis gives the result its leading dimensions even when the tuples are empty.
    """
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = map(
        checked_indices, map(np.asarray, np.moveaxis(indices, -1, 0)), x.shape[batch_dims:]
    )
    return (np.zeros(indices.shape[:-1], np.int64), *batches, *columns)


@operator("GatherND", shape=gather_nd_shape, dtype=data_then_integers)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return x[None][region(tuple_positions(x, indices, batch_dims))]


def _misfit(x: Tensor, indices: Tensor) -> ModelError:
    return ModelError(f"indices of shape {list(indices.dims)} do not fit shape {list(x.dims)}")
