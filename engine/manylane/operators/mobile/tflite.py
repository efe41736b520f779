"""What TFLite models compute and ONNX has no operator for."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.operators.arguments import normalize_axis, scalar
from manylane.operators.checks import expect_integers, expect_positive, expect_shape, float_type
from manylane.operators.definition import always, operator


def quantize_rows_shapes(x: Tensor, *, axis: int, **_: Any) -> list[Shape]:
    outer = x.dims[: normalize_axis(axis, x.rank)]
    per_row = (*outer, *[1] * (x.rank - len(outer)))
    return [x.dims, per_row, per_row]


def quantize_rows_types(x: Tensor, **_: Any) -> list[Any]:
    if x.dtype != np.float32:
        raise ModelError(f"its input is {x.dtype}, and must be float32")
    return [np.int8, np.float32, np.int8]


@operator("tflite.QuantizeRows", shape=quantize_rows_shapes, dtype=quantize_rows_types)
def quantize_rows(
    x: Array, *, asymmetric: bool = False, axis: int = 1
) -> tuple[Array, Array, Array]:
    """Int8 values, with a scale and a zero point for each row: the axes from `axis` on.

    A symmetric row spans -127 to 127 and has a zero point of 0. Halves round away from zero.
    """
    axes = tuple(range(axis % x.ndim, x.ndim))
    low = x.min(axes, keepdims=True, initial=0).astype(np.float64)
    high = x.max(axes, keepdims=True, initial=0).astype(np.float64)
    step = (high - low) / 255 if asymmetric else np.maximum(high, -low) / 127
    varies = step > 0
    step = np.where(varies, step, 1)
    zero_point = np.where(varies & asymmetric, _round_away(-128 - low / step), 0)
    positions = x * (1 / step).astype(np.float32) + zero_point.astype(np.float32)
    values = np.clip(_round_away(positions), -128 if asymmetric else -127, 127)
    return values.astype(np.int8), step.astype(np.float32), zero_point.astype(np.int8)


def _round_away(x: Array) -> Array:
    return np.trunc(x + np.copysign(0.5, x, dtype=np.float64))


def rfft2d_shape(x: Tensor, lengths: Tensor) -> Shape:
    float_type(x)
    expect_integers(lengths)
    expect_shape(lengths, "the lengths", 2)
    normalize_axis(-2, x.rank)
    height, width = lengths.ints()
    expect_positive(height=height, width=width)
    return (*x.dims[:-2], height, width // 2 + 1)


@operator("tflite.Rfft2d", shape=rfft2d_shape, dtype=always(np.complex64), shaped_by=(1,))
def rfft2d(x: Array, lengths: Array) -> Array:
    """The spectrum of the last two axes, which are first cut or padded to `lengths`."""
    return np.fft.rfft2(x, lengths.tolist()).astype(np.complex64)


def part_type(x: Tensor) -> DType:
    if x.dtype.kind != "c":
        raise ModelError(f"its input is {x.dtype}, and must be complex")
    return np.finfo(x.dtype).dtype


@operator("tflite.ComplexParts", shape=lambda x: [x.dims] * 3, dtype=part_type)
def complex_parts(x: Array) -> tuple[Array, Array, Array]:
    """The real part, the imaginary part and the magnitude."""
    return x.real, x.imag, np.abs(x)


def nearest_shape(length: Tensor, count: Tensor, **_: Any) -> Shape:
    expect_integers(length, count)
    expect_positive(length=scalar(length), size=scalar(count))
    return (scalar(count),)


@operator("tflite.NearestPixels", shape=nearest_shape, dtype=always(np.int64), shaped_by=(0, 1))
def nearest_pixels(
    length: Array, count: Array, *, align_corners: bool = False, half_pixel: bool = False
) -> Array:
    """Which of `length` pixels each of `count` samples takes, in float32 arithmetic."""
    pixels, samples = length.item(), count.item()
    ends = int(align_corners and samples > 1)
    scale = np.float32(pixels - ends) / np.float32(samples - ends)
    at = (np.arange(samples, dtype=np.float32) + np.float32(half_pixel / 2)) * scale
    return np.minimum(_round_away(at) if align_corners else at, pixels - 1).astype(np.int64)
