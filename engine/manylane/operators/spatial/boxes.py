"""Boxes in images: pooling over them, and suppressing those that overlap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import unknown
from manylane.operators.application import check_size
from manylane.operators.arguments import widen
from manylane.operators.checks import (
    expect_positive,
    expect_rank,
    expect_scalar,
    expect_shape,
    float_type,
)
from manylane.operators.definition import always, operator
from manylane.operators.elements import FLOATS, INTEGERS, REALS
from manylane.operators.traits import JUMPS, SAMPLERS


def _image(x: Array, index: int) -> Array:
    if not 0 <= index < len(x):
        raise ModelError(f"a region is in image {index}, and the batch has {len(x)}")
    return widen(x[index])


def _check_finite(coordinates: Array) -> None:
    if not np.isfinite(coordinates).all():
        raise ModelError("a region's coordinates are not finite")


def roi_align_shape(
    x: Tensor, boxes: Tensor, images: Tensor, *, output_height: int, output_width: int, **_: Any
) -> Shape:
    expect_positive(output_height=output_height, output_width=output_width)
    count = expect_rank(boxes, "rois", 2)[0]
    expect_shape(boxes, "rois", count, 4)
    expect_shape(images, "batch_indices", count)
    return count, expect_rank(x, "the input", 4)[1], output_height, output_width


def _bin_taps(
    start: float, extent: float, bins: int, samples: int, size: int
) -> tuple[Array, Array]:
    """The two neighbours of each sample of each bin, and their weights: [bins, 2 * samples]."""
    at = start + (np.arange(bins * samples) + 0.5) * extent / (bins * samples)
    near, at = (at >= -1) & (at <= size), at.clip(0, size - 1)
    below = np.floor(at)
    indices = np.stack([below, np.minimum(below + 1, size - 1)], 1).astype(np.int64)
    weights = np.stack([1 - (at - below), at - below], 1) * near[:, None]
    return indices.reshape(bins, -1), weights.reshape(bins, -1).astype(np.float32)


@operator(
    "RoiAlign",
    shape=roi_align_shape,
    dtype=float_type,
    takes=(FLOATS, FLOATS, INTEGERS),
    traits=(SAMPLERS,),
)
def roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    bins, centred = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    corners = (widen(boxes) * spatial_scale - 0.5 * centred)[:, ::-1]
    starts, extents = corners[:, 2:], corners[:, :2] - corners[:, 2:]
    _check_finite(extents)
    extents = extents if centred else np.maximum(extents, 1)
    y = np.zeros((len(boxes), x.shape[1], *bins), x.dtype)
    for region, index in enumerate(images.tolist()):
        samples = [sampling_ratio or math.ceil(e) for e in extents[region] / np.array(bins, "f4")]
        if min(samples) <= 0:
            continue
        if 0 in x.shape[2:]:
            raise ModelError(f"the input of shape {list(x.shape)} has no pixels to sample")
        check_size((*y.shape[1:], *samples), 4 * 8)
        (rows, row_weights), (columns, column_weights) = map(
            _bin_taps, starts[region], extents[region], bins, samples, x.shape[2:]
        )
        terms = _image(x, index)[:, rows[:, :, None, None], columns]
        terms *= np.multiply.outer(row_weights, column_weights)
        # ONNX's "max" is over the weighted neighbours, and not over the interpolated samples.
        y[region] = terms.max((2, 4)) if mode == "max" else terms.sum((2, 4)) / math.prod(samples)
    return y


def max_roi_pool_shape(x: Tensor, boxes: Tensor, *, pooled_shape: Sequence[int], **_: Any) -> Shape:
    if len(pooled_shape) != 2:
        raise ModelError(f"pooled_shape is {list(pooled_shape)}, and must be two numbers")
    height, width = pooled_shape
    expect_positive(height=height, width=width)
    count = expect_rank(boxes, "rois", 2)[0]
    expect_shape(boxes, "rois", count, 5)
    return count, expect_rank(x, "the input", 4)[1], height, width


def _bin_slices(first: int, last: int, bins: int) -> list[slice]:
    edges = np.arange(bins + 1, dtype=np.float32) * np.float32(max(last - first + 1, 1) / bins)
    return [
        slice(max(first + math.floor(start), 0), max(first + math.ceil(end), 0))
        for start, end in itertools.pairwise(edges)
    ]


@operator(
    "MaxRoiPool", shape=max_roi_pool_shape, dtype=float_type, takes=(FLOATS,), traits=(JUMPS,)
)
def max_roi_pool(
    x: Array, boxes: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    y = np.zeros((len(boxes), x.shape[1], *pooled_shape), x.dtype)
    for region, box in enumerate(widen(boxes)):
        _check_finite(box * spatial_scale)
        left, top, right, bottom = (int(v + math.copysign(0.5, v)) for v in box[1:] * spatial_scale)
        image = _image(x, int(box[0]))
        for (row, rows), (column, columns) in itertools.product(
            enumerate(_bin_slices(top, bottom, pooled_shape[0])),
            enumerate(_bin_slices(left, right, pooled_shape[1])),
        ):
            if (cell := image[:, rows, columns]).size:
                y[region, :, row, column] = cell.max((1, 2))
    return y


def suppress(low: Array, high: Array, candidates: Array, limit: int, overlap: float) -> list[int]:
    """Of `candidates`, best first, those whose IoU with each one kept is at most `overlap`."""
    areas = (high - low).prod(1)
    kept: list[int] = []
    while candidates.size and len(kept) < limit:
        best, rest = candidates[0], candidates[1:]
        kept.append(int(best))
        sides = np.minimum(high[rest], high[best]) - np.maximum(low[rest], low[best])
        shared = sides.clip(min=0).prod(1)
        candidates = rest[~(shared / (areas[rest] + areas[best] - shared) > overlap)]
    return kept


def suppression_shape(boxes: Tensor, scores: Tensor, *settings: Tensor | None, **_: Any) -> Shape:
    for setting in settings:
        expect_scalar(setting, "a limit or a threshold")
    if scores.shape is not None:
        batch, _classes, count = expect_rank(scores, "scores", 3)
        expect_shape(boxes, "boxes", batch, count, 4)
    return unknown(), 3


@operator("NonMaxSuppression", outline=suppression_shape, dtype=always(np.int64), takes=(REALS,))
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    limit = 0 if max_per_class is None else max_per_class.item()
    overlap = 0 if iou_threshold is None else iou_threshold.item()
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    eligible = (
        np.ones(scores.shape, bool)
        if score_threshold is None
        else scores > score_threshold.reshape(())
    )
    selected = []
    for image, label in np.argwhere(eligible.any(2)).tolist():
        candidates = np.flatnonzero(eligible[image, label])
        candidates = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = suppress(low[image], high[image], candidates, limit, overlap)
        selected += [(image, label, box) for box in kept]
    return np.array(selected, np.int64).reshape(-1, 3)
