"""Moving square blocks of pixels into channels, and back."""

from __future__ import annotations

from typing import Any, Literal

from manylane.graph import Array, Shape, Tensor
from manylane.operators.arguments import (
    channels_first,
    join_channels,
    restore_channels,
    split_channels,
)
from manylane.operators.checks import divide_evenly, expect_positive, expect_rank
from manylane.operators.definition import operator
from manylane.operators.traits import SPATIAL


def depth_to_space_shape(x: Tensor, *, blocksize: int, channels_last: bool, **_: Any) -> Shape:
    expect_positive(blocksize=blocksize)
    batch, channels, spatial = split_channels(expect_rank(x, "the input", 4), channels_last)
    depth = divide_evenly(channels, blocksize**2, "the channels")
    return join_channels(batch, depth, tuple(size * blocksize for size in spatial), channels_last)


@operator("DepthToSpace", shape=depth_to_space_shape, traits=(SPATIAL,))
def depth_to_space(
    x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR", channels_last: bool = False
) -> Array:
    image = channels_first(x, channels_last)
    batch, channels, height, width = image.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        y = image.reshape(batch, blocksize, blocksize, depth, height, width)
        y = y.transpose(0, 3, 4, 1, 5, 2)
    else:
        y = image.reshape(batch, depth, blocksize, blocksize, height, width)
        y = y.transpose(0, 1, 4, 2, 5, 3)
    y = y.reshape(batch, depth, height * blocksize, width * blocksize)
    return restore_channels(y, x, channels_last)


def space_to_depth_shape(x: Tensor, *, blocksize: int, channels_last: bool, **_: Any) -> Shape:
    batch, channels, spatial = split_channels(expect_rank(x, "the input", 4), channels_last)
    counts = tuple(divide_evenly(size, blocksize, "a side of the image") for size in spatial)
    return join_channels(batch, channels * blocksize**2, counts, channels_last)


@operator("SpaceToDepth", shape=space_to_depth_shape, traits=(SPATIAL,))
def space_to_depth(
    x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR", channels_last: bool = False
) -> Array:
    image = channels_first(x, channels_last)
    batch, channels, height, width = image.shape
    rows, columns = height // blocksize, width // blocksize
    y = image.reshape(batch, channels, rows, blocksize, columns, blocksize)
    y = y.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    y = y.reshape(batch, channels * blocksize**2, rows, columns)
    return restore_channels(y, x, channels_last)
