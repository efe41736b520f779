"""What rules demand of their inputs: ranks, shapes and element types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from manylane.errors import ModelError
from manylane.graph import Dim, DType, Shape, Tensor
from manylane.graph.dims import differ
from manylane.limits import MAX_WINDOW
from manylane.operators.arguments import normalize_axes
from manylane.operators.elements import Elements, family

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


def expect_scalar(tensor: Tensor | None, role: str) -> None:
    """Checks the size alone, for an input whose value the shape rule does not need."""
    if tensor is not None and tensor.shape is not None and differ(tensor.size, 1):
        raise ModelError(f"{role} must be one value, and has shape {list(tensor.shape)}")


def expect_integers(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dtype.kind not in "iu":
            raise ModelError(f"input {tensor.name!r} must hold integers, not {tensor.dtype}")


def expect_family(dtype: DType | None, allowed: Elements, role: str) -> None:
    """For an element type that an attribute gives, if it gives one."""
    if dtype is not None and not ((found := family(dtype)) and found in allowed):
        raise ModelError(f"{role} is {dtype}, and must be a type of {allowed}")


def same_type(*tensors: Tensor | None, **_: Any) -> DType:
    """The type rule of operators whose inputs must all have one element type."""
    first, *others = (tensor.dtype for tensor in tensors if tensor is not None)
    for other in others:
        if other != first:
            raise ModelError(f"its inputs have different element types, {first} and {other}")
    return first


def data_then_integers(data: Tensor, *integers: Tensor | None, **_: Any) -> DType:
    """The type rule of operators that rearrange `data` as their other inputs say."""
    expect_integers(*integers)
    return data.dtype


def given_or_like(x: Tensor, *, dtype: DType | None = None, **_: Any) -> DType:
    return x.dtype if dtype is None else dtype


def along_axes_shape(
    x: Tensor, *, axis: int = 0, axes: Sequence[int] | None = None, **_: Any
) -> Shape:
    normalize_axes((axis,) if axes is None else axes, x.rank)
    return x.dims
