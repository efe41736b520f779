"""Conversions between real and quantized values, and products of integers."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.graph.dims import ceil_div
from manylane.operators.arguments import along, normalize_axis, widen
from manylane.operators.arithmetic.matrices import matmul_shape
from manylane.operators.checks import (
    expect_family,
    expect_shape,
    expect_stretches,
    float_type,
    same_type,
)
from manylane.operators.definition import operator
from manylane.operators.elements import FLOATS, QUANTIZED, REALS
from manylane.operators.spatial.convolution import conv, conv_shape
from manylane.operators.traits import BIT_EXACT, PRODUCTS, QUANTIZERS, SPATIAL, WINDOWED


def quantized_shape(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int,
    block_size: int,
    **_: Any,
) -> Shape:
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}, and may not be negative")
    if scale.size == 1 and (zero_point is None or zero_point.size == 1) and not block_size:
        return x.dims
    axis = normalize_axis(axis, x.rank)
    expected: Shape = (x.dims[axis],)
    if block_size:
        expected = (*x.dims[:axis], ceil_div(x.dims[axis], block_size), *x.dims[axis + 1 :])
    expect_shape(scale, "the scale", *expected)
    expect_shape(zero_point, "the zero point", *expected)
    return x.dims


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
    return along(parameter, axis % x.ndim, x.ndim)


def _is_integer(dtype: DType) -> bool:
    """NumPy does not class the 4-bit and 2-bit types as integers."""
    return "int" in dtype.name


def quantized_type(
    x: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    output_dtype: DType | None,
    precision: DType | None = None,
    **_: Any,
) -> DType:
    expect_family(output_dtype, QUANTIZED, "output_dtype")
    expect_family(precision, FLOATS, "precision")
    if zero_point is None:
        return np.dtype(np.uint8) if output_dtype is None else output_dtype
    if output_dtype is not None and output_dtype != zero_point.dtype:
        raise ModelError(f"output_dtype is {output_dtype}, and the zero point {zero_point.dtype}")
    return zero_point.dtype


@operator(
    "QuantizeLinear",
    shape=quantized_shape,
    dtype=quantized_type,
    takes=(REALS, REALS, QUANTIZED),
    traits=(QUANTIZERS, BIT_EXACT),
)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Array:
    dtype = quantized_type(x, scale, zero_point, output_dtype=output_dtype)
    if precision is None:
        precision = scale.dtype if scale.itemsize > 1 else np.dtype(np.float32)
    divisor = _spread(scale, x, axis, block_size).astype(precision)
    y = widen(np.asarray(x.astype(precision, copy=False) / divisor))
    if _is_integer(dtype):
        y = np.rint(y if dtype.itemsize < 4 else y.astype(np.float64))
    if zero_point is not None:
        y = y + _spread(zero_point, x, axis, block_size).astype(y.dtype)
    if _is_integer(dtype):
        # Unlike `clip`, `fmax` gives NaN a defined result: the lowest value.
        limits = ml_dtypes.iinfo(dtype)
        y = np.fmin(np.fmax(y, limits.min), limits.max)
    elif saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        y = np.clip(y, -largest, largest)
    return np.asarray(y).astype(dtype)


def dequantized_type(
    x: Any, scale: Any, zero_point: Any = None, *, output_dtype: DType | None, **_: Any
) -> DType:
    same_type(x, zero_point)
    expect_family(output_dtype, REALS, "output_dtype")
    return scale.dtype if output_dtype is None else output_dtype


@operator(
    "DequantizeLinear",
    shape=quantized_shape,
    dtype=dequantized_type,
    takes=(QUANTIZED, REALS, QUANTIZED),
    traits=(QUANTIZERS,),
)
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Array:
    dtype = dequantized_type(x, scale, zero_point, output_dtype=output_dtype)
    y: Array = x.astype(np.float64 if dtype == np.float64 else np.float32)
    if zero_point is not None:
        y -= _spread(zero_point.astype(y.dtype), x, axis, block_size)
    y *= _spread(scale.astype(y.dtype), x, axis, block_size)
    return y.astype(dtype, copy=False)


def dynamic_quantize_types(x: Tensor) -> list[DTypeLike]:
    if float_type(x) != np.float32:
        raise ModelError(f"its input is {x.dtype}, and must be float32")
    return [np.uint8, np.float32, np.uint8]


@operator("DynamicQuantizeLinear", shape=lambda x: [x.shape, (), ()], dtype=dynamic_quantize_types)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray(1 if high == low else (high - low) / 255, np.float32)
    zero_point = quantize_linear(np.asarray(-low), scale)
    return quantize_linear(x, scale, zero_point), scale, zero_point


def integer_product_type(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, **_: Any
) -> DTypeLike:
    for dtype in (same_type(a, a_zero), same_type(b, b_zero)):
        if dtype not in (np.int8, np.uint8):
            raise ModelError(f"an input is {dtype}, and must be int8 or uint8")
    return np.int32


def _centred(x: Array, zero_point: Array | None) -> Array:
    """In float64, where sums of products of bytes are exact, and far faster than in int32."""
    return x.astype(np.float64) - (0 if zero_point is None else zero_point)


def _wrap(sums: Array) -> Array:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def matmul_integer_shape(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Shape:
    shape = matmul_shape(a, b)
    if a_zero is not None and a_zero.size != 1:
        rows = a.dims[-2:-1] if a_zero.rank == 1 else (*a.dims[:-1], 1)
        expect_stretches(a_zero, "the zero point of A", rows)
    if b_zero is not None and b_zero.size != 1:
        columns = (*b.dims[:-2], 1, b.dims[-1]) if b.rank > 1 else ()
        expect_stretches(b_zero, "the zero point of B", columns)
    return shape


@operator(
    "MatMulInteger", shape=matmul_integer_shape, dtype=integer_product_type, traits=(PRODUCTS,)
)
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    a_zero, b_zero = (
        z.reshape(()) if z is not None and z.size == 1 else z for z in (a_zero, b_zero)
    )
    if a_zero is not None and a_zero.ndim == 1:
        a_zero = a_zero[:, None]
    return _wrap(_centred(a, a_zero) @ _centred(b, b_zero))


def conv_integer_shape(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    **attributes: Any,
) -> Shape:
    shape = conv_shape(x, weights, **attributes)
    if x_zero is not None and x_zero.size != 1:  # one for each image, in dynamic-range TFLite
        expect_shape(x_zero, "the input's zero point", x.dims[0], *[1] * (x.rank - 1))
    expect_stretches(weights_zero, "the weight's zero point", weights.dims[:1])
    return shape


@operator(
    "ConvInteger",
    shape=conv_integer_shape,
    dtype=integer_product_type,
    traits=(SPATIAL, PRODUCTS, WINDOWED),
    like=conv,
)
def conv_integer(
    x: Array,
    weights: Array,
    x_zero: Array | None = None,
    weights_zero: Array | None = None,
    **attributes: Any,
) -> Array:
    image = _centred(x, None if x_zero is None else along(x_zero, 0, x.ndim))
    filters = _centred(weights, None if weights_zero is None else along(weights_zero, 0, x.ndim))
    return _wrap(conv(image, filters, **attributes))
