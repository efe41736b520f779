"""Depthwise convolution, channels last, a few neighbours in a row at a time.

Bytes are multiplied in float32 lanes too. Their products and sums are whole numbers below 2**24,
so the arithmetic is exactly that of integers, and x86 has no quicker way to go lane by lane.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.finishing import (
    activate_pixels,
    copy_few,
    real_bytes,
    write_bytes,
    write_floats,
)
from manylane.backends.cpu.ops.products.kernels.registers import by_count, even_parts
from manylane.backends.cpu.ops.products.kernels.staging import block_of, zero_point
from manylane.backends.cpu.ops.products.records import Axis, DepthwiseStep, Levels
from manylane.backends.cpu.vectors import (
    LANES,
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
    splat,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.weights.formats import BIAS, SCALE, Format

PIXELS = 8
HEADER = Format.LANEWISE.header_rows * LANES


def depthwise(taps: int, stride: int, dilation: int, narrow: bool, integers: bool) -> Entry:
    """Weights are panels of one vector of channels, of which the last ends at the last channel.

    The first three options describe the width axis, whose padding is less than a window. If they
    are zero, the axis may be anything. `narrow` is for fewer channels than a vector has.
    """
    source_type = np.uint8 if integers else np.float32

    @inline
    def read(place: Any, channels: int, levels: Levels) -> Vector:
        value = load(place, channels) if narrow else load(place)
        return real_bytes(value, levels) if integers else convert(value, np.float32)

    add_row = _shared_row(read, taps, stride, dilation) if taps else _any_row(read)
    run_pixels = by_count(_pixels(add_row, narrow, integers), PIXELS)

    @kernel
    def run(item: int, p: DepthwiseStep) -> None:
        height, width, channels, levels = p.height, p.width, p.channels, p.levels
        rest, strip = divmod(item, width.blocks)
        image, band = divmod(rest, height.blocks)
        ys, xs = block_of(height, band), block_of(width, strip)
        scales, at = p.rescaling.scales, image * p.rescaling.per_image
        levels = Levels(zero_point(levels, p.rescaling.zeros, at), levels.flip)
        scale = scales[at] if address(scales) else np.float32(1)
        factors = scale, levels, p.ending.itemsize, p.ending.low, p.ending.high
        parts, size, larger = even_parts(xs[1], PIXELS)
        line = width.size * channels
        for row in range(ys[0], ys[0] + ys[1]):
            top = row * height.stride - height.before
            first, end = 0, height.taps
            while first < end and top + first * height.dilation < 0:
                first += 1
            while first < end and top + (end - 1) * height.dilation >= height.size:
                end -= 1
            rows = first, end, height.taps, line * height.dilation
            start = typed(p.x, source_type) + (image * height.size + top) * line
            pixel_bytes = channels * p.ending.itemsize
            target = p.y + (image * height.outputs + row) * width.outputs * pixel_bytes
            column = xs[0]
            for part in range(parts):
                count, left = size + (part < larger), column * width.stride - width.before
                places = start + left * channels, target + column * pixel_bytes
                run_pixels(count, (places, left, width, rows, p.weights, channels, factors))
                activate_pixels(p.ending, places[1], count, channels, p.slopes)
                column += count

    return run


def _shared_row(read: Any, taps: int, stride: int, dilation: int) -> Any:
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
                    sums[pixel] = fma(value, load(weights + tap * LANES), sums[pixel])

    return add_row


def _any_row(read: Any) -> Any:
    @inline
    def add_row(sums: Any, count: int, x: Any, left: int, width: Axis, reading: Any) -> None:
        weights, channels, levels = reading
        for tap in range(width.taps):
            weight = load(weights + tap * LANES)
            for pixel in range(count):
                column = pixel * width.stride + tap * width.dilation
                if 0 <= left + column < width.size:
                    value = read(x + column * channels, channels, levels)
                    sums[pixel] = fma(value, weight, sums[pixel])

    return add_row


def _pixels(add_row: Any, narrow: bool, integers: bool) -> Any:
    @inline
    def pixels(
        count: int,
        places: tuple[Any, Pointer],
        left: int,
        width: Axis,
        rows: tuple[int, int, int, int],
        panel: Floats,
        channels: int,
        factors: tuple[float, Levels, int, float, float],
    ) -> None:
        """A constant `count` of pixels, for all channels. Taps in the padding are skipped."""
        (x, y), (first, end, tall, row_step) = places, rows
        scale, levels, itemsize, low, high = factors
        zero = splat(np.float32(0))
        sums, spare = local(zero, PIXELS), typed(local(zero, 1), np.uint8)
        for vector in range(0, channels, LANES):
            channel = 0 if narrow else min(vector, channels - LANES)
            bias = load(panel + BIAS * LANES)
            for pixel in range(count):
                sums[pixel] = zero if integers else bias
            for row in range(first, end):
                reading = panel + HEADER + row * width.taps * LANES, channels, levels
                add_row(sums, count, x + (row * row_step + channel), left, width, reading)
            for pixel in range(count if integers else 0):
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
            panel += HEADER + tall * width.taps * LANES

    return pixels
