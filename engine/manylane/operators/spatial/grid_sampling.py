"""Sampling images at computed coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.arguments import widen
from manylane.operators.checks import (
    divide_evenly,
    expect_rank,
    expect_shape,
    float_type,
    shared_float_type,
)
from manylane.operators.definition import operator
from manylane.operators.elements import FLOATS, INTEGERS, ORDERED
from manylane.operators.spatial.convolution import apply_filters, conv_shape
from manylane.operators.spatial.resize import cubic_weight
from manylane.operators.spatial.windows import Ints, window
from manylane.operators.traits import SAMPLERS

Tap = tuple[Array, Array]
"""Along one axis, a whole coordinate and its weight, each [batch, points]."""


def _taps(at: Array, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(np.rint(at), np.ones_like(at))]
    below = np.floor(at)
    if mode == "linear":
        return [(below, 1 - (at - below)), (below + 1, at - below)]
    return [(below + step, cubic_weight(abs(below + step - at), -0.75)) for step in range(-1, 3)]


def _sample(image: Array, per_axis: Sequence[Sequence[Tap]]) -> Array:
    """[batch, channels, points]: weighted sums of pixels, which are zero outside the image."""
    batch, channels, *spatial = image.shape
    area = math.prod(spatial)
    # One more pixel, a zero, stands for all that are outside.
    pixels = np.zeros((batch, area + 1, channels), image.dtype)
    pixels[:, :area] = image.reshape(batch, channels, area).swapaxes(1, 2)
    y = np.zeros((*per_axis[0][0][0].shape, channels), image.dtype)
    for corner in itertools.product(*per_axis):
        flat: Any = 0
        inside: Any = True
        weight: Any = 1
        for (index, share), size in zip(corner, spatial, strict=True):
            inside &= (index >= 0) & (index < size)
            flat, weight = flat * size + index.astype(np.int64), weight * share
        found = pixels[np.arange(batch)[:, None], np.where(inside, flat, area)]
        y += found * np.where(inside, weight, 0)[..., None]
    return y.swapaxes(1, 2)


def _bring_inside(at: Array, size: int, padding_mode: str, align_corners: int) -> Array:
    if padding_mode == "zeros":
        return at
    edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        at = edge + span - abs((at - edge) % (2 * span) - span)
    return at.clip(0, size - 1)


def grid_sample_shape(x: Tensor, grid: Tensor, **_: Any) -> Shape:
    if x.rank < 3:
        raise ModelError(f"the input of shape {list(x.dims)} has no spatial axes")
    points = expect_rank(grid, "the grid", x.rank)[1:-1]
    expect_shape(grid, "the grid", x.dims[0], *points, x.rank - 2)
    return (*x.dims[:2], *points)


@operator("GridSample", shape=grid_sample_shape, takes=(ORDERED, FLOATS), traits=(SAMPLERS,))
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    points = grid.shape[1:-1]
    coordinates = widen(grid).reshape(len(x), math.prod(points), x.ndim - 2)
    per_axis = []
    for axis, size in enumerate(x.shape[2:]):
        unit = coordinates[..., -1 - axis] + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        padding = size, padding_mode, align_corners
        if mode == "cubic":
            per_axis.append([(_bring_inside(i, *padding), share) for i, share in _taps(at, mode)])
        else:
            per_axis.append(_taps(_bring_inside(at, *padding), mode))
    y = _sample(x.astype(np.float64) if x.dtype.kind in "biu" else widen(x), per_axis)
    return np.ascontiguousarray(y, x.dtype).reshape(*x.shape[:2], *points)


def affine_grid_shape(theta: Tensor, size: Tensor, **_: Any) -> Shape:
    if expect_rank(size, "the size", 1)[0] < 3:
        raise ModelError(f"the size has {size.dims[0]} elements, and so no spatial axes")
    batch, _channels, *spatial = size.ints()
    expect_shape(theta, "theta", batch, len(spatial), len(spatial) + 1)
    return (batch, *spatial, len(spatial))


@operator(
    "AffineGrid",
    shape=affine_grid_shape,
    dtype=float_type,
    shaped_by=(1,),
    takes=(FLOATS, INTEGERS),
)
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    centres = [
        np.linspace(-1, 1, count) if align_corners else (2 * np.arange(count) + 1) / count - 1
        for count in size.tolist()[2:]
    ]
    axes = np.meshgrid(*centres, indexing="ij")
    points = np.stack([*axes[::-1], np.ones_like(axes[0])], axis=-1)
    return np.einsum("...j,nij->n...i", points, widen(theta)).astype(theta.dtype)


def deform_conv_shape(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int,
    **attributes: Any,
) -> Shape:
    batch, filters, *positions = conv_shape(x, weights, bias, **attributes)
    divide_evenly(x.dims[1], offset_group, "the input channels")
    moved = offset_group * math.prod(map(int, weights.dims[2:]))
    expect_shape(offsets, "the offset", batch, moved * len(positions), *positions)
    expect_shape(mask, "the mask", batch, moved, *positions)
    return (batch, filters, *positions)


@operator("DeformConv", shape=deform_conv_shape, dtype=shared_float_type)
def deform_conv(
    x: Array,
    weights: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    batch, channels, *spatial = x.shape
    geometry = window(
        x.shape[2:], weights.shape[2:], strides=strides, dilations=dilations, pads=pads
    )
    rank, images = len(spatial), batch * offset_group
    tap_count, count = math.prod(geometry.kernel), math.prod(geometry.output)
    shifts = widen(offsets).reshape(images, tap_count, rank, count)
    taps = np.indices(geometry.kernel).reshape(rank, tap_count, 1)
    positions = np.indices(geometry.output).reshape(rank, 1, count)
    per_axis = []
    for axis in range(rank):
        regular = positions[axis] * geometry.strides[axis] + taps[axis] * geometry.dilations[axis]
        at = regular - geometry.before[axis] + shifts[:, :, axis]
        per_axis.append(_taps(at.reshape(images, tap_count * count), "linear"))
    columns = _sample(widen(x).reshape(images, channels // offset_group, *spatial), per_axis)
    if mask is not None:
        columns = columns * widen(mask).reshape(images, 1, tap_count * count)
    columns = columns.reshape(batch, channels, tap_count, *geometry.output)
    return apply_filters(columns, weights, bias, group).astype(x.dtype, copy=False)
