"""The second half of a transposed convolution: adding up the taps that land on each pixel."""

from manylane.backends.cpu.kernels.finishing import ACTIVATIONS
from manylane.backends.cpu.products import Axis
from manylane.backends.cpu.vectors import LANES, Floats, Ints, clamp, inline, kernel, load, store
from manylane.backends.cpu.vectors.entry import Entry


@inline
def _source(axis: Axis, output: int, tap: int) -> int:
    """The input position whose `tap` lands on `output`, or -1."""
    position, rest = divmod(output + axis.before - tap * axis.dilation, axis.stride)
    return position if rest == 0 and 0 <= position < axis.size else -1


def overlap(activation: str) -> Entry:
    """x is [pixels, groups, taps, filters], and `header` is the bias, then the slopes."""
    activate = ACTIVATIONS[activation]

    @kernel
    def run(
        item: int,
        scratch: Ints,
        x: Floats,
        header: Floats,
        y: Floats,
        depth: Axis,
        height: Axis,
        width: Axis,
        groups: int,
        filters: int,
        pixels: int,
        chunk: int,
        low: float,
        high: float,
    ) -> None:
        taps, channels = depth.taps * height.taps * width.taps, groups * filters
        for pixel in range(item * chunk, min(pixels, (item + 1) * chunk)):
            rest, column = divmod(pixel, width.outputs)
            rest, row = divmod(rest, height.outputs)
            image, plane = divmod(rest, depth.outputs)
            found = 0
            for tap in range(depth.taps * height.taps):
                z, i = (
                    _source(depth, plane, tap // height.taps),
                    _source(height, row, tap % height.taps),
                )
                if z < 0 or i < 0:
                    continue
                for across in range(width.taps):
                    if (j := _source(width, column, across)) >= 0:
                        source = ((image * depth.size + z) * height.size + i) * width.size + j
                        scratch[found] = (
                            source * groups * taps + tap * width.taps + across
                        ) * filters
                        found += 1
            for group in range(groups):
                for at in range(0, filters, LANES):
                    channel, left = group * filters + at, filters - at
                    total = load(header + channel, left)
                    for index in range(found):
                        total += load(x + scratch[index] + group * taps * filters + at, left)
                    slope = load(header + channels + channel, left)
                    store(
                        y + pixel * channels + channel,
                        activate(clamp(total, low, high), slope),
                        left,
                    )

    return run
