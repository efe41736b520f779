"""The second half of a transposed convolution: adding up the taps that land on each pixel.

Along a row, what lands where repeats with a *period* of one stride. An item sums a block of periods
for some rows, one at a time. Each period has whole vectors to itself meanwhile, since a load
that overlaps an earlier store would wait for it.
"""

from manylane.backends.cpu.ops.products.kernels.finishing import activate_pixels
from manylane.backends.cpu.ops.products.kernels.staging import block_of
from manylane.backends.cpu.ops.products.records import Axis, OverlapStep
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    address,
    clamp,
    fma,
    inline,
    kernel,
    load,
    store,
)


@kernel
def overlap(item: int, scratch: Floats, p: OverlapStep) -> None:
    """x is [pixels, groups, taps, filters], and `header` is the bias, then the slopes."""
    depth, height, width, channels = p.depth, p.height, p.width, p.groups * p.filters
    rest, strip = divmod(item, width.blocks)
    plane, band = divmod(rest, height.blocks)
    image, layer = divmod(plane, depth.outputs)
    period = width.stride * channels
    pitch, first = (period + LANES - 1 & -LANES), width.before // width.stride + strip * width.block
    left = first * width.stride - width.before
    begin, end = max(left, 0), min(left + width.block * width.stride, width.outputs)
    biases, sums = scratch, scratch + pitch
    line = sums + (width.block * pitch + LANES)
    for at in range(pitch):
        biases[at] = p.header[at % channels]
    top, rows = block_of(height, band)
    for row in range(top, top + rows):
        for at in range(0, pitch, LANES):
            for each in range(width.block):
                store(sums + (each * pitch + at), load(biases + at))
        for tap in range(depth.taps * height.taps):
            z, i = (
                _source(depth, layer, tap // height.taps),
                _source(height, row, tap % height.taps),
            )
            if min(z, i) >= 0:
                pixel = ((image * depth.size + z) * height.size + i) * width.size
                _add_row(p, sums, pitch, first, pixel, tap * width.taps)
        if pitch != period:
            for each in range(width.block):
                for at in range(0, pitch, LANES):
                    store(line + (each * period + at), load(sums + (each * pitch + at)))
        y = p.y + ((plane * height.outputs + row) * width.outputs + begin) * channels
        result = (sums if pitch == period else line) + (begin - left) * channels
        count = (end - begin) * channels
        for at in range(0, count, LANES):
            store(y + at, clamp(load(result + at), p.ending.low, p.ending.high), count - at)
        activate_pixels(p.ending, y, max(end - begin, 0), channels, p.header + channels)


@inline
def _source(axis: Axis, output: int, tap: int) -> int:
    """The input position whose `tap` lands on `output`, or -1."""
    position, rest = divmod(output + axis.before - tap * axis.dilation, axis.stride)
    return position if rest == 0 and 0 <= position < axis.size else -1


@inline
def _add_row(p: OverlapStep, sums: Floats, pitch: int, first: int, pixel: int, tap: int) -> None:
    """Adds what one row of taps makes of the input row that starts at `pixel`."""
    width, channels = p.width, p.groups * p.filters
    taps = p.depth.taps * p.height.taps * width.taps
    # The taps of one period may be neighbours on both sides, and then they are one run.
    together = width.stride if p.groups == width.dilation == 1 and not address(p.weights) else 1
    for across in range(0, width.taps, together):
        later, phase = divmod(across * width.dilation, width.stride)
        low, high = max(first - later, 0), min(first + width.block - later, width.size)
        y = sums + ((low + later - first) * pitch + phase * channels)
        if address(p.weights):
            x, weights = p.x + (pixel + low) * channels, p.weights + (tap + across) * channels
            _add_products(y, pitch, x, weights, high - low, channels)
        else:
            run = min(together, width.taps - across) * p.filters
            for group in range(p.groups):
                x = p.x + (((pixel + low) * p.groups + group) * taps + tap + across) * p.filters
                _add_runs(y + group * p.filters, pitch, x, taps * channels, high - low, run)


@inline
def _add_runs(y: Floats, pitch: int, x: Floats, stride: int, count: int, run: int) -> None:
    for _ in range(count):
        for at in range(0, run, LANES):
            store(y + at, load(y + at) + load(x + at, run - at))
        x, y = x + stride, y + pitch


@inline
def _add_products(y: Floats, pitch: int, x: Floats, weights: Floats, count: int, run: int) -> None:
    for _ in range(count):
        for at in range(0, run, LANES):
            store(y + at, fma(load(x + at, run - at), load(weights + at, run - at), load(y + at)))
        x, y = x + run, y + pitch
