"""Resize: each axis in turn becomes weighted sums of a few of its source elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, DType, Shape, Tensor, Unknown
from manylane.graph.dims import unknown
from manylane.limits import MAX_RESIZE_TAPS
from manylane.operators.arguments import along, constants, normalize_axes, whole, widen
from manylane.operators.checks import expect_family
from manylane.operators.definition import operator
from manylane.operators.elements import ANYTHING, BOOLEANS, INTEGERS, NUMBERS, REALS
from manylane.operators.traits import SAMPLERS
from manylane.tracing import is_word, minimum, single, surely, where


class Sampling(NamedTuple):
    """Along `axis`, y[i] is the sum over taps t of weights[i, t] * x[indices[i, t]].

    Every index is in range. There is one tap for "nearest", two for "linear" and four for "cubic",
    and more with antialiasing. Where `outside[i]`, y[i] is the extrapolation value instead.
    """

    axis: int
    indices: Array
    weights: Array
    outside: Array


class Stretching(NamedTuple):
    """An axis of `size` becomes `length` long. Its scale is `above / below`, to stay exact.

    `start` and `end` are the part of it that is cropped.
    """

    axis: int
    size: Any
    length: Any
    above: Any
    below: Any
    start: float = 0.0
    end: float = 1.0

    @property
    def is_unchanged(self) -> bool:
        return (self.start, self.end) == (0, 1) and self.above == self.below


def changing_axes(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **attributes: Any,
) -> list[Stretching]:
    """The axes that may change, given all of a Resize layer's attributes."""
    stretches = _stretches(x.dims, scales, sizes, **attributes)
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize" and roi and roi.size:
        if roi.size != 2 * len(stretches) or not np.isfinite(widen(roi.array)).all():
            raise ModelError(f"roi must be {2 * len(stretches)} finite numbers, two for each axis")
        bounds = zip(stretches, *widen(roi.array).reshape(2, -1).tolist(), strict=True)
        stretches = [each._replace(start=start, end=end) for each, start, end in bounds]
    stretches = [each for each in stretches if not surely(each.is_unchanged)]
    for each in stretches:
        taps = each.length * reach(each, attributes["mode"], attributes["antialias"])[1]
        if taps > MAX_RESIZE_TAPS:
            raise ModelError(
                f"axis {each.axis} needs {taps:,} taps, and the limit is {MAX_RESIZE_TAPS:,}"
            )
    return stretches


def reach(stretch: Stretching, mode: str, antialias: int) -> tuple[float, int]:
    """How much antialiasing flattens the filter, and the taps that it then has."""
    if mode == "nearest" or not antialias:
        return 1.0, {"nearest": 1, "linear": 2, "cubic": 4}[mode]
    scale = stretch.above / where(stretch.length, stretch.below, 1)
    squeeze = where(stretch.length, minimum(scale, 1.0), 1.0)
    return squeeze, 2 * math.ceil((1 if mode == "linear" else 2) / squeeze)


def _sampling(stretch: Stretching, **attributes: Any) -> Sampling:
    transformation = attributes["coordinate_transformation_mode"]
    source = _source_coordinates(stretch, transformation)
    indices, weights = _taps(source, stretch, **attributes)
    indices = np.clip(indices, 0, stretch.size - 1).astype(np.int64)
    is_inside = (source >= 0) & (source <= stretch.size - 1)
    outside = (transformation == "tf_crop_and_resize") & ~is_inside
    indices[outside] = 0
    return Sampling(stretch.axis, indices, weights, outside)


def resize_shape(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **attributes: Any,
) -> Shape:
    shape = list(x.dims)
    for stretch in _stretches(x.dims, scales, sizes, **attributes):
        if isinstance(stretch.length, int) and (stretch.size == 0) & (stretch.length != 0):
            raise ModelError(f"axis {stretch.axis} is empty, and cannot be enlarged")
        shape[stretch.axis] = stretch.length
    return tuple(shape)


def resize_type(x: Tensor, *_: Tensor | None, **attributes: Any) -> DType:
    if attributes["mode"] != "nearest" or "tf_crop_and_resize" in attributes.values():
        expect_family(x.dtype, NUMBERS | BOOLEANS, "its input")
    return x.dtype


@operator(
    "Resize",
    shape=resize_shape,
    dtype=resize_type,
    shaped_by=(2, 3),
    takes=(ANYTHING, REALS, REALS, INTEGERS),
    traits=(SAMPLERS,),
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
    attributes = dict(locals())
    inputs = constants(*map(attributes.pop, ("x", "roi", "scales", "sizes")))
    plan = [_sampling(each, **attributes) for each in changing_axes(*inputs, **attributes)]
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
    scales: Tensor | None,
    target: Tensor | None,
    *,
    axes: Sequence[int] | None,
    keep_aspect_ratio_policy: str,
    **_: Any,
) -> list[Stretching]:
    chosen = list(normalize_axes(axes or range(len(shape)), len(shape)))
    factors, sizes = ([] if x is None or x.size == 0 else x.ints() for x in (scales, target))
    if bool(factors) == bool(sizes) or len(factors or sizes) != len(chosen):
        raise ModelError(f"it needs either scales or sizes, one for each of the axes {chosen}")
    if factors:
        return [
            Stretching(axis, shape[axis], _scaled(shape[axis], factor), factor, 1)
            for axis, factor in zip(chosen, factors, strict=True)
        ]
    stretches = [
        Stretching(axis, shape[axis], length, length, shape[axis])
        for axis, length in zip(chosen, sizes, strict=True)
    ]
    if keep_aspect_ratio_policy == "stretch":
        return stretches
    if any(each.size == 0 for each in stretches):
        raise ModelError(f"shape {list(shape)} is empty, and has no aspect ratio to keep")
    pick = min if keep_aspect_ratio_policy == "not_larger" else max
    above, below = pick(stretches, key=_ratio)[3:5]
    return [
        Stretching(axis, size, (2 * size * above + below) // (2 * below), above, below)
        for axis, size, *_rest in stretches
    ]


def _ratio(stretch: Stretching) -> float:
    if not isinstance(stretch.above, int) or not isinstance(stretch.below, int):
        raise Unknown
    return stretch.above / stretch.below


def _scaled(size: Dim, factor: Any) -> Dim:
    if not (factor > 0) & (factor < math.inf):
        raise ModelError(f"scale {factor} is not a positive number")
    if not is_word(factor) and (ratio := factor.as_integer_ratio())[1] <= 256:
        return size * ratio[0] // ratio[1]
    if not isinstance(size, int):
        return unknown()
    # In float32, as exporters reckon: 10 * 0.7 is 7, although that float32 is less than 0.7.
    is_simple = math.floor(factor * 256) == factor * 256
    return whole(where(is_simple, size * factor, single(size * factor)), "a length")


def _source_coordinates(stretch: Stretching, mode: str) -> Array:
    _, size, length, above, below, start, end = stretch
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


def _taps(
    source: Array,
    stretch: Stretching,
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
    squeeze, taps = reach(stretch, mode, antialias)
    indices = np.floor(source) + np.arange(1 - taps // 2, taps // 2 + 1)
    distance = np.abs(indices - source) * squeeze
    linear = mode == "linear"
    weights = np.maximum(1 - distance, 0) if linear else cubic_weight(distance, cubic_coeff_a)
    if exclude_outside:
        weights *= (indices >= 0) & (indices < stretch.size)
    if exclude_outside or antialias:
        total = weights.sum(1, keepdims=True)
        weights /= np.where(total == 0, 1, total)
    return indices, weights
