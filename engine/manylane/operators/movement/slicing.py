"""Cutting, joining, repeating and padding."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, DType, Shape, Tensor, Unknown
from manylane.graph.dims import broadcast, ceil_div, differ, maximum, minimum, unknown
from manylane.operators.arguments import constants, normalize_axes, normalize_axis, region, with_dim
from manylane.operators.checks import data_then_integers, expect_integers, expect_scalar, same_type
from manylane.operators.definition import operator
from manylane.operators.traits import ALONG_AXIS, MOVES, REPEATERS
from manylane.tracing import surely, where

PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]

_FAR = 2**31 - 1
"""Exporters write "to the end" as the largest int32 or int64."""
_LONGEST_STEP = 1 << 40  # a longer one takes no fewer elements, and sums with it would overflow


class Span(NamedTuple):
    """The indices `start + step * i` for `i` below `length`, which are all within the axis."""

    start: Dim
    step: int
    length: Dim


def slice_spans(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> list[Span]:
    """What a Slice takes from each axis of `x`."""
    dims, firsts, lasts = x.dims, starts.ints(), ends.ints()
    chosen = normalize_axes(range(len(firsts)) if axes is None else axes.ints(), len(dims))
    strides = [1] * len(firsts) if steps is None else [int(step) for step in steps.ints()]
    if not len(firsts) == len(lasts) == len(chosen) == len(strides):
        raise ModelError("starts, ends, axes and steps have different lengths")
    strides = [min(max(step, -_LONGEST_STEP), _LONGEST_STEP) for step in strides]
    if 0 in strides:
        raise ModelError("a step is zero")
    spans = [Span(0, 1, dim) for dim in dims]
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        try:
            spans[axis] = _span(dims[axis], start, end, step)
        except Unknown:
            spans[axis] = Span(unknown(), step, unknown())
    return spans


def _span(size: Dim, start: Dim, end: Dim, step: int) -> Span:
    if step > 0:
        start, end = _position(start, size, 0, size), _position(end, size, 0, size)
        length = ceil_div(end - start, step)
    else:
        start, end = _position(start, size, 0, size - 1), _position(end, size, -1, size - 1)
        length = minimum(ceil_div(start - end, -step), size)
    if step < 0 or not surely(start == 0):
        length = maximum(length, 0)
    # With at most one index the step is moot, and a huge one would overflow a kernel's stride.
    return Span(where(length == 0, 0, start), where((length == 0) | (length == 1), 1, step), length)


def _position(index: Dim, size: Dim, lowest: int, highest: Dim) -> Dim:
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= _FAR:
        return highest if index > 0 else lowest
    return where(index < 0, maximum(index + size, lowest), minimum(index, highest))


def slice_shape(*inputs: Any) -> Shape:
    return tuple([span.length for span in slice_spans(*inputs)])


@operator(
    "Slice", shape=slice_shape, dtype=data_then_integers, shaped_by=(1, 2, 3, 4), traits=(MOVES,)
)
def slice_(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    spans = slice_spans(*constants(x, starts, ends, axes, steps))
    begun = x[region(slice(span.start, None, span.step) for span in spans)]
    return begun[region(slice(span.length) for span in spans)]


def concat_shape(first: Tensor, *others: Tensor, axis: int) -> Shape:
    dims = list(first.dims)
    axis = normalize_axis(axis, len(dims))
    for other in others:
        fits = other.rank == len(dims)
        for position, dim in enumerate(other.dims if fits else ()):
            if position == axis:
                dims[position] += dim
            elif dim != dims[position]:
                fits = fits and not differ(dim, dims[position])
                dims[position] = dim if isinstance(dim, int) else dims[position]
        if not fits:
            shapes = f"{list(first.dims)} and {list(other.dims)}"
            raise ModelError(f"shapes {shapes} cannot be joined along axis {axis}")
    return tuple(dims)


@operator("Concat", shape=concat_shape, dtype=same_type, traits=(MOVES,))
def concat(first: Array, *others: Array, axis: int) -> Array:
    return np.concatenate([first, *others], axis)


def split_shapes(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Shape]:
    axis = normalize_axis(axis, x.rank)
    total = x.dims[axis]
    if num_outputs not in (None, output_count):
        raise ModelError(f"num_outputs is {num_outputs}, and it has {output_count} outputs")
    if sizes is None:
        each = ceil_div(total, output_count)
        parts = [each] * (output_count - 1) + [total - each * (output_count - 1)]
    else:
        parts = sizes.ints()
    negative = any(isinstance(part, int) and part < 0 for part in parts)
    if negative or len(parts) != output_count or differ(sum(parts), total):
        raise ModelError(f"length {total} cannot be split into {output_count} parts of {parts}")
    return [with_dim(x.dims, axis, part) for part in parts]


@operator(
    "Split",
    shape=split_shapes,
    dtype=data_then_integers,
    shaped_by=(1,),
    traits=(ALONG_AXIS, MOVES),
)
def split(
    x: Array,
    sizes: Array | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    shapes = split_shapes(
        *constants(x, sizes), axis=axis, num_outputs=num_outputs, output_count=output_count
    )
    return tuple(np.split(x, np.cumsum([int(shape[axis]) for shape in shapes])[:-1], axis))


def expand_shape(x: Tensor, target: Tensor) -> Shape:
    return broadcast(x.dims, tuple(target.ints()))


@operator(
    "Expand",
    shape=expand_shape,
    dtype=data_then_integers,
    shaped_by=(1,),
    traits=(MOVES, REPEATERS),
)
def expand(x: Array, target: Array) -> Array:
    return np.broadcast_to(x, [*map(int, expand_shape(*constants(x, target)))]).copy()


def tile_shape(x: Tensor, repeats: Tensor) -> Shape:
    counts = repeats.ints()
    if len(counts) != x.rank or any(isinstance(count, int) and count < 0 for count in counts):
        raise ModelError(f"shape {list(x.dims)} cannot be repeated {counts} times")
    return tuple(dim * count for dim, count in zip(x.dims, counts, strict=True))


@operator(
    "Tile", shape=tile_shape, dtype=data_then_integers, shaped_by=(1,), traits=(MOVES, REPEATERS)
)
def tile(x: Array, repeats: Array) -> Array:
    return np.tile(x, repeats.ravel().tolist())


def pad_widths(x: Tensor, pads: Tensor, axes: Tensor | None = None) -> list[tuple[Dim, Dim]]:
    """What a Pad adds before and after each axis of `x`. Negative widths crop, and do so first."""
    chosen = range(x.rank) if axes is None else normalize_axes(axes.ints(), x.rank)
    amounts = pads.ints()
    if len(amounts) != 2 * len(chosen):
        raise ModelError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for position, axis in enumerate(chosen):
        size, before, after = x.dims[axis], amounts[position], amounts[position + len(chosen)]
        kept = size + minimum(before, 0) + minimum(after, 0)
        overruns = isinstance(kept, int) and kept < 0  # into the other side's padding
        widths[axis] = where(overruns, (-size, size + before + after), (before, after))
    return widths


def pad_shape(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: PadMode = "constant",
) -> Shape:
    expect_scalar(value, "the padding value")
    dims = []
    for size, (before, after) in zip(x.dims, pad_widths(x, pads, axes), strict=True):
        dims.append(size + before + after)
        kept = size + minimum(before, 0) + minimum(after, 0)
        if isinstance(kept, int) and kept < 0:
            raise ModelError(f"pads of {pads.ints()} crop more than shape {list(x.dims)} has")
        if mode != "constant" and isinstance(dims[-1], int) and (kept == 0) & (dims[-1] != 0):
            raise ModelError(f"an axis without elements cannot be padded in {mode} mode")
    return tuple(dims)


def pad_type(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, **_: Any
) -> DType:
    expect_integers(pads, axes)
    return same_type(x, value)


@operator("Pad", shape=pad_shape, dtype=pad_type, shaped_by=(1, 3))
def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: PadMode = "constant",
) -> Array:
    widths = np.array(pad_widths(*constants(x, pads, axes)), np.int64).reshape(-1, 2)
    crops, growth = np.maximum(-widths, 0), np.maximum(widths, 0)
    x = x[region(map(slice, crops[:, 0], x.shape - crops[:, 1]))]
    if not growth.any():
        return x
    if mode != "constant":
        return np.pad(x, growth, mode)
    blank = "" if x.dtype.kind == "O" else 0
    result = np.full(x.shape + growth.sum(1), blank if value is None else value.flat[0], x.dtype)
    result[tuple(map(slice, growth[:, 0], growth[:, 0] + x.shape))] = x
    return result


def center_crop_pad_shape(x: Tensor, target: Tensor, *, axes: tuple[int, ...] | None) -> Shape:
    chosen = range(x.rank) if axes is None else normalize_axes(axes, x.rank)
    if len(target.ints()) != len(chosen):
        raise ModelError(f"{len(chosen)} axes cannot take the lengths {target.ints()}")
    lengths = dict(zip(chosen, target.ints(), strict=True))
    return tuple(lengths.get(axis, dim) for axis, dim in enumerate(x.dims))


@operator("CenterCropPad", shape=center_crop_pad_shape, dtype=data_then_integers, shaped_by=(1,))
def center_crop_pad(x: Array, target: Array, *, axes: tuple[int, ...] | None = None) -> Array:
    change = np.array(center_crop_pad_shape(*constants(x, target), axes=axes)) - x.shape
    before = np.sign(change) * (np.abs(change) // 2)
    return pad(x, np.concatenate([before, change - before]))
