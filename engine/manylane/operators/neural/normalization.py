"""Normalizations, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from manylane.graph import Array, DType, Shape, Tensor
from manylane.operators.arguments import (
    along,
    channels_first,
    normalize_axis,
    restore_channels,
    split_channels,
    widen,
)
from manylane.operators.checks import (
    along_axes_shape,
    divide_evenly,
    expect_positive,
    expect_shape,
    expect_stretches,
    float_type,
    shared_float_type,
)
from manylane.operators.definition import operator
from manylane.operators.elements import FLOAT32, FLOATS
from manylane.operators.traits import ALONG_AXIS, JUMPS, ROW_BY_ROW, SPATIAL


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    """Unlike NumPy's mean, this one does not warn of an empty axis."""
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = _mean(x, axes)
    return mean, _mean(np.square(x - mean), axes)


def _stashed(x: Array, stash_type: DType) -> Array:
    """`x` in the precision that its statistics are computed in, and never in a lower one."""
    return x.astype(np.float64) if stash_type == np.float64 else widen(x)


def _trailing(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(axis % x.ndim, x.ndim))


def batch_norm_shapes(x: Tensor, *vectors: Tensor, training_mode: int, **_: Any) -> list[Shape]:
    channels = x.dims[1] if x.rank > 1 else 1
    for vector, what in zip(vectors, ("scale", "bias", "mean", "variance"), strict=True):
        expect_shape(vector, f"the {what}", channels)
    return [x.dims, (channels,), (channels,)] if training_mode else [x.dims]


def batch_norm_types(x: Tensor, *vectors: Tensor, **_: Any) -> list[DTypeLike]:
    return [float_type(x), float_type(vectors[2]), float_type(vectors[3])]


@operator("BatchNormalization", shape=batch_norm_shapes, dtype=batch_norm_types, takes=(FLOATS,))
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    wide, running = widen(x), []
    gain, shift, centre, spread = (
        along(widen(vector), 1, x.ndim) for vector in (scale, bias, mean, variance)
    )
    if training_mode:
        centre, spread = _moments(wide, (0, *range(2, x.ndim)))
        running = [
            (widen(old) * momentum + new.ravel() * (1 - momentum)).astype(old.dtype)
            for old, new in ((mean, centre), (variance, spread))
        ]
    y = (wide - centre) / np.sqrt(spread + epsilon) * gain + shift
    return y.astype(x.dtype, copy=False), *running


def layer_norm_shapes(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, **_: Any
) -> list[Shape]:
    axis = normalize_axis(axis, x.rank)
    expect_stretches(scale, "the scale", x.dims)
    expect_stretches(bias, "the bias", x.dims)
    reduced = x.dims[:axis] + (1,) * (x.rank - axis)
    return [x.dims, reduced, reduced]


def layer_norm_types(*inputs: Any, stash_type: DType, **_: Any) -> list[DTypeLike]:
    return [shared_float_type(*inputs), stash_type, stash_type]


@operator("LayerNormalization", shape=layer_norm_shapes, dtype=layer_norm_types)
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
) -> tuple[Array, Array, Array]:
    wide = _stashed(x, stash_type)
    mean, variance = _moments(wide, _trailing(x, axis))
    deviation = np.sqrt(variance + epsilon)
    y = (wide - mean) / deviation * widen(scale)
    if bias is not None:
        y += widen(bias)
    return (
        y.astype(x.dtype, copy=False),
        mean.astype(stash_type),
        (1 / deviation).astype(stash_type),
    )


@operator(
    "RMSNormalization",
    shape=lambda x, scale, **attributes: layer_norm_shapes(x, scale, **attributes)[0],
    dtype=lambda x, scale, **_: float_type(scale),
    takes=(FLOATS,),
)
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> Array:
    wide = _stashed(x, stash_type)
    y = wide / np.sqrt(_mean(np.square(wide), _trailing(x, axis)) + epsilon) * widen(scale)
    return y.astype(scale.dtype, copy=False)


