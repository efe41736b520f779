"""Operators that read a shape, or give the same elements another one."""

from __future__ import annotations

import math

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, Shape, Tensor, Unknown, Value
from manylane.graph.dims import differ, maximum, nonnegative, unknown, vanishes_with
from manylane.operators.arguments import constants, normalize_axes, normalize_axis, with_dim
from manylane.operators.checks import data_then_integers
from manylane.operators.definition import always, operator, same_shape
from manylane.operators.traits import BIT_EXACT, ELEMENTWISE, MOVES, RESHAPES, SHAPE_READERS


@operator(
    "Identity", shape=same_shape, kind=lambda x: x.kind, traits=(ELEMENTWISE, MOVES, BIT_EXACT)
)
def identity(x: Value) -> Value:
    return x


def shape_shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Shape:
    return (unknown() if x.shape is None else len(x.shape[start:end]),)


@operator("Shape", shape=shape_shape, dtype=always(np.int64), traits=(SHAPE_READERS,))
def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", shape=lambda x: (), dtype=always(np.int64), traits=(SHAPE_READERS,))
def size(x: Array) -> Array:
    return np.array(x.size, np.int64)


def reshape_shape(x: Tensor, target: Tensor, *, allowzero: int = 0) -> Shape:
    wanted = target.ints()
    if x.shape is None:
        least = 0 if allowzero else 1
        return tuple(dim if nonnegative(dim - least) else unknown() for dim in wanted)
    dims = wanted
    if not allowzero and 0 in wanted:
        if 0 in wanted[x.rank :]:
            raise _cannot_reshape(x, wanted)
        dims = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(wanted)]
    if not all(isinstance(dim, int) for dim in wanted):
        dims = [_computed(x, dims, axis, allowzero) for axis in range(len(dims))]
    if -1 in dims:
        open_axis = dims.index(-1)
        before, after = dims[:open_axis], dims[open_axis + 1 :]
        rest = math.prod((*before, *after))
        if rest == 0:
            raise _cannot_reshape(x, wanted)
        dims = [*before, x.size // rest, *after]
        if not isinstance(dims[open_axis], int):
            return tuple(dims)
    if any(isinstance(dim, int) and dim < 0 for dim in dims) or differ(math.prod(dims), x.size):
        raise _cannot_reshape(x, wanted)
    return tuple(dims)


def _computed(x: Tensor, wanted: list[Dim], axis: int, allowzero: int) -> Dim:
    """What an element of the target stands for, given that it may turn out to be 0 or -1."""
    dim, rest = wanted[axis], math.prod(with_dim(tuple(wanted), axis))
    own = x.dims[axis] if axis < x.rank and not allowzero else 0
    if isinstance(dim, int) or dim == own:
        return dim
    if dim * rest == x.size and not vanishes_with(rest, dim):
        # Read as anything else it would not fit, unless another open dimension were 0 as well.
        return dim
    if not (nonnegative(dim) or dim in x.dims or -1 in wanted):
        return unknown()
    return dim if vanishes_with(own, dim) else dim + own * maximum(1 - dim, 0)


@operator(
    "Reshape", shape=reshape_shape, dtype=data_then_integers, shaped_by=(1,), traits=(RESHAPES,)
)
def reshape(x: Array, target: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(reshape_shape(*constants(x, target), allowzero=allowzero))


def flatten_shape(x: Tensor, *, axis: int = 1) -> Shape:
    if x.shape is None:
        return (unknown(), unknown())
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Flatten", shape=flatten_shape, traits=(RESHAPES,))
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(flatten_shape(Tensor.constant(x), axis=axis))


def squeeze_shape(x: Tensor, axes: Tensor | None = None) -> Shape:
    if axes is None:
        if not all(isinstance(dim, int) for dim in x.dims):
            raise Unknown
        return tuple(dim for dim in x.dims if dim != 1)
    dropped = {normalize_axis(axis, x.rank) for axis in axes.ints()}
    for axis in dropped:
        if differ(x.dims[axis], 1):
            raise ModelError(f"axis {axis} of shape {list(x.dims)} does not have length 1")
    return tuple(dim for axis, dim in enumerate(x.dims) if axis not in dropped)


@operator(
    "Squeeze", shape=squeeze_shape, dtype=data_then_integers, shaped_by=(1,), traits=(RESHAPES,)
)
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.reshape(squeeze_shape(*constants(x, axes)))


def unsqueeze_shape(x: Tensor, axes: Tensor) -> Shape:
    dims, added = list(x.dims), axes.ints()
    for axis in sorted(normalize_axes(added, len(dims) + len(added))):
        dims.insert(axis, 1)
    return tuple(dims)


@operator(
    "Unsqueeze", shape=unsqueeze_shape, dtype=data_then_integers, shaped_by=(1,), traits=(RESHAPES,)
)
def unsqueeze(x: Array, axes: Array) -> Array:
    return x.reshape(unsqueeze_shape(*constants(x, axes)))


def permutation(rank: int, perm: tuple[int, ...] | None) -> tuple[int, ...]:
    """For each axis of a Transpose's output, the axis of its input."""
    if perm is None:
        return tuple(reversed(range(rank)))
    if sorted(perm) != list(range(rank)):
        raise ModelError(f"perm {list(perm)} is not a permutation of {rank} axes")
    return tuple(perm)


def transpose_shape(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Shape:
    if x.shape is None and perm is not None:
        return tuple(unknown() for _ in permutation(len(perm), perm))
    dims = x.dims
    return tuple([dims[axis] for axis in permutation(len(dims), perm)])


@operator("Transpose", shape=transpose_shape, traits=(MOVES,))
def transpose(x: Array, *, perm: tuple[int, ...] | None = None) -> Array:
    return x.transpose(permutation(x.ndim, perm))


def _cannot_reshape(x: Tensor, wanted: list[Dim]) -> ModelError:
    return ModelError(f"shape {list(x.dims)} cannot be reshaped to {wanted}")
