"""Depthwise convolution, channels last, a few neighbours in a row at a time.

Arm multiplies bytes as 16-bit words. x86 has no quicker way to go lane by lane than in float32,
where their products and sums are whole numbers below 2**24, and so exactly those of integers.
"""

from typing import Any, TypeAlias

import numpy as np

from manylane.backends.cpu.ops.products.kernels.counts import by_count, even_parts
from manylane.backends.cpu.ops.products.kernels.finishing import (
    activate_pixels,
    copy_few,
    real_bytes,
    write_bytes,
    write_floats,
)
from manylane.backends.cpu.ops.products.kernels.staging import block_of, taps_that_reach, zero_point
from manylane.backends.cpu.ops.products.records import Axis, DepthwiseStep, Levels
from manylane.backends.cpu.vectors import (
    LANES,
    TARGET,
    Floats,
    Pointer,
    Vector,
    address,
    convert,
    fma,
    inline,
    kernel,
    load,
    local,
    prefetch,
    splat,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.shuffles import rearranger
from manylane.backends.cpu.weights.formats import BIAS, SCALE, Format

PIXELS = 8
HEADER = Format.LANEWISE.header_rows * LANES
Taps: TypeAlias = tuple[int, int, int, int]
"""The first and the end of some taps, how many there are in all, and the elements between two."""


def depthwise(
    taps: int, stride: int, dilation: int, narrow: bool, integers: bool, group: int
) -> Entry:
    """Weights are panels of one vector of channels, of which the last ends at the last channel.

    The first three options describe the width axis, whose padding is less than a window. If they
    are zero, the axis may be anything. `narrow` is for fewer channels than a vector has. A filter
    reads all the channels of its `group`, and has a vector of weights for each at each tap.
    """
    source_type = np.uint8 if integers else np.float32
    in_words = integers and TARGET.is_neon
    widen = _words if in_words else real_bytes if integers else inline(lambda x, _: x)

    @inline
    def read(place: Any, channels: int, levels: Levels) -> Vector:
        return widen(load(place, channels) if narrow else load(place), levels)

    add_tap = _add_words if in_words else _adder(group, group)
    tap_floats = LANES // 2 if in_words else group * LANES
    methods = read, add_tap, tap_floats
    add_row = _shared_row(*methods, taps, stride, dilation) if taps else _any_row(*methods)
    run_pixels = by_count(_pixels(add_row, tap_floats, narrow, integers, in_words), PIXELS)

    @kernel
    def run(item: int, p: DepthwiseStep) -> None:
        height, width, channels, levels = p.height, p.width, p.channels, p.levels
        rest, strip = divmod(item, width.blocks)
        plane, band = divmod(rest, height.blocks)
        image, layer = divmod(plane, p.depth.outputs)
        ys, xs = block_of(height, band), block_of(width, strip)
        scales, at = p.rescaling.scales, image * p.rescaling.per_image
        levels = Levels(zero_point(levels, p.rescaling.zeros, at), levels.flip)
        scale = scales[at] if address(scales) else np.float32(1)
        factors = scale, levels, p.ending.itemsize, p.ending.low, p.ending.high, p.fetches
        parts, size, larger = even_parts(xs[1], PIXELS)
        line = width.size * channels
        front, layers = _taps_inside(p.depth, layer, height.size * line)
        for row in range(ys[0], ys[0] + ys[1]):
            top, rows = _taps_inside(height, row, line)
            start = ((image * p.depth.size + front) * height.size + top) * line
            pixel_bytes = channels * p.ending.itemsize
            source = typed(p.x, source_type) + start
            target = p.y + (plane * height.outputs + row) * width.outputs * pixel_bytes
            column = xs[0]
            for part in range(parts):
                count, left = size + (part < larger), column * width.stride - width.before
                places = source + left * channels, target + column * pixel_bytes
                run_pixels(
                    count, (places, left, width, (layers, rows), p.weights, channels, factors)
                )
                activate_pixels(p.ending, places[1], count, channels, p.slopes)
                column += count

    return run


@inline
def _taps_inside(axis: Axis, output: int, pitch: int) -> tuple[int, Taps]:
    """Where a window starts, and which of its taps are not in the padding."""
    start, (first, end) = output * axis.stride - axis.before, taps_that_reach(axis, (output, 1))
    return start, (first, end, axis.taps, pitch * axis.dilation)


@inline
def _words(x: Vector, levels: Levels) -> Vector:
    return (convert(x, np.int16) ^ levels.flip) - levels.zero


@inline
def _add_words(total: Vector, value: Vector, weights: Floats) -> Vector:
    return total + convert(value, np.int32) * convert(load(typed(weights, np.int16)), np.int32)


def _adder(group: int, members: int) -> Any:
    """Makes `add(total, value, weights)`, for the first so many members of each group."""
    if not members:
        return inline(lambda total, _value, _weights: total)
    add_earlier, at = _adder(group, members - 1), (members - 1) * LANES
    share = rearranger([lane - lane % group + members - 1 for lane in range(LANES)])

    @inline
    def add(total: Vector, value: Vector, weights: Floats) -> Vector:
        return fma(share(value), load(weights + at), add_earlier(total, value, weights))

    return add


def _shared_row(read: Any, add: Any, tap_floats: int, taps: int, stride: int, dilation: int) -> Any:
    """Each input is loaded once, for all the windows that it lies in."""
    reach = (taps - 1) * dilation

    @inline
    def add_row(sums: Any, count: int, x: Any, left: int, width: Axis, reading: Any) -> None:
        (weights, channels, levels), loads = reading, (count - 1) * stride + reach + 1
        for column in range(loads):
            if column < reach and left + column < 0:
                continue
            if column >= loads - reach and left + column >= width.size:
                continue
            value = read(x + column * channels, channels, levels)
            for tap in range(taps):
                pixel, rest = divmod(column - tap * dilation, stride)
                if rest == 0 and 0 <= pixel < count:
                    sums[pixel] = add(sums[pixel], value, weights + tap * tap_floats)

    return add_row


def _any_row(read: Any, add: Any, tap_floats: int) -> Any:
    @inline
    def add_row(sums: Any, count: int, x: Any, left: int, width: Axis, reading: Any) -> None:
        weights, channels, levels = reading
        span, step = (count - 1) * width.stride, width.stride * channels
        for tap in range(width.taps):
            column, weight = left + tap * width.dilation, weights + tap * tap_floats
            first = x + tap * width.dilation * channels
            if 0 <= column < width.size - span:
                for pixel in range(count):
                    value = read(first + pixel * step, channels, levels)
                    sums[pixel] = add(sums[pixel], value, weight)
            elif -span <= column < width.size:
                for pixel in range(count):
                    if 0 <= column + pixel * width.stride < width.size:
                        value = read(first + pixel * step, channels, levels)
                        sums[pixel] = add(sums[pixel], value, weight)

    return add_row


def _pixels(add_row: Any, tap_floats: int, narrow: bool, integers: bool, in_words: bool) -> Any:
    sum_type = np.int32 if in_words else np.float32

    @inline
    def pixels(
        count: int,
        places: tuple[Any, Pointer],
        left: int,
        width: Axis,
        taps: tuple[Taps, Taps],
        panel: Floats,
        channels: int,
        factors: tuple[float, Levels, int, float, float, int],
    ) -> None:
        """A constant `count` of pixels, for all channels. Taps in the padding are skipped."""
        (x, y), ((front, back, deep, layer_step), (first, end, tall, row_step)) = places, taps
        scale, levels, itemsize, low, high, fetches = factors
        zero = splat(np.float32(0))
        totals, sums = local(splat(sum_type(0)), PIXELS), local(zero, PIXELS)
        spare = typed(local(zero, 1), np.uint8)
        for vector in range(0, channels, LANES):
            channel = 0 if narrow else min(vector, channels - LANES)
            bias = load(panel + BIAS * LANES)
            for pixel in range(count):
                totals[pixel] = convert(zero if integers else bias, sum_type)
            for pixel in range(count if fetches else 0):
                prefetch(x + (end * row_step + pixel * width.stride * channels + channel))
                prefetch(y + itemsize * ((pixel + PIXELS) * channels + channel))
            for layer in range(front, back):
                for row in range(first, end):
                    weights = panel + (HEADER + (layer * tall + row) * width.taps * tap_floats)
                    source = x + (layer * layer_step + row * row_step + channel)
                    add_row(totals, count, source, left, width, (weights, channels, levels))
            for pixel in range(count):
                sums[pixel] = convert(totals[pixel], np.float32)
                if integers:
                    sums[pixel] = fma(sums[pixel], load(panel + SCALE * LANES) * scale, bias)
            if integers and itemsize == 1:
                for pixel in range(count):
                    target = y + (pixel * channels + channel)
                    write_bytes(spare if narrow else target, sums + pixel, 1, low, high)
                    if narrow:
                        copy_few(target, spare, channels)
            else:
                for pixel in range(count):
                    target = y + 4 * (pixel * channels + channel)
                    write_floats(spare if narrow else target, sums + pixel, 1, low, high)
                    if narrow:
                        copy_few(target, spare, 4 * channels)
            panel += HEADER + deep * tall * width.taps * tap_floats

    return pixels
