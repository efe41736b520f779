"""Checks and conversions that the neural-network operators apply to their operands."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, DType, Shape, Tensor
from manylane.graph.dims import differ
from manylane.limits import MAX_WINDOW
from manylane.operators.arguments import same_type

_FLOATS = tuple(map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)))


def expect_rank(tensor: Tensor, what: str, *ranks: int) -> Shape:
    """The tensor's dimensions, if their number is one of `ranks`."""
    if tensor.rank not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise ModelError(f"{what} has shape {list(tensor.dims)}, and its rank must be {allowed}")
    return tensor.dims


def expect_shape(tensor: Tensor | None, what: str, *expected: Dim) -> None:
    """Refuses a tensor, if there is one, whose shape is provably not `expected`."""
    if tensor is None or tensor.shape is None or tensor.shape == expected:
        return
    if len(tensor.shape) != len(expected) or any(map(differ, tensor.shape, expected)):
        raise ModelError(f"{what} has shape {list(tensor.shape)}, and must have {list(expected)}")


def expect_stretches(tensor: Tensor | None, what: str, target: Shape) -> None:
    """Refuses a tensor, if there is one, that provably does not broadcast to `target`."""
    if tensor is None or tensor.shape is None:
        return
    pairs = zip(reversed(tensor.shape), reversed(target), strict=False)
    if tensor.rank > len(target) or any(differ(a, 1) and differ(a, b) for a, b in pairs):
        raise ModelError(f"{what} of shape {list(tensor.shape)} does not fit {list(target)}")


def expect_positive(**attributes: Dim) -> None:
    for name, value in attributes.items():
        if isinstance(value, int) and value <= 0:
            raise ModelError(f"{name} is {value}, and must be positive")


def expect_together(**inputs: Tensor | None) -> None:
    if len({tensor is None for tensor in inputs.values()}) > 1:
        raise ModelError(f"{' and '.join(inputs)} must come together")


def divide_evenly(total: Dim, parts: Dim, what: str) -> Dim:
    """The size of each of `parts` equal parts."""
    if isinstance(parts, int) and parts > MAX_WINDOW and total == 0:
        raise ModelError(f"{what} (0) in {parts:,} parts is past the limit of {MAX_WINDOW:,}")
    if isinstance(parts, int) and (parts <= 0 or (isinstance(total, int) and total % parts)):
        raise ModelError(f"{what} ({total}) cannot be divided into {parts} equal parts")
    return total // parts


def float_type(first: Tensor, *_: Tensor | None, **__: Any) -> DType:
    """The type rule of operators that keep the type of a floating-point first input."""
    if first.dtype not in _FLOATS:
        raise ModelError(f"its input is {first.dtype}, and must be floating-point")
    return first.dtype


def shared_float_type(first: Tensor, *others: Tensor | None, **_: Any) -> DType:
    same_type(first, *others)
    return float_type(first)


def split_channels(shape: Shape, channels_last: bool) -> tuple[Dim, Dim, Shape]:
    """A shape's batch, channels, and spatial dimensions."""
    if len(shape) < 2:
        raise ModelError(f"shape {list(shape)} lacks a batch or a channel dimension")
    return (shape[0], shape[-1], shape[1:-1]) if channels_last else (shape[0], shape[1], shape[2:])


def join_channels(batch: Dim, channels: Dim, spatial: Shape, channels_last: bool) -> Shape:
    return (batch, *spatial, channels) if channels_last else (batch, channels, *spatial)


def channels_first(x: Array, channels_last: bool) -> Array:
    return np.moveaxis(x, -1, 1) if channels_last else x


def restore_channels(y: Array, like: Array, channels_last: bool) -> Array:
    """A channels-first result, in the layout and type of the input it was computed from."""
    return np.ascontiguousarray(np.moveaxis(y, 1, -1) if channels_last else y, like.dtype)


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank` dimensions."""
    return values.reshape(values.size, *[1] * (rank - 1 - axis))
