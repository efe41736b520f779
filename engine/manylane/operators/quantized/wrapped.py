"""Operators on quantized tensors, as DequantizeLinear, a standard operator, and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Tensor
from manylane.operators.checks import expect_together
from manylane.operators.composite import Results, composite, slots
from manylane.operators.emitter import Emitter
from manylane.operators.neural.fused import embed_layer_norm
from manylane.operators.spatial.convolution import conv
from manylane.operators.spatial.windows import AutoPad, Ints


def _real(emit: Emitter, x: Any, scale: Any, zero: Tensor | None, axis: int = 1) -> Tensor:
    if x is None or scale is None:
        raise ModelError("a quantized input or its scale is missing")
    return emit("DequantizeLinear", x, emit.cast(scale, np.float32), zero, axis=axis)


def _stored(emit: Emitter, y: Tensor, scale: Any, zero: Tensor | None, like: Any) -> Tensor:
    """`y`, quantized. Without a zero point, it takes the type of the tensor `like`."""
    if scale is None:
        raise ModelError("the output's scale is missing")
    scale = emit.cast(scale, np.float32)
    return emit("QuantizeLinear", y, scale, zero or np.zeros((), like.dtype))


def _real_bias(
    emit: Emitter, bias: Tensor | None, x_scale: Tensor, w_scale: Tensor
) -> Tensor | None:
    if bias is None:
        return None
    scale = emit("Mul", x_scale, w_scale)
    if not _is_single(scale) and bias.shape != scale.shape:
        bias = emit("Expand", bias, emit("Shape", scale))
    return _real(emit, bias, scale, None, axis=len(bias.shape or ()) - 1)


def _real_operand(emit: Emitter, x: Tensor, scale: Tensor, zero: Tensor, axis: int) -> Tensor:
    """An operand of a product, whose scale and zero point need only broadcast against it."""
    if any(len(each.shape or ()) > 1 and not _is_single(each) for each in (scale, zero)):
        centred = emit("Sub", emit.cast(x, np.float32), emit.cast(zero, np.float32))
        return emit("Mul", centred, emit.cast(scale, np.float32))
    if scale.shape != zero.shape:
        scale = emit("Expand", scale, emit("Shape", zero))
        zero = emit("Expand", zero, emit("Shape", scale))
    return _real(emit, x, scale, zero, axis)


def _is_single(x: Tensor) -> bool:
    return x.shape is not None and x.size == 1


@composite("com.microsoft.QuantizeLinear")
def quantize(
    emit: Emitter, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return emit("QuantizeLinear", x, emit.cast(scale, np.float32), zero, axis=axis)


@composite("com.microsoft.DequantizeLinear")
def dequantize(
    emit: Emitter, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return emit("DequantizeLinear", x, scale, zero, axis=axis)


@composite("QLinearConv")
@composite("com.microsoft.QLinearConv", like=conv)
def qlinear_conv(
    emit: Emitter,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    image, weights = _real(emit, x, x_scale, x_zero), _real_operand(emit, w, w_scale, w_zero, 0)
    y = emit("Conv", image, weights, _real_bias(emit, bias, x_scale, w_scale), **attributes)
    return _stored(emit, y, y_scale, y_zero, x)


@composite("QLinearMatMul")
def qlinear_matmul(
    emit: Emitter,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    left = _real_operand(emit, a, a_scale, a_zero, axis=-2)
    right = _real_operand(emit, b, b_scale, b_zero, axis=-1)
    return _stored(emit, emit("MatMul", left, right), y_scale, y_zero, a)


@composite("com.microsoft.QGemm")
def qgemm(
    emit: Emitter,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    expect_together(y_scale=y_scale, y_zero_point=y_zero)
    left = _real(emit, a, a_scale, a_zero)
    right = _real_operand(emit, b, b_scale, b_zero, axis=0 if transB else 1)
    bias = _real_bias(emit, c, a_scale, b_scale)
    y = emit("Gemm", left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else _stored(emit, y, y_scale, y_zero, a)


def _binary(op: str) -> None:
    @composite(f"com.microsoft.QLinear{op}")
    def expansion(
        emit: Emitter,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        y = emit(op, _real(emit, a, a_scale, a_zero), _real(emit, b, b_scale, b_zero))
        return _stored(emit, y, y_scale, y_zero, a)


_binary("Add")
_binary("Mul")


def _unary(
    emit: Emitter, op: str, x: Tensor, parameters: Sequence[Tensor | None], **attributes: Any
) -> Tensor:
    """`parameters` are the scale and zero point of the input, then those of the output."""
    x_scale, x_zero, y_scale, y_zero = slots(parameters, 4)
    y = emit(op, _real(emit, x, x_scale, x_zero), **attributes)
    return _stored(emit, y, y_scale, y_zero, x)


@composite("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(emit: Emitter, x: Tensor, *parameters: Tensor | None) -> Tensor:
    return _unary(emit, "Sigmoid", x, parameters)


@composite("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(
    emit: Emitter, x: Tensor, *parameters: Tensor | None, alpha: float = 0.01
) -> Tensor:
    return _unary(emit, "LeakyRelu", x, parameters, alpha=alpha)


@composite("com.microsoft.QLinearSoftmax")
def qlinear_softmax(
    emit: Emitter, x: Tensor, *parameters: Tensor | None, opset: int, axis: int = -1
) -> Tensor:
    if opset >= 13 or axis == -1:
        return _unary(emit, "Softmax", x, parameters, axis=axis)
    y = _unary(emit, "Softmax", emit("Flatten", x, axis=axis), parameters)
    return emit("Reshape", y, emit("Shape", x), allowzero=1)


@composite("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    emit: Emitter, x: Tensor, *parameters: Tensor | None, channels_last: int = 0
) -> Tensor:
    return _unary(emit, "GlobalAveragePool", x, parameters, channels_last=bool(channels_last))


@composite("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    emit: Emitter,
    x: Tensor,
    *parameters: Tensor | None,
    kernel_shape: tuple[int, ...],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if ceil_mode and count_include_pad and not auto_pad.startswith("SAME"):
        # Unlike AveragePool, this counts what a last window overhangs, as if it were padding.
        rank = len(kernel_shape)
        given, steps = (
            pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank,
            strides or [1] * rank,
        )
        if (len(given), len(steps)) != (2 * rank, rank):
            raise ModelError("its pads and strides do not fit kernel_shape")
        axes = zip(given[rank:], steps, kernel_shape, strict=True)
        pads = (*given[:rank], *(max(pad, min(pad + step, size) - 1) for pad, step, size in axes))
        auto_pad, ceil_mode = "NOTSET", 0
    return _unary(
        emit,
        "AveragePool",
        x,
        parameters,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        channels_last=bool(channels_last),
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )


@composite("com.microsoft.QLinearConcat")
def qlinear_concat(
    emit: Emitter, y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int
) -> Tensor:
    if len(triples) % 3:
        raise ModelError("each of its inputs must have a scale and a zero point")
    parts = [
        _real(emit, x, scale, zero)
        for x, scale, zero in zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    ]
    return _stored(emit, emit("Concat", *parts, axis=axis), y_scale, y_zero, y_zero)


@composite("com.microsoft.QLinearWhere")
def qlinear_where(emit: Emitter, condition: Tensor, *inputs: Tensor | None) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = slots(inputs, 8)
    y = emit("Where", condition, _real(emit, a, a_scale, a_zero), _real(emit, b, b_scale, b_zero))
    return _stored(emit, y, y_scale, y_zero, a)


@composite("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    emit: Emitter, tokens: Tensor, *inputs: Tensor | None, epsilon: float = 1e-12
) -> Results:
    segments, *rest = slots(inputs, 17)
    stored, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    words, places, kinds, gain, shift = (
        each and _real(emit, each, scale, zero)
        for each, scale, zero in zip(stored, scales, zeros, strict=True)
    )
    tables = words, places, kinds
    return embed_layer_norm(emit, tokens, segments, *tables, gain, shift, mask, epsilon=epsilon)


@composite("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = emit.cast(emit("MatMulInteger", a, b, a_zero, b_zero), np.float32)
    scale = emit("Mul", emit.cast(a_scale, np.float32), emit.cast(b_scale, np.float32))
    return emit.plus(emit.cast(emit("Mul", sums, scale), a_scale.dtype), bias)


@composite("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    emit: Emitter,
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = emit.several("DynamicQuantizeLinear", 3, x)
    return matmul_integer_to_float(emit, a, b, a_scale, b_scale, a_zero, b_zero, bias)
