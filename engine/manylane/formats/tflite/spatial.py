"""Convolutions, pooling and resizing. Images stay channels-last; weights take ONNX's layout."""

from __future__ import annotations

from typing import Any

import numpy as np

from manylane.errors import ModelError, UnsupportedError
from manylane.formats.tflite.emitter import Emitter, translates
from manylane.formats.tflite.products import (
    integer_product,
    is_dynamic_range,
    quantize_rows,
    real_bias,
    require_symmetric,
    scales_of,
    signed,
)
from manylane.graph import Array, Tensor
from manylane.operators.checks import divide_evenly, expect_positive, expect_shape

SAME, VALID = 0, 1


def auto_pad(padding: int) -> str:
    if padding not in (SAME, VALID):
        raise ModelError(f"its padding is number {padding}")
    return "SAME_UPPER" if padding == SAME else "VALID"


@translates("CONV_2D")
def conv_2d(
    emit: Emitter, x: Tensor, weights: Tensor, bias: Tensor | None = None, **options: int
) -> Tensor:
    group = int(divide_evenly(emit.extent(x, 3), emit.extent(weights, 3), "the channels"))
    # LiteRT gives dynamic-range inputs a zero point only where the channels' scales differ.
    asymmetric = is_dynamic_range(x, weights) and bool(np.ptp(scales_of(weights)))
    if asymmetric and weights.dtype == np.uint8:
        raise UnsupportedError("dynamic-range uint8 weights with a scale for each channel")
    return _convolve(emit, x, emit.transpose(weights, 0, 3, 1, 2), bias, group, asymmetric, options)


@translates("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    emit: Emitter, x: Tensor, weights: Tensor, bias: Tensor | None = None, **options: int
) -> Tensor:
    weights = emit.transpose(weights, 3, 0, 1, 2)
    return _convolve(emit, x, weights, bias, emit.extent(x, 3), True, options)


@translates("CONV_3D")
def conv_3d(
    emit: Emitter, x: Tensor, weights: Tensor, bias: Tensor | None = None, **options: int
) -> Tensor:
    return _convolve(emit, x, emit.transpose(weights, 4, 3, 0, 1, 2), bias, 1, False, options)


def _convolve(
    emit: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    group: int,
    asymmetric: bool,
    options: dict[str, int],
) -> Tensor:
    require_symmetric(weights)
    attributes = _sliding(emit, options) | {"group": group}
    attributes["auto_pad"] = auto_pad(options.get("padding", SAME))
    if is_dynamic_range(x, weights):
        y = integer_product(
            emit, "ConvInteger", x, weights, asymmetric=asymmetric, axis=1, **attributes
        )
        y = y if bias is None else emit("Add", y, emit.reshape(bias, -1))
    else:
        y = emit("Conv", x, weights, real_bias(emit, bias, x, weights), **attributes)
    return emit.activate(y, options.get("activation", 0))


def _sliding(emit: Emitter, options: dict[str, int]) -> dict[str, Any]:
    axes = "dhw" if "3D" in emit.operation.kind else "hw"
    return {
        "strides": tuple(options.get(f"stride_{axis}", 0) for axis in axes),
        "dilations": tuple(options.get(f"dilation_{axis}", 1) for axis in axes),
        "channels_last": True,
    }


@translates("TRANSPOSE_CONV")
def transpose_conv(
    emit: Emitter,
    shape: Tensor,
    weights: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    **options: int,
) -> Tensor:
    if is_dynamic_range(x, weights):
        weights = signed(emit, weights)
        rows, scales, zeros = quantize_rows(emit, x, asymmetric=True, axis=1)
        scales, zeros = emit.reshape(scales, -1), emit.reshape(zeros, -1)
        x = emit.raw("DequantizeLinear", rows, scales, zeros, axis=0)
    return _spread(emit, shape, x, emit.transpose(weights, 3, 0, 1, 2), bias, options)


@translates("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    emit: Emitter,
    shape: Tensor,
    weights: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    **options: int,
) -> Tensor:
    return _spread(emit, shape, x, emit.transpose(weights, 4, 3, 0, 1, 2), bias, options)


