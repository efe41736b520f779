"""The last stage of TFLite's SSD detectors: decoding boxes and suppressing overlapping ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.checks import expect_positive, expect_rank, expect_shape, shared_float_type
from manylane.operators.definition import operator
from manylane.operators.spatial.boxes import suppress


def detection_shapes(
    encodings: Tensor,
    scores: Tensor,
    anchors: Tensor,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    detections_per_class: int,
    num_classes: int,
    nms_iou_threshold: float,
    **_: Any,
) -> list[Shape]:
    expect_positive(
        max_detections=max_detections,
        max_classes_per_detection=max_classes_per_detection,
        detections_per_class=detections_per_class,
        num_classes=num_classes,
    )
    if not 0 < nms_iou_threshold <= 1:
        raise ModelError(f"nms_iou_threshold is {nms_iou_threshold}, and must be in (0, 1]")
    count, coordinates = expect_rank(encodings, "the boxes", 3)[1:]
    columns = expect_rank(scores, "the scores", 3)[2]
    expect_shape(encodings, "the boxes", 1, count, coordinates)
    expect_shape(scores, "the scores", 1, count, columns)
    expect_shape(anchors, "the anchors", count, 4)
    if coordinates < 4 or columns - num_classes not in (0, 1):
        raise ModelError(f"it has {coordinates} coordinates and {columns} scores for each box")
    rows = max_detections * max_classes_per_detection
    return [(1, rows, 4), (1, rows), (1, rows), (1,)]


@operator("tflite.DetectionPostProcess", shape=detection_shapes, dtype=shared_float_type)
def detection_postprocess(
    encodings: Array,
    scores: Array,
    anchors: Array,
    *,
    max_detections: int,
    max_classes_per_detection: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: int = 0,
) -> tuple[Array, Array, Array, Array]:
    """Boxes, classes and scores, best first and padded with zeros, and the number of boxes.

    Regular suppression is class by class. Otherwise a box competes with its best class's score,
    and has a row for each of its best `max_classes_per_detection` classes.
    """
    scales = np.array([y_scale, x_scale, h_scale, w_scale], np.float32)
    corners = _decode(encodings[0, :, :4] / scales.astype(np.float64), anchors)
    table = scores[0, :, -num_classes:]  # without the background's column

    def survivors(column: Array, limit: int) -> Array:
        return _suppress(corners, column, limit, nms_score_threshold, nms_iou_threshold)

    if use_regular_nms:
        kept = [survivors(column, detections_per_class) for column in table.T]
        boxes = np.concatenate(kept)
        classes = np.repeat(np.arange(num_classes), [len(each) for each in kept])
        best = np.argsort(-table[boxes, classes], kind="stable")[:max_detections]
        boxes, classes, rows = boxes[best], classes[best], np.arange(len(best))
        count = len(best)
    else:
        boxes = survivors(table.max(axis=1), max_detections)[:, None]
        classes = np.argsort(-table[boxes[:, 0]], kind="stable")[:, :max_classes_per_detection]
        count = len(boxes)
        rows = max_classes_per_detection * np.arange(count)[:, None] + np.arange(
            np.size(classes, 1)
        )
    found = np.zeros((1, max_detections * max_classes_per_detection, 6), encodings.dtype)
    found[0, rows, :4] = corners[boxes]
    found[0, rows, 4], found[0, rows, 5] = classes, table[boxes, classes]
    return found[..., :4], found[..., 4], found[..., 5], np.array([count], encodings.dtype)


def _decode(offsets: Array, anchors: Array) -> Array:
    """From centres and sizes, relative to the anchors', to (top, left, bottom, right)."""
    centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(anchors.dtype)
    halves = (np.exp(offsets[:, 2:]) * anchors[:, 2:] / 2).astype(anchors.dtype)
    return np.hstack([centres - halves, centres + halves])


def _suppress(corners: Array, scores: Array, limit: int, least: float, overlap: float) -> Array:
    """Up to `limit` of the boxes that score `least` or more, best first."""
    left = np.flatnonzero(scores >= least)
    left = left[np.argsort(-scores[left], kind="stable")]
    return np.array(suppress(corners[:, :2], corners[:, 2:], left, limit, overlap), np.int64)
