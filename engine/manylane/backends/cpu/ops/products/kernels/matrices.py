"""Matrix products with packed weights, and convolutions as products over staged windows."""

import numpy as np

from manylane.backends.cpu.ops.products.kernels.pairing import Rows, note_totals, pair_up
from manylane.backends.cpu.ops.products.kernels.staging import (
    block_of,
    extent,
    origin,
    output_step,
    stager,
    taps_that_reach,
    zero_point,
)
from manylane.backends.cpu.ops.products.records import (
    FACTOR,
    ROW_WORDS,
    ZERO,
    MultiplyStep,
    PackStep,
    Sweep,
    WindowsStep,
)
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    address,
    inline,
    item_range,
    kernel,
    load,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry, call_routine
from manylane.backends.cpu.weights.formats import Format


@inline
def matrix_at(batch: Ints, index: int) -> int:
    """`batch` has a number of axes, and then the length and stride of each, innermost first."""
    offset = 0
    for axis in range(batch[0]):
        index, position = divmod(index, batch[1 + 2 * axis])
        offset += position * batch[2 + 2 * axis]
    return offset


@kernel
def multiply(item: int, p: MultiplyStep) -> None:
    """Rows of whole steps, read in place. `batch`, if given, says where each group's start."""
    x, layout = p.x, p.layout
    rest, block = divmod(item, p.shape.panel_blocks)
    group, row_block = divmod(rest, layout.row_blocks)
    row = row_block * layout.block_rows
    x += matrix_at(p.batch, group) if address(p.batch) else group * layout.x_group
    at = group * layout.y_group + row * p.shape.y_stride
    call_routine(
        p.shape.routine, x + row * layout.x_stride, 4 * layout.x_stride, 0, 0, 0,
        min(layout.block_rows, layout.rows - row), p.weights + group * layout.weights_group,
        block, p.shape, p.y + at, p.residual + (at if address(p.residual) else 0), p.ending,
    )  # fmt: skip