def group_norm_shape(
    x: Tensor, scale: Tensor, bias: Tensor, *, channels_last: bool, num_groups: int = 1, **_: Any
) -> Shape:
    channels = split_channels(x.dims, channels_last)[1]
    divide_evenly(channels, num_groups, "the channels")
    expect_shape(scale, "the scale", channels)
    expect_shape(bias, "the bias", channels)
    return x.dims


@operator("GroupNormalization", shape=group_norm_shape, dtype=shared_float_type, traits=(SPATIAL,))
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
    channels_last: bool = False,
) -> Array:
    image = _stashed(channels_first(x, channels_last), stash_type)
    groups = image.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    mean, variance = _moments(groups, (2,))
    y = ((groups - mean) / np.sqrt(variance + epsilon)).reshape(image.shape)
    y = y * along(widen(scale), 1, x.ndim) + along(widen(bias), 1, x.ndim)
    return restore_channels(y, x, channels_last)


@operator(
    "InstanceNormalization", shape=group_norm_shape, dtype=shared_float_type, traits=(SPATIAL,)
)
def instance_norm(
    x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5, channels_last: bool = False
) -> Array:
    groups = max(scale.size, 1)
    return group_norm(
        x, scale, bias, num_groups=groups, epsilon=epsilon, channels_last=channels_last
    )


@operator("LpNormalization", shape=along_axes_shape, dtype=float_type, traits=(ALONG_AXIS,))
def lp_norm(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    wide = widen(x)
    norm = (np.abs(wide) ** p).sum(axis, keepdims=True) ** (1 / p)
    return np.where(norm == 0, 0, wide / norm).astype(x.dtype)


@operator("MeanVarianceNormalization", shape=along_axes_shape, dtype=float_type)
def mean_variance_norm(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    wide = widen(x)
    mean, variance = _moments(wide, tuple(axes or range(x.ndim)))
    return ((wide - mean) / (np.sqrt(variance) + epsilon)).astype(x.dtype)


def lrn_shape(x: Tensor, *, size: int, **_: Any) -> Shape:
    expect_positive(size=size)
    split_channels(x.dims, False)
    return x.dims


@operator("LRN", shape=lrn_shape, dtype=float_type, traits=(ROW_BY_ROW,))
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    wide = widen(x)
    squares = np.square(wide)
    total = squares.copy()
    for distance in range(1, min(size // 2 + 1, x.shape[1])):
        total[:, :-distance] += squares[:, distance:]
        if distance <= (size - 1) // 2:
            total[:, distance:] += squares[:, :-distance]
    return (wide / (bias + alpha / size * total) ** beta).astype(x.dtype)


def _below_maximum(x: Array, axis: int) -> Array:
    wide = widen(x)
    return wide - wide.max(axis, keepdims=True, initial=-np.inf)


@operator("Softmax", shape=along_axes_shape, dtype=float_type, traits=(ALONG_AXIS,))
def softmax(x: Array, *, axis: int = -1) -> Array:
    powers = np.exp(_below_maximum(x, axis))
    powers /= powers.sum(axis, keepdims=True)
    return powers.astype(x.dtype, copy=False)


@operator("LogSoftmax", shape=along_axes_shape, dtype=float_type, traits=(ALONG_AXIS,))
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = _below_maximum(x, axis)
    # The maximum's term is exactly 1. Leaving it out keeps log-probabilities near 0 accurate.
    top = shifted == 0
    rest = np.where(top, 0, np.exp(shifted)).sum(axis, keepdims=True)
    rest += top.sum(axis, keepdims=True) - 1
    return (shifted - np.log1p(rest)).astype(x.dtype, copy=False)


@operator("Hardmax", shape=along_axes_shape, dtype=float_type, traits=(ALONG_AXIS, JUMPS))
def hardmax(x: Array, *, axis: int = -1) -> Array:
    y = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(y, widen(x).argmax(axis, keepdims=True), 1, axis)
    return y
