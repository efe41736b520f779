"""Resize: each axis in turn becomes weighted sums of a few of its source elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, DType, Shape, Tensor
from manylane.graph.dims import unknown
from manylane.limits import MAX_RESIZE_TAPS
from manylane.operators.arguments import normalize_axes, require_family, whole, widen
from manylane.operators.definition import operator
from manylane.operators.elements import (
    ANYTHING,
    BOOLEANS,
    INTEGERS,
    NUMBERS,
    REALS,
)
from manylane.operators.operands import along


class Sampling(NamedTuple):
    """Along `axis`, y[i] is the sum over taps t of weights[i, t] * x[indices[i, t]].

    Every index is in range. There is one tap for "nearest", two for "linear" and four for "cubic",
    and more with antialiasing. Where `outside[i]`, y[i] is the extrapolation value instead.
    """

    axis: int
    indices: Array
    weights: Array
    outside: Array


class _Stretch(NamedTuple):
    """An axis of `size` becomes `length` long. Its scale is `above / below`, to stay exact."""

    axis: int
    size: Any
    length: Any
    above: Any
    below: Any


def samplings(
    shape: tuple[int, ...],
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    **attributes: Any,
) -> list[Sampling]:
    """How each axis that changes is sampled, given all of a Resize layer's attributes."""
    stretches = _stretches(
        shape, scales, [] if sizes is None else sizes.ravel().tolist(), **attributes
    )
    transformation = attributes["coordinate_transformation_mode"]
    crops = transformation == "tf_crop_and_resize"
    bounds = [[0.0, 1.0]] * len(stretches)
    if crops and roi is not None and roi.size:
        if roi.size != 2 * len(stretches) or not np.isfinite(widen(roi)).all():
            raise ModelError(f"roi must be {2 * len(stretches)} finite numbers, two for each axis")
        bounds = widen(roi).reshape(2, len(stretches)).T.tolist()
    found = []
    for stretch, (start, end) in zip(stretches, bounds, strict=True):
        if stretch.above == stretch.below and (start, end) == (0, 1):
            continue
        _check_taps(stretch, **attributes)
        source = _source_coordinates(stretch, transformation, start, end)
        indices, weights = _taps(source, stretch, **attributes)
        indices = np.clip(indices, 0, stretch.size - 1).astype(np.int64)
        outside = crops & ~((source >= 0) & (source <= stretch.size - 1))
        indices[outside] = 0
        found.append(Sampling(stretch.axis, indices, weights, outside))
    return found


def resize_shape(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **attributes: Any,
) -> Shape:
    factors = None if scales is None or scales.size == 0 else scales.array
    lengths = [] if sizes is None or sizes.size == 0 else sizes.ints()
    shape = list(x.dims)
    for stretch in _stretches(x.dims, factors, lengths, **attributes):
        if stretch.size == 0 and isinstance(stretch.length, int) and stretch.length:
            raise ModelError(f"axis {stretch.axis} is empty, and cannot be enlarged")
        shape[stretch.axis] = stretch.length
    return tuple(shape)


def resize_type(x: Tensor, *_: Tensor | None, **attributes: Any) -> DType:
    if attributes["mode"] != "nearest" or "tf_crop_and_resize" in attributes.values():
        require_family(x.dtype, NUMBERS | BOOLEANS, "its input")
    return x.dtype


@operator(
    "Resize",
    shape=resize_shape,
    dtype=resize_type,
    shaped_by=(2, 3),
    takes=(ANYTHING, REALS, REALS, INTEGERS),
)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Array:
    plan = samplings(x.shape, **locals())
    if mode == "nearest":
        y = x
        for sampling in plan:
            y = y.take(sampling.indices[:, 0], sampling.axis)
    else:
        y = x.astype(np.float64) if x.dtype.kind in "iu" else widen(x)
        for sampling in plan:
            y = _interpolate(y, sampling)
        if x.dtype.kind in "iu":
            y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    for sampling in plan:
        if sampling.outside.any():
            y = np.where(along(sampling.outside, sampling.axis, x.ndim), extrapolation_value, y)
    return y.astype(x.dtype, copy=False)


def cubic_weight(distance: Array, a: float) -> Array:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _interpolate(x: Array, sampling: Sampling) -> Array:
    terms = (
        x.take(indices, sampling.axis) * along(weights, sampling.axis, x.ndim)
        for indices, weights in zip(
            sampling.indices.T, sampling.weights.T.astype(x.dtype), strict=True
        )
    )
    return sum(terms, next(terms))


