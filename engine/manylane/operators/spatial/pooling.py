"""Pools over sliding windows and over whole images."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.arguments import (
    channels_first,
    join_channels,
    restore_channels,
    split_channels,
    widen,
)
from manylane.operators.checks import expect_positive, expect_shape, float_type
from manylane.operators.definition import operator
from manylane.operators.elements import INTEGERS, ORDERED
from manylane.operators.spatial.windows import (
    AutoPad,
    Ints,
    Window,
    taps,
    transposed_window,
    window,
)
from manylane.operators.traits import ROW_BY_ROW, SPATIAL, WINDOWED


def sliding(
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> None:
    """The attributes that all pools have."""


def pool_window(spatial: Shape, **attributes: Any) -> Window:
    """The geometry of a pool, from its attributes."""
    names = ("kernel_shape", "auto_pad", "ceil_mode", "dilations", "pads", "strides")
    return window(spatial, **{name: attributes[name] for name in names})


def pool_shape(x: Tensor, *, channels_last: bool, p: int = 1, **attributes: Any) -> Shape:
    expect_positive(p=p)
    batch, channels, spatial = split_channels(x.dims, channels_last)
    return join_channels(batch, channels, pool_window(spatial, **attributes).output, channels_last)


def max_pool_shapes(x: Tensor, *, channels_last: bool, **attributes: Any) -> list[Shape]:
    shape = pool_shape(x, channels_last=channels_last, **attributes)
    batch, channels, spatial = split_channels(shape, channels_last)
    return [shape, (batch, channels, *spatial)]


def max_pool_types(x: Tensor, **_: Any) -> list[DTypeLike]:
    return [x.dtype if x.dtype.kind in "iu" else float_type(x), np.int64]


@operator(
    "MaxPool", shape=max_pool_shapes, dtype=max_pool_types, traits=(SPATIAL, WINDOWED), like=sliding
)
def max_pool(
    x: Array,
    *,
    storage_order: Literal[0, 1] = 0,
    channels_last: bool = False,
    output_count: int = 1,
    **attributes: Any,
) -> tuple[Array, ...]:
    image = widen(channels_first(x, channels_last))
    geometry = pool_window(image.shape[2:], **attributes)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    y = _reduce_windows(np.maximum, image, geometry, lowest)
    indices = [_find_maxima(image, y, geometry, storage_order)] if output_count > 1 else []
    return restore_channels(y, x, channels_last), *indices


@operator(
    "AveragePool", shape=pool_shape, dtype=float_type, traits=(SPATIAL, WINDOWED), like=sliding
)
def average_pool(
    x: Array, *, count_include_pad: int = 0, channels_last: bool = False, **attributes: Any
) -> Array:
    image = widen(channels_first(x, channels_last))
    geometry = pool_window(image.shape[2:], **attributes)
    counts = functools.reduce(
        np.multiply.outer, tap_counts(geometry, image.shape[2:], bool(count_include_pad))
    )
    y = _reduce_windows(np.add, image, geometry, 0) / np.maximum(counts, 1).astype(image.dtype)
    return restore_channels(y, x, channels_last)


@operator("LpPool", shape=pool_shape, dtype=float_type, traits=(SPATIAL, WINDOWED), like=sliding)
def lp_pool(x: Array, *, p: int = 2, channels_last: bool = False, **attributes: Any) -> Array:
    image = widen(channels_first(x, channels_last))
    geometry = pool_window(image.shape[2:], **attributes)
    y = _reduce_windows(np.add, np.abs(image) ** p, geometry, 0) ** (1 / p)
    return restore_channels(y, x, channels_last)


def tap_counts(geometry: Window, spatial: tuple[int, ...], include_padding: bool) -> list[Array]:
    """For each axis, how many taps of each position count towards an average."""
    counts = []
    for size, kernel, stride, dilation, before, after, count in zip(
        spatial, *geometry, strict=True
    ):
        low, high = (-before, size + after) if include_padding else (0, size)
        starts = np.arange(count) * stride - before
        first, end = (np.clip(-((starts - edge) // dilation), 0, kernel) for edge in (low, high))
        counts.append(end - first)
    return counts


def _reduce_windows(combine: np.ufunc, image: Array, geometry: Window, initial: float) -> Array:
    y = np.full((*image.shape[:2], *geometry.output), initial, image.dtype)
    for _, positions, pixels in taps(geometry, geometry.output, image.shape[2:]):
        combine(y[positions], image[pixels], out=y[positions])
    return y


def _find_maxima(image: Array, maxima: Array, geometry: Window, storage_order: int) -> Array:
    """The flat index of the first pixel of each window that holds its maximum."""
    spatial = image.shape[2:]
    flat: Array = np.arange(image.size, dtype=np.int64)
    if storage_order:
        flat = flat.reshape(*image.shape[:2], *spatial[::-1])
        flat = flat.transpose(0, 1, *range(image.ndim - 1, 1, -1))
    flat = flat.reshape(image.shape)
    indices = np.full(maxima.shape, -1, np.int64)
    for _, positions, pixels in taps(geometry, geometry.output, spatial):
        holds = (image[pixels] == maxima[positions]) | np.isnan(image[pixels])
        np.copyto(indices[positions], flat[pixels], where=holds & (indices[positions] < 0))
    return indices


def global_pool_shape(x: Tensor, *, channels_last: bool = False, p: int = 1) -> Shape:
    expect_positive(p=p)
    batch, channels, spatial = split_channels(x.dims, channels_last)
    return join_channels(batch, channels, (1,) * len(spatial), channels_last)


def _spatial_axes(x: Array, channels_last: bool) -> tuple[int, ...]:
    return tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))


@operator("GlobalAveragePool", shape=global_pool_shape, dtype=float_type, traits=(SPATIAL,))
def global_average_pool(x: Array, *, channels_last: bool = False) -> Array:
    axes = _spatial_axes(x, channels_last)
    count = math.prod(x.shape[axis] for axis in axes)
    return (widen(x).sum(axes, keepdims=True) / count).astype(x.dtype)


@operator("GlobalMaxPool", shape=global_pool_shape, dtype=float_type, traits=(SPATIAL,))
def global_max_pool(x: Array, *, channels_last: bool = False) -> Array:
    axes = _spatial_axes(x, channels_last)
    return widen(x).max(axes, keepdims=True, initial=-np.inf).astype(x.dtype)


@operator("GlobalLpPool", shape=global_pool_shape, dtype=float_type, traits=(ROW_BY_ROW,))
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    total = (np.abs(widen(x)) ** p).sum(_spatial_axes(x, False), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)


def max_unpool_shape(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Shape,
    **attributes: Any,
) -> Shape:
    expect_shape(indices, "the indices", *x.dims)
    expect_shape(output_shape, "the output shape", x.rank)
    geometry = transposed_window(x.dims[2:], kernel_shape, **attributes)
    return (*x.dims[:2], *geometry.output) if output_shape is None else tuple(output_shape.ints())


@operator("MaxUnpool", shape=max_unpool_shape, shaped_by=(2,), takes=(ORDERED, INTEGERS))
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Shape,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    geometry = transposed_window(x.shape[2:], kernel_shape, strides=strides, pads=pads)
    shape = (*x.shape[:2], *geometry.output) if output_shape is None else output_shape.tolist()
    y = np.zeros(shape, x.dtype)
    if indices.size and not 0 <= indices.min() <= indices.max() < y.size:
        raise ModelError(f"an index is outside the output of shape {list(y.shape)}")
    y.put(indices.astype(np.int64), x)
    return y
