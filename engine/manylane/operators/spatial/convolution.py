"""Convolutions, each as a matrix product with the unfolded image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.graph.dims import differ
from manylane.operators.application import check_size
from manylane.operators.arguments import (
    along,
    channels_first,
    join_channels,
    restore_channels,
    split_channels,
    widen,
)
from manylane.operators.checks import divide_evenly, expect_rank, expect_shape, shared_float_type
from manylane.operators.definition import operator
from manylane.operators.elements import BOOLEANS, INTEGERS, NUMBERS
from manylane.operators.spatial.windows import (
    AutoPad,
    Ints,
    fold,
    transposed_window,
    unfold,
    window,
)
from manylane.operators.traits import SPATIAL, WEIGHTED, WINDOWED


def kernel_of(x: Tensor, weights: Tensor, kernel_shape: Ints) -> Shape:
    """The spatial dimensions of the weights, which `kernel_shape` may only repeat."""
    dims = expect_rank(weights, "the weight", x.rank)
    if kernel_shape:
        expect_shape(weights, "the weight", *dims[:2], *kernel_shape)
    return tuple(kernel_shape or dims[2:])


def conv_shape(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    kernel_shape: Ints,
    channels_last: bool = False,
    **sliding: Any,
) -> Shape:
    batch, channels, spatial = split_channels(x.dims, channels_last)
    geometry = window(spatial, kernel_of(x, weights, kernel_shape), **sliding)
    filters, depth = weights.dims[:2]
    divide_evenly(filters, group, "the output channels")
    if differ(channels, depth * group):
        raise ModelError(f"the input has {channels} channels, and the weight takes {depth * group}")
    expect_shape(bias, "the bias", filters)
    return join_channels(batch, filters, geometry.output, channels_last)


def apply_filters(columns: Array, weights: Array, bias: Array | None, group: int) -> Array:
    """[batch, channels, taps, *positions] to [batch, filters, *positions]."""
    batch, positions = len(columns), columns.shape[3:]
    filters, depth = len(weights), math.prod(weights.shape[1:])
    y = widen(weights).reshape(group, filters // group, depth) @ columns.reshape(
        batch, group, depth, math.prod(positions)
    )
    y = y.reshape(batch, filters, *positions)
    if bias is not None:
        y += along(widen(bias), 1, y.ndim)
    return y


@operator("Conv", shape=conv_shape, dtype=shared_float_type, traits=(SPATIAL, WEIGHTED, WINDOWED))
def conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    channels_last: bool = False,
) -> Array:
    image, kernel = widen(channels_first(x, channels_last)), weights.shape[2:]
    geometry = window(
        image.shape[2:], kernel, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    y = apply_filters(unfold(image, geometry), weights, bias, group)
    return restore_channels(y, x, channels_last)


def conv_transpose_shape(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    kernel_shape: Ints,
    channels_last: bool,
    **sliding: Any,
) -> Shape:
    batch, channels, spatial = split_channels(x.dims, channels_last)
    geometry = transposed_window(spatial, kernel_of(x, weights, kernel_shape), **sliding)
    depth, filters = weights.dims[0], weights.dims[1] * group
    divide_evenly(depth, group, "the input channels")
    if differ(channels, depth):
        raise ModelError(f"the input has {channels} channels, and the weight takes {depth}")
    expect_shape(bias, "the bias", filters)
    return join_channels(batch, filters, geometry.output, channels_last)


@operator(
    "ConvTranspose",
    shape=conv_transpose_shape,
    dtype=shared_float_type,
    traits=(SPATIAL, WEIGHTED, WINDOWED),
    like=conv,
)
def conv_transpose(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **attributes: Any,
) -> Array:
    group, channels_last = attributes.pop("group"), attributes.pop("channels_last")
    image = widen(channels_first(x, channels_last))
    batch, channels, *spatial = image.shape
    _, filters, *kernel = weights.shape
    attributes.update(kernel_shape=kernel, output_padding=output_padding, output_shape=output_shape)
    geometry = transposed_window(image.shape[2:], **attributes)
    depth, tap_count = channels // group, math.prod(kernel)
    check_size((batch, group * filters, tap_count, *spatial), image.itemsize)
    matrices = widen(weights).reshape(group, depth, filters * tap_count).swapaxes(1, 2)
    columns = matrices @ image.reshape(batch, group, depth, math.prod(spatial))
    columns = columns.reshape(batch, group * filters, tap_count, *spatial)
    y = fold(columns, geometry, geometry.output)
    if bias is not None:
        y += along(widen(bias), 1, y.ndim)
    return restore_channels(y, x, channels_last)


def col2im_shape(x: Tensor, image_shape: Tensor, block_shape: Tensor, **sliding: Any) -> Shape:
    batch, rows, blocks = expect_rank(x, "the input", 3)
    image = tuple(image_shape.ints())
    geometry = window(image, block_shape.ints(), **sliding)
    if differ(blocks, math.prod(geometry.output)):
        raise ModelError(f"it has {blocks} blocks, and the image has {list(geometry.output)}")
    return (batch, divide_evenly(rows, math.prod(geometry.kernel), "the rows"), *image)


@operator("Col2Im", shape=col2im_shape, shaped_by=(1, 2), takes=(NUMBERS | BOOLEANS, INTEGERS))
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    image, tap_count = tuple(image_shape.ravel().tolist()), int(np.prod(block_shape))
    geometry = window(
        image, block_shape.ravel().tolist(), strides=strides, dilations=dilations, pads=pads
    )
    columns = x.reshape(len(x), x.shape[1] // tap_count, tap_count, *geometry.output)
    return fold(columns, geometry, image)