def _stretches(
    shape: Shape,
    scales: Array | None,
    sizes: list[Dim],
    *,
    axes: Sequence[int] | None,
    keep_aspect_ratio_policy: str,
    **_: Any,
) -> list[_Stretch]:
    chosen = list(normalize_axes(axes or range(len(shape)), len(shape)))
    factors = [] if scales is None else scales.ravel().tolist()
    if bool(factors) == bool(sizes) or len(factors or sizes) != len(chosen):
        raise ModelError(f"it needs either scales or sizes, one for each of the axes {chosen}")
    if factors:
        return [
            _Stretch(axis, shape[axis], _scaled(shape[axis], factor), factor, 1)
            for axis, factor in zip(chosen, factors, strict=True)
        ]
    stretches = [
        _Stretch(axis, shape[axis], length, length, shape[axis])
        for axis, length in zip(chosen, sizes, strict=True)
    ]
    if keep_aspect_ratio_policy == "stretch":
        return stretches
    if any(each.size == 0 for each in stretches):
        raise ModelError(f"shape {list(shape)} is empty, and has no aspect ratio to keep")
    pick = min if keep_aspect_ratio_policy == "not_larger" else max
    *_rest, above, below = pick(stretches, key=lambda each: int(each.above) / int(each.below))
    return [
        _Stretch(axis, size, (2 * size * above + below) // (2 * below), above, below)
        for axis, size, *_rest in stretches
    ]


def _scaled(size: Dim, factor: float) -> Dim:
    if not 0 < factor < math.inf:
        raise ModelError(f"scale {factor} is not a positive number")
    above, below = factor.as_integer_ratio()
    if below <= 256:
        return size * above // below
    # In float32, as exporters reckon: 10 * 0.7 is 7, although that float32 is less than 0.7.
    return (
        whole(np.float32(size * factor).item(), "a length") if isinstance(size, int) else unknown()
    )


def _source_coordinates(stretch: _Stretch, mode: str, start: float, end: float) -> Array:
    _, size, length, above, below = stretch
    index = np.arange(length, dtype=np.float64)
    if not length:
        return index
    if mode in ("align_corners", "tf_crop_and_resize"):
        if length == 1:
            return index + (0 if mode == "align_corners" else (start + end) * (size - 1) / 2)
        return start * (size - 1) + index * (end - start) * (size - 1) / (length - 1)
    if mode == "asymmetric":
        return index * below / above
    centres = (index + 0.5) * below / above
    if mode == "tf_half_pixel_for_nn":
        return centres
    if mode == "pytorch_half_pixel" and length == 1:
        return index
    if mode == "half_pixel_symmetric":
        centres += size / 2 * (1 - length * below / (size * above))
    return centres - 0.5


def _reach(stretch: _Stretch, mode: str, antialias: int) -> tuple[float, int]:
    """How much antialiasing flattens the filter, and the taps that it then has on each side."""
    squeeze = min(stretch.above / stretch.below, 1) if antialias and stretch.length else 1
    return squeeze, math.ceil((1 if mode == "linear" else 2) / squeeze)


def _check_taps(stretch: _Stretch, *, mode: str, antialias: int, **_: Any) -> None:
    taps = stretch.length * (1 if mode == "nearest" else 2 * _reach(stretch, mode, antialias)[1])
    if taps > MAX_RESIZE_TAPS:
        raise ModelError(
            f"axis {stretch.axis} needs {taps:,} taps, and the limit is {MAX_RESIZE_TAPS:,}"
        )


def _taps(
    source: Array,
    stretch: _Stretch,
    *,
    mode: str,
    nearest_mode: str,
    antialias: int,
    cubic_coeff_a: float,
    exclude_outside: int,
    **_: Any,
) -> tuple[Array, Array]:
    source = source[:, None]
    if mode == "nearest":
        # Scales are float32, so what is a whole number to that precision was meant to be one.
        source = source.astype(np.float32)
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(nearest_mode, 0)
        to_whole = np.ceil if nearest_mode in ("ceil", "round_prefer_floor") else np.floor
        return to_whole(source + shift), np.ones(source.shape)
    squeeze, reach = _reach(stretch, mode, antialias)
    indices = np.floor(source) + np.arange(1 - reach, reach + 1)
    distance = np.abs(indices - source) * squeeze
    linear = mode == "linear"
    weights = np.maximum(1 - distance, 0) if linear else cubic_weight(distance, cubic_coeff_a)
    if exclude_outside:
        weights *= (indices >= 0) & (indices < stretch.size)
    if exclude_outside or antialias:
        total = weights.sum(1, keepdims=True)
        weights /= np.where(total == 0, 1, total)
    return indices, weights