def _spread(
    emit: Emitter,
    shape: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    options: dict[str, int],
) -> Tensor:
    """A transposed convolution: the full result, cut or extended to the size that is asked for."""
    require_symmetric(weights)
    attributes = _sliding(emit, options)
    expect_positive(stride=min(attributes["strides"]))
    expect_shape(shape, "its output's shape", len(attributes["strides"]) + 2)
    strides, bias = attributes["strides"], real_bias(emit, bias, x, weights)
    spans = emit(
        "Add", emit("Mul", emit("Sub", emit.dims(weights, 2), 1), attributes["dilations"]), 1
    )

    def reach(count: Tensor) -> Tensor:
        return emit("Add", emit("Mul", emit("Sub", count, 1), strides), spans)

    size = emit.settled(emit("Slice", emit.cast(shape), [1], [-1]))
    before = emit.vector(*[0] * len(strides))
    if auto_pad(options.get("padding", SAME)) != "VALID":
        windows = emit("Add", emit("Div", emit("Sub", size, 1), strides), 1)
        before = emit("Div", emit("Max", emit("Sub", reach(windows), size), 0), 2)
    after = emit("Sub", emit("Sub", reach(emit.dims(x, 1, -1)), before), size)
    before, after = emit.settled(before), emit.settled(after)
    if (
        before.value is not None
        and after.value is not None
        and (after.value > np.negative(strides)).all()
    ):
        pads = (*before.value.tolist(), *np.maximum(after.value, 0).tolist())
        extra = tuple(np.maximum(-after.value, 0).tolist())
        y = emit("ConvTranspose", x, weights, bias, pads=pads, output_padding=extra, **attributes)
    else:
        y = emit("ConvTranspose", x, weights, **attributes)
        y = emit("Pad", y, emit("Neg", emit.vector(0, before, 0, 0, after, 0)))
        y = emit.plus(y, bias)
    return emit.activate(y, options.get("activation", 0))


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(
    emit: Emitter,
    x: Tensor,
    *,
    padding: int = SAME,
    stride_w: int = 0,
    stride_h: int = 0,
    width: int = 0,
    height: int = 0,
    activation: int = 0,
) -> Tensor:
    x, of_squares = emit.like_output(x), emit.operation.kind == "L2_POOL_2D"
    y = emit(
        "MaxPool" if emit.operation.kind == "MAX_POOL_2D" else "AveragePool",
        emit("Mul", x, x) if of_squares else x,
        kernel_shape=(height, width),
        strides=(stride_h, stride_w),
        auto_pad=auto_pad(padding),
        channels_last=True,
    )
    return emit.activate(emit("Sqrt", y) if of_squares else y, activation)


@translates("RESIZE_BILINEAR")
def resize_bilinear(
    emit: Emitter, x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel: bool = False
) -> Tensor:
    if align_corners and half_pixel:
        raise ModelError("it has both align_corners and half_pixel_centers")
    operands = emit.like_output(x), None, None, emit.cast(size)
    return emit("Resize", *operands, mode="linear", **_sampling(align_corners, half_pixel))


@translates("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(
    emit: Emitter, x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel: bool = False
) -> Tensor:
    """LiteRT places samples in float32, so on the border of two pixels it may take either."""
    expect_shape(size, "its size", 2)
    size = emit.cast(emit.settled(size))
    flags = {"align_corners": align_corners, "half_pixel": half_pixel}
    pixels = {
        axis: emit.settled(
            emit(
                "tflite.NearestPixels", emit.dim(x, axis), emit("Gather", size, [axis - 1]), **flags
            )
        )
        for axis in (1, 2)
    }
    if all(
        _are_exact(each.value, emit.dim(x, axis).value, **flags) for axis, each in pixels.items()
    ):
        rounding = "round_prefer_ceil" if align_corners or half_pixel else "floor"
        attributes = {"mode": "nearest", "nearest_mode": rounding} | _sampling(**flags)
        return emit.move("Resize", x, None, None, size, **attributes)
    return emit.move("Gather", emit.move("Gather", x, pixels[2], axis=2), pixels[1], axis=1)


def _are_exact(
    pixels: Array | None, length: Array | None, align_corners: bool, half_pixel: bool
) -> bool:
    """Whether these are the pixels that ONNX's Resize takes."""
    if pixels is None or length is None or (align_corners and half_pixel):
        return False
    twice, count = 2 * np.arange(len(pixels)), len(pixels)
    if align_corners:
        return np.array_equal(pixels, (twice * (length - 1) + count - 1) // max(2 * count - 2, 1))
    return np.array_equal(pixels, (twice + half_pixel) * length // (2 * count))


def _sampling(align_corners: bool, half_pixel: bool) -> dict[str, Any]:
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
    return {"axes": (1, 2), "coordinate_transformation_mode": mode}
