"""Tensors made from a description: fills, ranges and masks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, DType, Shape, Tensor
from manylane.graph.dims import ceil_div, maximum
from manylane.operators.arguments import constants, is_float, normalize_axis, scalar, whole
from manylane.operators.checks import (
    data_then_integers,
    expect_integers,
    expect_rank,
    expect_scalar,
    given_or_like,
    same_type,
)
from manylane.operators.definition import operator
from manylane.operators.elements import ANYTHING, BOOLEANS, FLOAT32, QUANTIZED, REALS
from manylane.operators.traits import JUMPS, REPEATERS
from manylane.tracing import single


def fill_type(shape: Tensor, *, value: Array | None = None) -> DType:
    expect_integers(shape)
    if value is not None and value.size != 1:
        raise ModelError(f"the value must be one element, and has {value.size}")
    return FLOAT32 if value is None else value.dtype


def fill_shape(shape: Tensor, **_: Any) -> Shape:
    return tuple(shape.ints())


@operator("ConstantOfShape", shape=fill_shape, dtype=fill_type, shaped_by=(0,), traits=(REPEATERS,))
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    return np.full(shape.ravel().tolist(), np.float32(0) if value is None else value.reshape(()))


def range_shape(start: Tensor, limit: Tensor, delta: Tensor, **_: Any) -> Shape:
    first, last, step = scalar(start), scalar(limit), scalar(delta)
    if step == 0:
        raise ModelError("the step is zero")
    if is_float(start.dtype):
        # Subtracting in the tensors' own precision is what exporters count on.
        distance = last - first if start.dtype == np.float64 else single(last - first)
        if not abs(steps := distance / step) < math.inf:
            raise ModelError(f"there is no range from {first} to {last} in steps of {step}")
        return (maximum(math.ceil(steps), 0),)
    count = ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step)
    return (maximum(count, 0),)


@operator(
    "Range",
    shape=range_shape,
    dtype=same_type,
    shaped_by=(0, 1, 2),
    takes=(REALS,),
    traits=(JUMPS,),
)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: Any = FLOAT32) -> Array:
    """Floats are computed in float64, which is at least what any `stash_type` asks for."""
    (count,) = range_shape(*constants(start, limit, delta))
    first, step = (
        each.reshape(()).astype(np.float64 if is_float(each.dtype) else np.int64)
        for each in (start, delta)
    )
    return (first + np.arange(int(count)) * step).astype(start.dtype)


@operator("EyeLike", shape=lambda x, **_: expect_rank(x, "the input", 2), dtype=given_or_like)
def eye_like(x: Array, *, dtype: DType | None = None, k: int = 0) -> Array:
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype)


def trilu_shape(x: Tensor, k: Tensor | None = None, **_: Any) -> Shape:
    expect_scalar(k, "the diagonal")
    if x.rank < 2:
        raise ModelError(f"the input must hold matrices, and has shape {list(x.dims)}")
    return x.dims


@operator("Trilu", shape=trilu_shape, dtype=data_then_integers)
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    rows, columns = np.arange(x.shape[-2])[:, None], np.arange(x.shape[-1])
    diagonal = 0 if k is None else k.item()
    kept = columns - rows >= diagonal if upper else columns - rows <= diagonal
    return np.where(kept, x, np.array("" if x.dtype.kind == "O" else 0, x.dtype))


def one_hot_shape(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Shape:
    if values.size != 2 and isinstance(values.size, int):
        raise ModelError(f"the values must be [off, on], and have shape {list(values.dims)}")
    axis = normalize_axis(axis, indices.rank + 1)
    classes = whole(scalar(depth), "the depth") if is_float(depth.dtype) else scalar(depth)
    return (*indices.dims[:axis], classes, *indices.dims[axis:])


@operator(
    "OneHot",
    shape=one_hot_shape,
    dtype=lambda *inputs, **_: inputs[2].dtype,
    shaped_by=(1,),
    takes=(QUANTIZED | BOOLEANS, REALS, ANYTHING),
    traits=(JUMPS,),
)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    classes, wanted = int(depth.item()), indices.astype(np.int64)
    hot = np.where(wanted < 0, wanted + classes, wanted)[..., None] == np.arange(classes)
    return values.ravel()[np.moveaxis(hot, -1, axis).view(np.uint8)]
