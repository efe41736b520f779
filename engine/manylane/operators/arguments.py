"""Reading the arguments that many operators share: axes, scalars, indices, floats, channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from operator import index
from typing import Any, TypeVar, cast

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, DType, Shape, Tensor
from manylane.operators.elements import FLOATS, family

Function = TypeVar("Function", bound=Callable[..., Array])


def normalize_axis(axis: Dim, rank: int) -> int:
    """`axis`, counted from the front."""
    if not -rank <= index(axis) < rank:
        raise ModelError(f"axis {axis} is out of range for {rank} dimensions")
    return index(axis) % rank


def normalize_axes(axes: Iterable[Dim], rank: int) -> tuple[int, ...]:
    """`axes` in their own order, counted from the front. None may come twice."""
    result = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ModelError(f"axes {list(result)} name a dimension twice")
    return result


def scalar(tensor: Tensor) -> Any:
    """The only element of a tensor: a Python number, or a symbolic dimension."""
    values = tensor.ints()
    if len(values) != 1:
        raise ModelError(f"expected one value, and got {len(values)}")
    return values[0]


def whole(value: float, role: str) -> int:
    """`value` without its fraction."""
    if not abs(value) < math.inf:
        raise ModelError(f"{role} is {value}, and must be finite")
    return math.trunc(value)


def with_dim(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with one dimension replaced by any number of others."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def constants(*arrays: Array | None) -> list[Any]:
    """Arrays as tensors, so that a meaning can use what its shape rule uses."""
    return [None if array is None else Tensor.constant(array) for array in arrays]


def checked_indices(indices: Array, size: int) -> Array:
    """Indices into `size` elements, counted from the front."""
    indices = indices.astype(np.int64, copy=False)
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise ModelError(f"index {indices[outside][0]} is out of range [{-size}, {size - 1}]")
    return np.where(indices < 0, indices + size, indices)


def is_float(dtype: DType) -> bool:
    """True for the types of `ml_dtypes` too, which NumPy does not class as floats."""
    return family(dtype) is FLOATS


def widen(x: Array) -> Array:
    """Floats narrower than 32 bits as float32, and anything else as it is."""
    return x.astype(np.float32) if x.itemsize < 4 and is_float(x.dtype) else x


def widened(meaning: Function) -> Function:
    """Computes narrow floats in float32, and rounds once, to the type of the first input."""

    @functools.wraps(meaning)
    def compute(*inputs: Array | None, **attributes: Any) -> Array:
        result = meaning(*(None if x is None else widen(x) for x in inputs), **attributes)
        return np.asarray(result).astype(cast(Array, inputs[0]).dtype, copy=False)

    return cast(Function, compute)


def region(parts: Iterable[Any]) -> Any:
    """An index for the leading axes that gives an array, and not a scalar, even if it fixes all."""
    return *parts, ...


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
