"""Depthwise convolution, channels last, over staged windows.

Bytes are staged as float32 too. Their products and sums are whole numbers below 2**24, so the
arithmetic is exactly that of integers, and x86 has no quicker way to multiply lane by lane.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.kernels.finishing import ACTIVATIONS, copy_few, writer
from manylane.backends.cpu.kernels.staging import block_of, extent, output_step, stager
from manylane.backends.cpu.kernels.tile import by_count, even_parts
from manylane.backends.cpu.products import BIAS, SCALE, SLOPE, SUMS, Axis
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    address,
    fma,
    inline,
    kernel,
    load,
    local,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry

PIXELS = 8
HEADER = 4 * LANES


def depthwise(
    taps: int, stride: int, dilation: int, activation: str, source: str, output: str
) -> Entry:
    """The options describe the staged width axis. Weights are panels of one vector of channels."""
    stage, write, activate = stager(source, "float32"), writer(output), ACTIVATIONS[activation]
    source_type, output_type = np.dtype(source).type, np.dtype(output).type
    is_integer, itemsize = source != "float32", np.dtype(output).itemsize
    is_plain, room = activation == "none", PIXELS * LANES

    @inline
    def pixels(
        count: int,
        x: Floats,
        staged_pitch: int,
        rows: int,
        row_step: int,
        panel: Floats,
        channels: int,
        y: Any,
        pitch: int,
        factors: tuple[float, float, float, float],
    ) -> None:
        """A constant `count` of neighbours in a row, which share most of what they load."""
        scale, zero, low, high = factors
        sums, spare = local(splat(np.float32(0)), PIXELS), local(output_type(0), room)
        for channel in range(0, channels, LANES):
            first = load(panel + SUMS * LANES) * zero if is_integer else load(panel + BIAS * LANES)
            for pixel in range(count):
                sums[pixel] = first
            for row in range(rows):
                line, weights = x + row * row_step + channel, panel + HEADER + row * taps * LANES
                for position in range((count - 1) * stride + (taps - 1) * dilation + 1):
                    value = load(line + position * staged_pitch)
                    for tap in range(taps):
                        pixel, rest = divmod(position - tap * dilation, stride)
                        if rest == 0 and 0 <= pixel < count:
                            sums[pixel] = fma(value, load(weights + tap * LANES), sums[pixel])
            whole = channels - channel >= LANES
            target, step = (y + channel, pitch) if whole and is_plain else (spare, LANES)
            for pixel in range(count):
                if is_integer:
                    bias = load(panel + BIAS * LANES)
                    sums[pixel] = fma(sums[pixel], load(panel + SCALE * LANES) * scale, bias)
            for pixel in range(count):
                write(target + pixel * step, sums + pixel, 1, low, high)
            if not (whole and is_plain):
                finish_slowly(spare, count, panel, y + channel, pitch, channels - channel)
            panel += HEADER + rows * taps * LANES

    @inline
    def finish_slowly(spare: Any, count: int, panel: Floats, y: Any, pitch: int, left: int) -> None:
        end = spare + count * LANES
        while address(spare) < address(end):
            if not is_plain:
                values = typed(spare, np.float32)
                store(values, activate(load(values), load(panel + SLOPE * LANES)))
            copy_few(typed(y, np.uint8), typed(spare, np.uint8), min(left, LANES) * itemsize)
            spare, y = spare + LANES, y + pitch

    run_pixels = by_count(pixels, PIXELS)

    @kernel
    def run(
        item: int,
        scratch: Floats,
        x: Pointer,
        weights: Floats,
        y: Pointer,
        height: Axis,
        width: Axis,
        channels: int,
        block_channels: int,
        low: float,
        high: float,
        zero: int,
        scales: Floats,
        zeros: Pointer,
        per_image: int,
    ) -> None:
        rest, group = divmod(item, (channels + block_channels - 1) // block_channels)
        rest, strip = divmod(rest, width.blocks)
        image, band = divmod(rest, height.blocks)
        ys, xs = block_of(height, band), block_of(width, strip)
        first = group * block_channels
        count = min(block_channels, channels - first)
        pitch = (count + LANES - 1) // LANES * LANES
        fill = np.float32(typed(zeros, source_type)[image * per_image] if address(zeros) else zero)
        factors = scales[image * per_image] if address(scales) else np.float32(1), fill, low, high

        plane = typed(x, source_type) + image * height.size * width.size * channels + first
        stage(plane, True, height, width, ys, xs, count, channels, scratch, pitch, fill)
        line = extent(width, xs[1]) * pitch
        row_step = line * (1 if height.unfolded else height.dilation)
        panel = weights + first * (4 + height.taps * taps)
        parts, size, larger = even_parts(xs[1], PIXELS)
        for row in range(ys[1]):
            start = scratch + row * output_step(height) * line
            pixel = (image * height.outputs + ys[0] + row) * width.outputs + xs[0]
            target = typed(y, output_type) + pixel * channels + first
            for part in range(parts):
                many = size + (part < larger)
                run_pixels(
                    many,
                    (start, pitch, height.taps, row_step, panel, count, target, channels, factors),
                )
                start, target = start + many * stride * pitch, target + many * channels

    return run
