"""The geometry of sliding windows, which convolutions, pools and their kernels share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from manylane.errors import ModelError
from manylane.graph import Array, Dim, Shape
from manylane.graph.dims import ceil_div, maximum, minimum
from manylane.limits import MAX_WINDOW
from manylane.operators.application import check_size

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Ints: TypeAlias = Sequence[int] | None
Region: TypeAlias = tuple[EllipsisType | slice, ...]


class Window(NamedTuple):
    """Along each axis, tap `k` of position `i` lies at `i * stride + k * dilation - before`.

    `after` is the declared padding: with `ceil_mode`, the last window may reach past it.
    `before`, `after` and `output` are numbers if the spatial shape is.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Any, ...]
    after: tuple[Any, ...]
    output: tuple[Any, ...]


def window(
    spatial_shape: Shape,
    kernel_shape: Sequence[Dim],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """The checked geometry of a window that slides over `spatial_shape`."""
    rank = len(spatial_shape)
    kernel, steps, gaps, margins = _checked(rank, kernel_shape, strides, dilations, pads, auto_pad)
    axes = []
    for axis, size in enumerate(spatial_shape):
        stride, span = steps[axis], (kernel[axis] - 1) * gaps[axis] + 1
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            total = maximum((count - 1) * stride + span - size, 0)
            axes.append((*_split_padding(total, auto_pad), count))
        else:
            before, after = margins[axis], margins[rank + axis]
            axes.append((before, after, _positions(size, span, stride, before, after, ceil_mode)))
    return Window(kernel, steps, gaps, *zip(*axes, strict=True))


def transposed_window(
    spatial_shape: Shape,
    kernel_shape: Sequence[Dim],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Window:
    """The geometry of a transposed convolution: positions are the input's, taps the output's.

    `before` and `after` are what is cut off the full result, and are negative where it is extended.
    """
    rank = len(spatial_shape)
    kernel, steps, gaps, margins = _checked(rank, kernel_shape, strides, dilations, pads, auto_pad)
    extras = _per_axis("output_padding", output_padding, rank, least=0)
    if output_shape and len(output_shape) not in (rank, rank + 2):
        raise ModelError(f"output_shape {list(output_shape)} does not fit {rank} spatial axes")
    axes = []
    for axis, size in enumerate(spatial_shape):
        full = (size - 1) * steps[axis] + (kernel[axis] - 1) * gaps[axis] + 1 + extras[axis]
        before: Dim
        after: Dim
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * steps[axis]
            before = _split_padding(maximum(full - wanted, 0), auto_pad)[0]
            after = full - wanted - before
        else:
            before, after = margins[axis], margins[rank + axis]
        count = full - before - after
        if isinstance(count, int) and count < 0:
            raise ModelError(f"spatial axis {axis} of the output would have length {count}")
        axes.append((before, after, count))
    return Window(kernel, steps, gaps, *zip(*axes, strict=True))


def taps(
    geometry: Window, positions: Sequence[int], image: Sequence[int]
) -> Iterator[tuple[int, Region, Region]]:
    """For each tap: its flat index, the positions at which it is inside the image, and where."""
    per_axis = []
    for axis, (count, size) in enumerate(zip(positions, image, strict=True)):
        stride, weight = geometry.strides[axis], math.prod(geometry.kernel[axis + 1 :])
        found = []
        for tap in range(geometry.kernel[axis]):
            offset = tap * geometry.dilations[axis] - geometry.before[axis]
            first, end = max(0, -(offset // stride)), min(count, -((offset - size) // stride))
            if first < end:
                pixels = slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)
                found.append((tap * weight, slice(first, end), pixels))
        per_axis.append(found)
    for combination in itertools.product(*per_axis):
        indices, at, pixels_at = zip(*combination, strict=True)
        yield sum(indices), (..., *at), (..., *pixels_at)


def unfold(x: Array, geometry: Window) -> Array:
    """[batch, channels, *image] to [batch, channels, taps, *positions], padded with zeros."""
    shape = (*x.shape[:2], math.prod(geometry.kernel), *geometry.output)
    check_size(shape, x.itemsize)
    columns = np.zeros(shape, x.dtype)
    for tap, positions, pixels in taps(geometry, geometry.output, x.shape[2:]):
        columns[:, :, tap][positions] = x[pixels]
    return columns


def fold(columns: Array, geometry: Window, image: Sequence[int]) -> Array:
    """The transpose of `unfold`: each tap's values are added to the pixels that it lies on."""
    y = np.zeros((*columns.shape[:2], *image), columns.dtype)
    for tap, positions, pixels in taps(geometry, columns.shape[3:], image):
        y[pixels] += columns[:, :, tap][positions]
    return y


def _positions(size: Dim, span: int, stride: int, before: int, after: int, ceil_mode: int) -> Dim:
    room = size + before + after - span
    if ceil_mode and (stride > 1 or after >= span):
        # A window that would start in the trailing padding is left out.
        count = minimum(ceil_div(room, stride) + 1, ceil_div(size + before, stride))
    else:
        count = room // stride + 1
    if isinstance(count, int) and count <= 0:
        if size != 0:
            raise ModelError(f"a window of {span} does not fit a padded length of {room + span}")
        return 0
    return count


def _split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _checked(
    rank: int, kernel_shape: Sequence[Dim], strides: Ints, dilations: Ints, pads: Ints, mode: str
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    if not rank or len(kernel_shape) != rank:
        raise ModelError(f"kernel {list(kernel_shape)} does not fit {rank} spatial axes")
    kernel = _per_axis("kernel", [int(size) for size in kernel_shape], rank, least=1)
    if math.prod(kernel) > MAX_WINDOW:
        raise ModelError(f"kernel {list(kernel)} is past the limit of {MAX_WINDOW:,} elements")
    margins = _per_axis("pads", pads, 2 * rank, least=0)
    steps = _per_axis("strides", strides, rank, least=1)
    gaps = _per_axis("dilations", dilations, rank, least=1)
    # Exporters write `pads` beside `auto_pad`, which takes precedence in every engine.
    return kernel, steps, gaps, margins if mode == "NOTSET" else (0,) * (2 * rank)


def _per_axis(name: str, values: Ints, count: int, *, least: int) -> tuple[int, ...]:
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least or max(values) > MAX_WINDOW:
        raise ModelError(
            f"{name} is {list(values)}, and must be {count} numbers from {least} to {MAX_WINDOW:,}"
        )
    return tuple(values)
