"""Operators that read or write at computed positions."""

from __future__ import annotations

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.formats.tflite.products import signed
from manylane.graph import Array, DType, Tensor
from manylane.operators.arguments import is_float, normalize_axis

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
        return emit.move("Gather", x, emit.natural(indices, "index"), axis=axis)
    rank, index_rank = emit.rank(x), emit.rank(indices)
    axis = normalize_axis(axis, rank)
    if not -index_rank <= batch_dims <= index_rank:
        raise ModelError(f"batch_dims is {batch_dims}, for indices of rank {index_rank}")
    shared = range(normalize_axis(batch_dims + index_rank * (batch_dims < 0), axis + 1))
    between = range(len(shared), axis)
    if between:  # GatherND indexes the axis that follows the shared ones
        x = emit.transpose(x, *shared, axis, *between, *range(axis + 1, rank))
    column = emit("Unsqueeze", _indices(emit, indices), [-1])
    result = emit.move("GatherND", x, column, batch_dims=len(shared))
    if not between:
        return result
    stop, end = index_rank + len(between), index_rank + rank - len(shared) - 1
    picked = range(len(shared), index_rank)
    return emit.transpose(result, *shared, *range(index_rank, stop), *picked, *range(stop, end))


@translates("GATHER_ND")
def gather_nd(emit: Emitter, x: Tensor, indices: Tensor) -> Tensor:
    return emit.move("GatherND", x, _indices(emit, indices))


def _indices(emit: Emitter, indices: Tensor) -> Tensor:
    return emit.cast(emit.natural(indices, "index"))


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(emit: Emitter, ids: Tensor, table: Tensor) -> Tensor:
    """A table with a scale per row is dequantized after the lookup, and never as a whole."""
    ids, quantization, to = emit.natural(ids, "index"), table.quantization, emit.outputs[0].dtype
    if quantization is None or not is_float(to):
        return emit.move("Gather", table, ids)
    rows = emit.move("Gather", signed(emit, table), ids)
    if quantization.axis == 0:
        scales = emit.raw("Gather", np.array(quantization.scale, np.float32), ids)
        rows = emit.raw("DequantizeLinear", rows, scales, axis=0)
    elif quantization.axis is not None:
        raise UnsupportedError("a table with a scale for each column")
    return emit.cast(emit.real(rows), to)


@translates("ONE_HOT")
def one_hot(
    emit: Emitter, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0
) -> Tensor:
    """Unlike in ONNX, a negative index matches nothing."""
    rank = emit.rank(indices)
    axis = normalize_axis(axis, rank + 1)
    classes = emit.reshape(_count(emit, depth), -1, *[1] * (rank - axis))
    matches = emit("Equal", emit("Unsqueeze", emit.cast(indices), [axis]), classes)
    return emit.raw("Where", matches, emit.reshape(on), emit.reshape(off))


@translates("SCATTER_ND")
def scatter_nd(emit: Emitter, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = emit.raw("Expand", np.zeros((), updates.dtype), emit.cast(shape))
    return emit.raw("ScatterND", zeros, _indices(emit, indices), updates, reduction="add")


@translates("SPARSE_TO_DENSE")
def sparse_to_dense(
    emit: Emitter, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor
) -> Tensor:
    rows = _indices(emit, indices if emit.rank(indices) == 2 else emit.reshape(indices, -1, 1))
    background = emit.raw("Expand", emit.reshape(default), emit.cast(shape))
    return emit.raw("ScatterND", background, rows, emit.raw("Expand", values, emit.dim(rows, 0)))


@translates("SEGMENT_SUM")
def segment_sum(emit: Emitter, x: Tensor, ids: Tensor) -> Tensor:
    ids = _indices(emit, ids)
    count = emit("Add", emit("Max", emit("ReduceMax", ids), -1), 1)
    return _scatter_rows(emit, x, ids, count, "add")


@translates(*_SEGMENT_REDUCTIONS)
def unsorted_segment(emit: Emitter, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """Rows with a negative id go to a spare last segment, which is then cut off."""
    count, ids = emit.cast(emit.reshape(count)), emit.cast(ids)
    spare = emit("Add", count, 1)
    # An id that is too large must not fall into the spare segment.
    rows = emit("Where", emit("Equal", ids, count), spare, emit("Max", ids, -1))
    result = _scatter_rows(emit, x, rows, spare, _SEGMENT_REDUCTIONS[emit.operation.kind])
    return emit("Slice", result, [0], emit.reshape(count, 1))


def _scatter_rows(emit: Emitter, x: Tensor, ids: Tensor, count: Tensor, reduction: str) -> Tensor:
    shape = emit.vector(emit.reshape(count, 1), emit.dims(x, emit.rank(ids)))
    start = emit.raw("Expand", _neutral(reduction, x.dtype), shape)
    return emit.raw("ScatterND", start, emit("Unsqueeze", ids, [-1]), x, reduction=reduction)


def _neutral(reduction: str, dtype: DType) -> Array:
    if dtype.kind not in "fiu":
        raise ModelError(f"its input is {dtype}")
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
    zero = np.zeros((), diagonal.dtype)  # whatever the zero point
    return emit.raw("Where", mask, emit.move("Unsqueeze", diagonal, [-1]), zero)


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
    if sigma is not None and not np.all(emit.settled(sigma).value == 0):
        raise UnsupportedError("soft suppression")
    limit = emit.cast(emit.reshape(limit, 1))
    candidates = emit.reshape(boxes, 1, -1, 4), emit.reshape(scores, 1, 1, -1)
    # ONNX drops a box past the overlap, and TFLite at it: step to the float just below.
    overlap = emit("Mul", overlap, 1 - 2.0**-24)
    most = emit("Where", emit("Greater", overlap, 0), limit, emit("Min", limit, 1))
    found = emit("NonMaxSuppression", *candidates, most, overlap, threshold)
    kept = [emit("Gather", found, np.array(2), axis=1)]
    if sigma is not None:
        kept.append(emit("Gather", scores, kept[0]))
    count = emit.dim(found, 0)
    pads = emit.vector(0, emit("Sub", limit, count))
    return [*(emit("Pad", each, pads) for each in kept), emit.reshape(count)]
