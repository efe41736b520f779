"""Operators that read or write at computed positions."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from manylane.errors import UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates, zero_of
from manylane.graph import Array, DType, Tensor

_SEGMENT_REDUCTIONS = {
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_SUM": "add",
}


@translates("GATHER")
def gather(
    emit: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0
) -> Tensor:
    if batch_dims == 0:
        wide = indices if indices.dtype == np.int32 else emit.cast(indices)
        return emit.move("Gather", x, wide, axis=axis)
    rank, index_rank = emit.rank(x), emit.rank(indices)
    axis = normalize_axis_index(axis, rank)
    shared = range(normalize_axis_index(batch_dims + index_rank * (batch_dims < 0), axis + 1))
    between = range(len(shared), axis)
    if between:  # GatherND indexes the axis that follows the shared ones
        x = emit.transpose(x, *shared, axis, *between, *range(axis + 1, rank))
    column = emit("Unsqueeze", emit.cast(indices), [-1])
    result = emit.move("GatherND", x, column, batch_dims=len(shared))
    if not between:
        return result
    stop, end = index_rank + len(between), index_rank + rank - len(shared) - 1
    picked = range(len(shared), index_rank)
    return emit.transpose(result, *shared, *range(index_rank, stop), *picked, *range(stop, end))


@translates("GATHER_ND")
def gather_nd(emit: Emitter, x: Tensor, indices: Tensor) -> Tensor:
    return emit.move("GatherND", x, emit.cast(indices))


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(emit: Emitter, ids: Tensor, table: Tensor) -> Tensor:
    """A table with a scale per row is dequantized after the lookup, and never as a whole."""
    quantization = table.quantization
    if quantization is None or quantization.axis != 0:
        return emit.move("Gather", table, ids)
    scales = emit.raw("Gather", np.array(quantization.scale, np.float32), ids)
    zeros = emit.raw("Gather", np.array(quantization.zero_point, table.dtype), ids)
    return emit.raw("DequantizeLinear", emit.raw("Gather", table, ids), scales, zeros, axis=0)


@translates("ONE_HOT")
def one_hot(
    emit: Emitter, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0
) -> Tensor:
    """Unlike in ONNX, a negative index matches nothing."""
    rank = emit.rank(indices)
    axis = normalize_axis_index(axis, rank + 1)
    classes = emit.reshape(_count(emit, depth), -1, *[1] * (rank - axis))
    matches = emit("Equal", emit("Unsqueeze", emit.cast(indices), [axis]), classes)
    return emit.raw("Where", matches, emit.reshape(on), emit.reshape(off))


@translates("SCATTER_ND")
def scatter_nd(emit: Emitter, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = emit.raw("Expand", np.zeros((), updates.dtype), emit.cast(shape))
    return emit.raw("ScatterND", zeros, emit.cast(indices), updates, reduction="add")


@translates("SPARSE_TO_DENSE")
def sparse_to_dense(
    emit: Emitter, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor
) -> Tensor:
    rows = emit.cast(indices if emit.rank(indices) == 2 else emit.reshape(indices, -1, 1))
    background = emit.raw("Expand", emit.reshape(default), emit.cast(shape))
    return emit.raw("ScatterND", background, rows, emit.raw("Expand", values, emit.dim(rows, 0)))


@translates("SEGMENT_SUM")
def segment_sum(emit: Emitter, x: Tensor, ids: Tensor) -> Tensor:
    return _segments(emit, x, ids, emit("Add", emit("ReduceMax", ids), 1), "add")


@translates(*_SEGMENT_REDUCTIONS)
def unsorted_segment(emit: Emitter, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    return _segments(emit, x, ids, count, _SEGMENT_REDUCTIONS[emit.operation.kind])


def _segments(emit: Emitter, x: Tensor, ids: Tensor, count: Tensor, reduction: str) -> Tensor:
    """Rows with a negative id go to a spare last segment, which is then cut off."""
    count = emit.cast(emit.reshape(count, 1))
    shape = emit.vector(emit("Add", count, 1), emit.dims(x, emit.rank(ids)))
    start = emit.raw("Expand", _neutral(reduction, x.dtype), shape)
    rows = emit("Unsqueeze", emit("Max", emit.cast(ids), -1), [-1])
    return emit("Slice", emit.raw("ScatterND", start, rows, x, reduction=reduction), [0], count)


def _neutral(reduction: str, dtype: DType) -> Array:
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array({"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction], dtype)


@translates("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(emit: Emitter, x: Tensor, update: Tensor, start: Tensor) -> Tensor:
    """The start is moved as far as it must be for the update to fit."""
    room = emit("Sub", emit.dims(x), emit.dims(update))
    before = emit("Min", emit("Max", emit.cast(start), 0), room)
    pads = emit.vector(before, emit("Sub", room, before))
    inside = emit("Pad", emit("Expand", np.array(True), emit.dims(update)), pads)
    return emit.raw("Where", inside, emit.raw("Pad", update, pads), x)


@translates("MATRIX_DIAG")
def matrix_diag(emit: Emitter, diagonal: Tensor) -> Tensor:
    positions = _count(emit, emit.dim(diagonal, -1))
    mask = emit("Equal", emit.reshape(positions, -1, 1), positions)
    return emit.raw("Where", mask, emit.move("Unsqueeze", diagonal, [-1]), zero_of(diagonal))


@translates("MATRIX_SET_DIAG")
def matrix_set_diag(emit: Emitter, x: Tensor, diagonal: Tensor) -> Tensor:
    rows = emit.reshape(_count(emit, emit.dim(x, -2)), -1, 1)
    within = emit("Min", rows, emit("Sub", emit.dim(diagonal, -1), 1))
    mask = emit("Equal", rows, _count(emit, emit.dim(x, -1)))
    return emit.raw("Where", mask, emit.move("Gather", diagonal, within, axis=-1), x)


def _count(emit: Emitter, stop: Tensor) -> Tensor:
    return emit("Range", 0, emit.cast(emit.reshape(stop)), 1)


@translates("WHERE")
def where(emit: Emitter, condition: Tensor) -> Tensor:
    return emit.transpose(emit.raw("NonZero", condition), 1, 0)


@translates("UNIQUE")
def unique(emit: Emitter, x: Tensor) -> list[Tensor]:
    values, _, inverse = emit.several("Unique", 3, x, sorted=0)
    return [values, inverse]


@translates("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    emit: Emitter,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    threshold: Tensor,
    sigma: Tensor | None = None,
) -> list[Tensor]:
    """The indices, with V5 their scores, both padded to `limit`, and how many there are."""
    if sigma is not None and (sigma.value is None or sigma.value.any()):
        raise UnsupportedError("soft suppression")
    limit = emit.cast(emit.reshape(limit, 1))
    candidates = emit.reshape(boxes, 1, -1, 4), emit.reshape(scores, 1, 1, -1)
    # ONNX drops a box past the overlap, and TFLite at it: step to the float just below.
    overlap = emit("Mul", overlap, 1 - 2.0**-24)
    found = emit("NonMaxSuppression", *candidates, limit, overlap, threshold)
    kept = [emit("Gather", found, np.array(2), axis=1)]
    if sigma is not None:
        kept.append(emit("Gather", scores, kept[0]))
    count = emit.dim(found, 0)
    pads = emit.vector(0, emit("Sub", limit, count))
    return [*(emit("Pad", each, pads) for each in kept), emit.reshape(count)]
