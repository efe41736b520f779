"""Depthwise convolution, channels last, a few neighbours in a row at a time.

Bytes are multiplied in float32 lanes too. Their products and sums are whole numbers below 2**24,
so the arithmetic is exactly that of integers, and x86 has no quicker way to go lane by lane.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.finishing import ACTIVATIONS, copy_few, writer
from manylane.backends.cpu.ops.products.kernels.staging import block_of
from manylane.backends.cpu.ops.products.kernels.tile import by_count, even_parts
from manylane.backends.cpu.ops.products.records import ARITHMETIC, BIAS, SCALE, SLOPE, Axis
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

PIXELS = 8
HEADER = ARITHMETIC["lanewise"].header_rows * LANES


def depthwise(
    taps: int, stride: int, dilation: int, narrow: bool, activation: str, source: str, output: str
) -> Entry:
    """Weights are panels of one vector of channels, of which the last ends at the last channel.

    The first three options describe the width axis. With a `stride` of zero, windows share no
    loads and the axis may be anything; otherwise its padding is less than a window. `narrow` is
    for fewer channels than a vector has.
    """
    source_type, output_type = np.dtype(source).type, np.dtype(output).type
    run_pixels = by_count(
        _pixels(taps, stride, dilation, narrow, activation, source, output), PIXELS
    )

    @kernel
    def run(
        item: int,
        x: Pointer,
        weights: Floats,
        y: Pointer,
        height: Axis,
        width: Axis,
        channels: int,
        low: float,
        high: float,
        zero: int,
        scales: Floats,
        zeros: Pointer,
        per_image: int,
    ) -> None:
        rest, strip = divmod(item, width.blocks)
        image, band = divmod(rest, height.blocks)
        ys, xs = block_of(height, band), block_of(width, strip)
        centre = typed(zeros, source_type)[image * per_image] if address(zeros) else zero
        scale = scales[image * per_image] if address(scales) else np.float32(1)
        factors = scale, np.float32(centre), low, high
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
            start = typed(x, source_type) + (image * height.size + top) * line
            target = (
                typed(y, output_type) + (image * height.outputs + row) * width.outputs * channels
            )
            column = xs[0]
            for part in range(parts):
                count, left = size + (part < larger), column * width.stride - width.before
                places = start + left * channels, target + column * channels
                run_pixels(count, (places, left, width, rows, weights, channels, factors))
                column += count

    return run


def _pixels(
    taps: int, stride: int, dilation: int, narrow: bool, activation: str, source: str, output: str
) -> Any:
    write, activate, is_integer = writer(output), ACTIVATIONS[activation], source != "float32"
    output_type, itemsize = np.dtype(output).type, np.dtype(output).itemsize
    # Loads are numbered. Without sharing, each pixel's taps have numbers of their own.
    shares, step, gap = stride > 0, stride or taps, dilation if stride else 1
    reach = (taps - 1) * gap

    @inline
    def read(place: Any, channels: int, zero: float) -> Vector:
        value = load(place, channels) if narrow else load(place)
        return convert(value, np.float32) - zero if is_integer else convert(value, np.float32)

    @inline
    def pixels(
        count: int,
        places: tuple[Any, Any],
        left: int,
        width: Axis,
        rows: tuple[int, int, int, int],
        panel: Floats,
        channels: int,
        factors: tuple[float, float, float, float],
    ) -> None:
        """A constant `count` of pixels, for all channels. Taps in the padding are skipped."""
        (x, y), (first, end, tall, row_step), (scale, zero, low, high) = places, rows, factors
        sums, spare = local(splat(np.float32(0)), PIXELS), local(output_type(0), LANES)
        loads = (count - 1) * step + reach + 1
        for vector in range(0, channels, LANES):
            channel = 0 if narrow else min(vector, channels - LANES)
            bias = load(panel + BIAS * LANES)
            for pixel in range(count):
                sums[pixel] = splat(np.float32(0)) if is_integer else bias
            for row in range(first, end):
                line, weights = x + (row * row_step + channel), panel + HEADER + row * taps * LANES
                for number in range(loads):
                    column = number
                    if not shares:
                        column = number // taps * width.stride + number % taps * width.dilation
                    if (number < reach or not shares) and left + column < 0:
                        continue
                    if (number >= loads - reach or not shares) and left + column >= width.size:
                        continue
                    value = read(line + column * channels, channels, zero)
                    for tap in range(taps):
                        pixel, rest = divmod(number - tap * gap, step)
                        if rest == 0 and 0 <= pixel < count:
                            sums[pixel] = fma(value, load(weights + tap * LANES), sums[pixel])
            factor, slope = load(panel + SCALE * LANES) * scale, load(panel + SLOPE * LANES)
            for pixel in range(count):
                sums[pixel] = activate(
                    fma(sums[pixel], factor, bias) if is_integer else sums[pixel], slope
                )
                target = y + (pixel * channels + channel)
                write(spare if narrow else target, sums + pixel, 1, low, high)
                if narrow:
                    copy_few(typed(target, np.uint8), typed(spare, np.uint8), channels * itemsize)
            panel += HEADER + tall * taps * LANES

    return pixels
