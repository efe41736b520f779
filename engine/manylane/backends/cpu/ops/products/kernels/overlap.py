"""The second half of a transposed convolution: adding up the taps that land on each pixel."""

from manylane.backends.cpu.ops.products.kernels.finishing import activate_pixels
from manylane.backends.cpu.ops.products.records import Axis, OverlapStep
from manylane.backends.cpu.vectors import LANES, Ints, clamp, inline, kernel, load, store


@inline
def _source(axis: Axis, output: int, tap: int) -> int:
    """The input position whose `tap` lands on `output`, or -1."""
    position, rest = divmod(output + axis.before - tap * axis.dilation, axis.stride)
    return position if rest == 0 and 0 <= position < axis.size else -1


@inline
def _contributions(
    found: Ints, pixel: int, depth: Axis, height: Axis, width: Axis, pitch: int
) -> int:
    """Lists input pixel * `pitch` + tap for all that lands on an output pixel, and counts them."""
    line, column = divmod(pixel, width.outputs)
    plane, row = divmod(line, height.outputs)
    image, layer = divmod(plane, depth.outputs)
    count = 0
    for tap in range(depth.taps * height.taps):
        z, i = _source(depth, layer, tap // height.taps), _source(height, row, tap % height.taps)
        start = ((image * depth.size + z) * height.size + i) * width.size
        for across in range(width.taps):
            j = _source(width, column, across)
            if min(z, i, j) >= 0:
                found[count] = (start + j) * pitch + tap * width.taps + across
                count += 1
    return count


@kernel
def overlap(item: int, scratch: Ints, p: OverlapStep) -> None:
    """x is [pixels, groups, taps, filters], and `header` is the bias, then the slopes."""
    filters = p.filters
    taps, channels = p.depth.taps * p.height.taps * p.width.taps, p.groups * filters
    first, end = item * p.chunk, min(p.pixels, (item + 1) * p.chunk)
    for pixel in range(first, end):
        found = _contributions(scratch, pixel, p.depth, p.height, p.width, p.groups * taps)
        for group in range(p.groups):
            for at in range(0, filters, LANES):
                channel, left = group * filters + at, filters - at
                total = load(p.header + channel, left)
                for index in range(found):
                    total += load(p.x + (scratch[index] + group * taps) * filters + at, left)
                total = clamp(total, p.ending.low, p.ending.high)
                store(p.y + pixel * channels + channel, total, left)
    activate_pixels(p.ending, p.y + first * channels, end - first, channels, p.header + channels)
