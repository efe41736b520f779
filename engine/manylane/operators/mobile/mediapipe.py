"""MediaPipe's custom TFLite operators. Images are [batch, height, width, channels]."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.checks import expect_positive, expect_rank, expect_shape, shared_float_type
from manylane.operators.definition import operator
from manylane.operators.spatial.windows import AutoPad, taps, window


def argmax_pool_shapes(x: Tensor, *, kernel_shape: Sequence[int], **sliding: Any) -> list[Shape]:
    batch, *image, channels = expect_rank(x, "the input", 4)
    return [(batch, *window(tuple(image), kernel_shape, **sliding).output, channels)] * 2


@operator("tflite.MaxPoolWithArgmax", shape=argmax_pool_shapes, dtype=shared_float_type)
def max_pool_with_argmax(
    x: Array, *, kernel_shape: Sequence[int], strides: Sequence[int], auto_pad: AutoPad
) -> tuple[Array, Array]:
    """The maxima, and each one's place in its window, row by row, as a float."""
    geometry = window(x.shape[1:3], kernel_shape, strides=strides, auto_pad=auto_pad)
    planes = np.moveaxis(x, 3, 1)
    best = np.full((*planes.shape[:2], *geometry.output), np.finfo(x.dtype).min)
    places = np.zeros_like(best)
    for place, positions, pixels in taps(geometry, geometry.output, x.shape[1:3]):
        better = planes[pixels] > best[positions]
        np.copyto(best[positions], planes[pixels], where=better)
        np.copyto(places[positions], place, where=better)
    places += 0.1  # MediaPipe's guard against truncating to the place before
    return np.moveaxis(best, 1, 3), np.moveaxis(places, 1, 3)


def unpool_shape(x: Tensor, places: Tensor, *, kernel_shape: Sequence[int]) -> Shape:
    batch, height, width, channels = expect_rank(x, "the input", 4)
    expect_shape(places, "the indices", *x.dims)
    if len(kernel_shape) != 2:
        raise ModelError(f"its window is {list(kernel_shape)}, and must have two dimensions")
    rows, columns = kernel_shape
    expect_positive(rows=rows, columns=columns)
    return (batch, height * rows, width * columns, channels)


@operator("tflite.MaxUnpool", shape=unpool_shape, dtype=shared_float_type)
def max_unpool(x: Array, places: Array, *, kernel_shape: Sequence[int]) -> Array:
    """Each element becomes a window of zeros, with the element at its place."""
    (batch, height, width, channels), (rows, columns) = x.shape, kernel_shape
    numbers = np.arange(rows * columns).reshape(rows, 1, columns, 1)
    chosen = np.trunc(places)[:, :, None, :, None] == numbers
    windows = np.where(chosen, x[:, :, None, :, None], 0)
    return windows.reshape(batch, height * rows, width * columns, channels)


def crop_matrix_shape(
    landmarks: Tensor,
    *,
    subset_idxs: Sequence[int],
    left_rotation_idx: int,
    right_rotation_idx: int,
    output_height: int,
    output_width: int,
    **_: Any,
) -> Shape:
    count = expect_rank(landmarks, "the landmarks", 3)[1]
    expect_shape(landmarks, "the landmarks", 1, count, 3)
    expect_positive(output_height=output_height, output_width=output_width, subset=len(subset_idxs))
    for index in (*subset_idxs, left_rotation_idx, right_rotation_idx):
        if not 0 <= index < count:
            raise ModelError(f"it refers to landmark {index} of {count}")
    return (1, 4, 4)


@operator("tflite.LandmarksToTransformMatrix", shape=crop_matrix_shape, dtype=shared_float_type)
def crop_matrix(
    landmarks: Array,
    *,
    subset_idxs: Sequence[int],
    left_rotation_idx: int,
    right_rotation_idx: int,
    output_height: int,
    output_width: int,
    target_rotation_radians: float = 0.0,
    scale_x: float = 1.0,
    scale_y: float = 1.0,
) -> Array:
    """The map from a crop's pixels to the image's, for a tilted box around some landmarks."""
    points = landmarks[0, :, :2].astype(np.float64)
    run, rise = points[right_rotation_idx] - points[left_rotation_idx]
    tilt = np.arctan2(rise, run) - target_rotation_radians
    turn = np.array([[np.cos(tilt), -np.sin(tilt)], [np.sin(tilt), np.cos(tilt)]])
    upright = points[list(subset_idxs)] @ turn
    low, high = upright.min(axis=0), upright.max(axis=0)
    extent = (high - low) * (scale_x, scale_y)
    matrix = np.eye(4, dtype=landmarks.dtype)
    matrix[:2, :2] = turn * (extent / (output_width, output_height))
    matrix[:2, 3] = turn @ (low + high - extent) / 2
    return matrix[None]


def crop_shape(x: Tensor, matrix: Tensor, *, output_height: int, output_width: int) -> Shape:
    _, height, width, channels = expect_rank(x, "the input", 4)
    expect_shape(x, "the input", 1, height, width, channels)
    expect_shape(matrix, "the matrix", 1, 4, 4)
    expect_positive(output_height=output_height, output_width=output_width)
    return (1, output_height, output_width, channels)


@operator("tflite.TransformTensorBilinear", shape=crop_shape, dtype=shared_float_type)
def crop(x: Array, matrix: Array, *, output_height: int, output_width: int) -> Array:
    """Samples where `matrix` takes each pixel's centre. Beyond the outermost centres it gives 0."""
    rows, columns = np.indices((output_height, output_width)) + 0.5
    at_x, at_y = (a * columns + b * rows + shift - 0.5 for a, b, _, shift in matrix[0, :2])
    height, width = x.shape[1:3]
    inside = (at_x >= 0) & (at_x <= width - 1) & (at_y >= 0) & (at_y <= height - 1)
    at_x, at_y = at_x[inside], at_y[inside]
    result = np.zeros((1, output_height, output_width, x.shape[3]), x.dtype)
    for row, column in itertools.product(
        *((np.floor(at), np.floor(at) + 1) for at in (at_y, at_x))
    ):
        share = (1 - np.abs(at_y - row)) * (1 - np.abs(at_x - column))
        corner = x[
            0, np.minimum(row, height - 1).astype(int), np.minimum(column, width - 1).astype(int)
        ]
        result[0, inside] += share[:, None] * corner
    return result
