"""Reductions and running totals along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Shape, Tensor
from manylane.operators.arguments import constants, normalize_axis, widen, widened, with_dim
from manylane.operators.checks import along_axes_shape, data_then_integers, expect_scalar
from manylane.operators.definition import always, operator
from manylane.operators.elements import BOOLEANS, FLOATS, NUMBERS, ORDERED
from manylane.operators.traits import ALONG_AXIS, REDUCTIONS

Axes: TypeAlias = tuple[int, ...]
Reducer: TypeAlias = Callable[[Array, Axes], Array]


def reduction_axes(x: Tensor, axes: Tensor | None = None, noop_with_empty_axes: int = 0) -> Axes:
    """The axes that a Reduce operator removes, in ascending order."""
    if axes is None or axes.size == 0:
        return () if noop_with_empty_axes else tuple(range(x.rank))
    return tuple(sorted({normalize_axis(axis, x.rank) for axis in axes.ints()}))


def reduce_shape(
    x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Shape:
    reduced = reduction_axes(x, axes, noop_with_empty_axes)
    if keepdims:
        return tuple([1 if axis in reduced else dim for axis, dim in enumerate(x.dims)])
    return tuple([dim for axis, dim in enumerate(x.dims) if axis not in reduced])


def _sum(x: Array, axes: Axes) -> Array:
    return np.asarray(np.sum(x, axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True))


def _mean(x: Array, axes: Axes) -> Array:
    return _sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _extremes(x: Array) -> tuple[Any, Any]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)


def _max(x: Array, axes: Axes) -> Array:
    return np.max(x, axes, keepdims=True, initial=_extremes(x)[0])


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = x.astype(np.float64)
    peak = np.nan_to_num(_max(x, axes), posinf=0, neginf=0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.float64), axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _max,
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: np.min(x, axes, keepdims=True, initial=_extremes(x)[1]),
    "ReduceProd": lambda x, axes: np.prod(x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduction(reducer: Reducer) -> Callable[..., Array]:
    def reduce(
        x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        data, listed = constants(x, axes)
        reduced = reduction_axes(data, listed, noop_with_empty_axes)
        result = reducer(x, reduced)
        return result if keepdims else np.squeeze(result, reduced)

    return widened(reduce)


_REDUCTION: dict[str, Any] = {"shape": reduce_shape, "dtype": data_then_integers, "shaped_by": (1,)}
for _name, _reducer in REDUCERS.items():
    operator(_name, **_REDUCTION, takes=(ORDERED,), traits=(REDUCTIONS,))(_reduction(_reducer))


def arg_shape(x: Tensor, *, axis: int = 0, keepdims: int = 1, **_: Any) -> Shape:
    axis = normalize_axis(axis, x.rank)
    if x.dims[axis] == 0:
        raise ModelError(f"axis {axis} of shape {list(x.dims)} has no element to choose")
    return with_dim(x.dims, axis, 1) if keepdims else with_dim(x.dims, axis)


def _search(find: Callable[..., Array]) -> Callable[..., Array]:
    def search(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        ordered = np.flip(x, axis) if select_last_index else x
        found = find(widen(ordered), axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)

    return search


_SEARCH: dict[str, Any] = {"shape": arg_shape, "dtype": always(np.int64), "takes": (ORDERED,)}
operator("ArgMax", **_SEARCH, traits=(ALONG_AXIS,))(_search(np.argmax))
operator("ArgMin", **_SEARCH, traits=(ALONG_AXIS,))(_search(np.argmin))


def running_shape(x: Tensor, axis: Tensor, **_: Any) -> Shape:
    expect_scalar(axis, "the axis")
    if axis.value is not None:
        normalize_axis(axis.value.item(), x.rank)
    return x.dims


def _running(function: np.ufunc) -> Callable[..., Array]:
    def accumulate(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        along, order = normalize_axis(axis.item(), x.ndim), -1 if reverse else 1
        totals = function.accumulate(np.moveaxis(x, along, 0)[::order])
        if exclusive:
            totals = np.roll(totals, 1, axis=0)
            totals[:1] = function.identity
        return np.moveaxis(totals[::order], 0, along)

    return widened(accumulate)


operator("CumSum", shape=running_shape, dtype=data_then_integers, takes=(NUMBERS | BOOLEANS,))(
    _running(np.add)
)
operator("CumProd", shape=running_shape, dtype=data_then_integers, takes=(NUMBERS | BOOLEANS,))(
    _running(np.multiply)
)


@operator("LogCumSumExp", shape=along_axes_shape, takes=(FLOATS,))
@widened
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, axis)
