"""Reading and checking the arguments that many operators share: axes, scalars, indices, types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from operator import index
from typing import Any, TypeVar, cast

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, DType, Shape, Tensor
from manylane.graph.dims import differ
from manylane.operators.elements import FLOATS, Elements, family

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


def require_scalar(tensor: Tensor | None, role: str) -> None:
    """Checks the size alone, for an input whose value the shape rule does not need."""
    if tensor is not None and tensor.shape is not None and differ(tensor.size, 1):
        raise ModelError(f"{role} must be one value, and has shape {list(tensor.shape)}")


def require_shape(tensor: Tensor, shape: Shape, role: str) -> None:
    if tensor.rank != len(shape) or any(map(differ, tensor.dims, shape)):
        raise ModelError(f"{role} must have shape {list(shape)}, not {list(tensor.dims)}")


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


def same_type(*tensors: Tensor | None, **_: Any) -> DType:
    """The type rule of operators whose inputs must all have one element type."""
    first, *others = (tensor.dtype for tensor in tensors if tensor is not None)
    for other in others:
        if other != first:
            raise ModelError(f"its inputs have different element types, {first} and {other}")
    return first


def require_integers(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dtype.kind not in "iu":
            raise ModelError(f"input {tensor.name!r} must hold integers, not {tensor.dtype}")


def require_family(dtype: DType | None, allowed: Elements, role: str) -> None:
    """For an element type that an attribute gives, if it gives one."""
    if dtype is not None and not ((found := family(dtype)) and found in allowed):
        raise ModelError(f"{role} is {dtype}, and must be a type of {allowed}")


def data_then_integers(data: Tensor, *integers: Tensor | None, **_: Any) -> DType:
    """The type rule of operators that rearrange `data` as their other inputs say."""
    require_integers(*integers)
    return data.dtype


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