def windows(staged: str, paired: bool) -> Entry:
    """A channels-last convolution of up to three dimensions. A matrix is an image of one row.

    An item is whole rows of one plane of outputs, or a part of one row. An input that was quantized
    at run time comes with `scales`, and perhaps with `zeros` in place of its levels' zero.
    """
    staged_type, itemsize = np.dtype(staged).type, np.dtype(staged).itemsize
    source_type, stage = stager(staged)
    skips = source_type is np.float32 and not paired  # the taps in the padding, which is zero
    is_signed = staged_type is np.int8
    shift = 128 * is_signed

    @kernel
    def run(item: int, scratch: Pointer, p: WindowsStep) -> None:
        depth, height, width, channels, shape = p.depth, p.height, p.width, p.channels, p.shape
        rest, block = divmod(item, shape.panel_blocks)
        rest, group = divmod(rest, p.groups)
        rest, strip = divmod(rest, width.blocks)
        plane, band = divmod(rest, height.blocks)
        image, layer = divmod(plane, depth.outputs)
        ys, xs = block_of(height, band), block_of(width, strip)
        count, pitch = ys[1] * xs[1], p.groups * channels

        offsets = typed(scratch, np.int64)
        staged_line = extent(width, xs[1]) * channels * itemsize
        across, listed = output_step(width) * channels * itemsize, ys[1] > 1
        for row in range(ys[1] if listed else 0):
            for column in range(xs[1]):
                offsets[row * xs[1] + column] = (
                    row * output_step(height) * staged_line + column * across
                )
        first = image * p.rescaling.per_image + xs[0] * p.rescaling.per_row
        factors = typed(offsets + count, np.float32)
        if address(p.rescaling.scales) or p.totals:
            _note_factors(p, factors, first, count, shift)
        else:
            factors = typed(0, np.float32)
        fill = staged_type(zero_point(p.levels, p.rescaling.zeros, first) - shift)

        room = scratch + ((8 + 4 * ROW_WORDS) * count + 63 & -64)
        starts = typed(room, np.int64)
        room += 8 * shape.segments + 63 & -64
        staged_plane = extent(height, ys[1]) * staged_line
        runs = shape.segments // (depth.taps * height.taps)  # A row of taps is one, or each is.
        run_gap = (1 if width.unfolded else width.dilation) * channels * itemsize
        low, high = 0, depth.taps * height.taps
        if skips and depth.taps == 1:
            low, high = taps_that_reach(height, ys)
        elif skips:
            low, high = taps_that_reach(depth, (layer, 1))
            low, high = low * height.taps, high * height.taps
        for tap in range(low // height.taps, (high + height.taps - 1) // height.taps):
            z = origin(depth, layer, tap)
            source = typed(p.x, source_type) + group * channels
            source += (image * depth.size + z) * height.size * width.size * pitch
            target = typed(room + tap * staged_plane, staged_type)
            inside = 0 <= z < depth.size
            stage(
                source, inside, height, width, ys, xs, channels, pitch, target, fill, p.levels.flip
            )
            for row in range(height.taps):
                gap = 1 if height.unfolded else height.dilation
                start = tap * staged_plane + row * gap * staged_line
                for run in range(runs):
                    starts[(tap * height.taps + row) * runs + run] = start + run * run_gap

        rows = Rows(
            room, 0 if listed else across, typed(address(offsets) * listed, np.int64),
            starts + low * runs, count, (high - low) * runs,
            width.taps // runs * channels * itemsize,
        )  # fmt: skip
        steps = shape.steps
        if is_signed and p.totals:
            note_totals(rows, factors)
        if paired:
            pairs, steps = room + (depth.taps * staged_plane + 127 & -64), steps * rows.segments
            pair_up(rows, pairs)
            rows = Rows(pairs, 8 * steps, typed(0, np.int64), typed(0, np.int64), count, 1, 0)
        shape = Sweep(
            shape.routine, shape.columns, rows.segments, steps, shape.panel_bytes, shape.y_stride,
            shape.block_panels, shape.panel_blocks, shape.rows_outer, low * runs, shape.streams,
        )  # fmt: skip
        pixel = (plane * height.outputs + ys[0]) * width.outputs + xs[0]
        at = pixel * shape.y_stride + group * shape.columns
        call_routine(
            shape.routine, rows.x, rows.stride, rows.offsets, rows.starts, factors, count,
            p.weights + group * p.weights_group, block, shape, p.y + at * p.ending.itemsize,
            p.residual + (at if address(p.residual) else 0), p.ending,
        )  # fmt: skip

    return run


@inline
def _note_factors(p: WindowsStep, factors: Floats, first: int, count: int, shift: int) -> None:
    """A scale and a zero point that are constants are in the weights' header already."""
    scales, zeros, _, per_row = p.rescaling
    for row in range(count):
        at, own = first + row * per_row, factors + row * ROW_WORDS
        own[FACTOR], typed(own, np.int32)[ZERO] = 1.0, 1
        if address(scales):
            own[FACTOR] = scales[at]
            typed(own, np.int32)[ZERO] = zero_point(p.levels, zeros, at) - shift


def pack(vectors: int) -> Entry:
    """Packs float32 matrices that are not constants into panels."""
    columns, header = vectors * LANES, vectors * LANES * Format.FLOAT32.header_rows

    @kernel
    def run(item: int, p: PackStep) -> None:
        per_matrix = (p.width + columns - 1) // columns
        for index in item_range(item, p.chunk, p.panels):
            matrix, panel = divmod(index, per_matrix)
            source = p.x + matrix_at(p.batch, matrix) + panel * columns
            target = p.y + index * (header + p.depth * columns)
            for at in range(0, header, LANES):
                store(target + at, splat(np.float32(0)))
            for row in range(p.depth):
                for at in range(0, columns, LANES):
                    values = load(source + row * p.width + at, p.width - panel * columns - at)
                    store(target + header + row * columns + at, values)

    return run
