"""Matrix products, and what they share with convolutions: biases and dynamic-range weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.graph import Array, Tensor


@translates("FULLY_CONNECTED")
def fully_connected(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    activation: int = 0,
    weights_format: int = 0,
    keep_dims: bool = False,
    asymmetric: bool = False,
) -> Tensor:
    if weights_format:
        raise UnsupportedError("shuffled weights")
    per_tensor = weights.quantization and weights.quantization.axis is None
    if not (per_tensor and x.dtype == np.int8):  # the one kernel that reads their zero point
        require_symmetric(weights)
    if not keep_dims and emit.extents(x)[1:] != emit.extents(weights)[1:]:
        x = emit.reshape(x, -1, emit.dim(weights, 1))
    y = dense(emit, x, weights, bias, asymmetric)
    return emit.activate(y, activation, may_squash=is_dynamic_range(x, weights))


@translates("BATCH_MATMUL")
def batch_matmul(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    asymmetric: bool = False,
) -> Tensor:
    def flip(x: Tensor) -> Tensor:
        *outer, rows, columns = range(max(emit.rank(x), 2))
        return emit.transpose(x, *outer, columns, rows)

    a, b = flip(a) if adjoint_a else a, flip(b) if adjoint_b else b
    if a.dtype == np.int8 and emit.outputs[0].dtype == np.int32:
        return emit.raw("MatMulInteger", a, b)  # the sums of the stored numbers
    return _matmul(emit, a, b, asymmetric)


def dense(
    emit: Emitter, x: Tensor, weights: Tensor, bias: Tensor | None, asymmetric: bool
) -> Tensor:
    """The product with weights of shape [outputs, inputs], plus the bias."""
    product = _matmul(emit, x, emit.transpose(weights, 1, 0), asymmetric)
    return emit.plus(product, real_bias(emit, bias, x, weights))


def _matmul(emit: Emitter, a: Tensor, b: Tensor, asymmetric: bool) -> Tensor:
    if not is_dynamic_range(a, b):
        return emit("MatMul", emit.floats(a), b)
    return integer_product(emit, "MatMulInteger", a, b, asymmetric=asymmetric, axis=-1)


def real_bias(emit: Emitter, bias: Tensor | None, x: Tensor, weights: Tensor) -> Tensor | None:
    """An integer bias is added to the sum of integer products, and so has that sum's scale."""
    if bias is not None and bias.shape is not None and bias.rank != 1:
        bias = emit.reshape(bias, -1)
    if bias is None or bias.dtype.kind == "f":
        return bias
    if scales_of(x).ndim:
        raise UnsupportedError("an input with a scale for each channel")
    scale = np.asarray(scales_of(x) * scales_of(weights))
    if bias.dtype != np.int32:
        return emit.raw("Mul", emit.cast(bias, np.float32), scale)
    return emit.raw("DequantizeLinear", bias, scale, np.zeros(scale.shape, np.int32), axis=0)


def scales_of(x: Tensor) -> Array:
    if x.quantization is None:
        raise ModelError(f"its operand {x.name!r} has no scale")
    return np.array(x.quantization.scale, np.float32)


def is_dynamic_range(x: Tensor, weights: Tensor) -> bool:
    return x.dtype.kind == "f" and weights.quantization is not None


def integer_product(
    emit: Emitter,
    op: str,
    x: Tensor,
    weights: Tensor,
    *,
    asymmetric: bool,
    axis: int,
    **attributes: Any,
) -> Tensor:
    """Real inputs by quantized weights: the inputs are quantized as they come, row by row."""
    channel_axis = 0 if op == "ConvInteger" else emit.rank(weights) - 1
    if weights.quantization and weights.quantization.axis not in (None, channel_axis):
        raise UnsupportedError("weights with scales along an axis that is summed")
    rows, scales, zeros = quantize_rows(emit, x, asymmetric, axis)
    sums = emit.raw(op, rows, signed(emit, weights), zeros if asymmetric else None, **attributes)
    scales = emit.raw("Mul", scales, scales_of(weights))
    return emit.raw("Mul", emit.cast(sums, np.float32), scales)


def quantize_rows(emit: Emitter, x: Tensor, asymmetric: bool, axis: int) -> list[Tensor]:
    return emit.several("tflite.QuantizeRows", 3, x, asymmetric=asymmetric, axis=axis)


def signed(emit: Emitter, weights: Tensor) -> Tensor:
    """Early converters labelled dynamic-range weights uint8, though they are int8."""
    if weights.dtype == np.uint8:
        int8, quantization = np.dtype(np.int8), weights.quantization
        if weights.value is None:
            weights = emit.raw("BitCast", weights, to=int8)
        else:
            weights = Tensor.constant(weights.value.view(int8), weights.name)
        weights.quantization = quantization
    require_symmetric(weights)
    return weights


def require_symmetric(weights: Tensor) -> None:
    """LiteRT's kernels for int8 weights refuse or ignore a zero point."""
    if (
        weights.dtype == np.int8
        and weights.quantization
        and np.any(weights.quantization.zero_point)
    ):
        raise UnsupportedError("int8 or dynamic-range weights with a zero point")
