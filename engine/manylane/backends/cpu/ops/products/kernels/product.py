"""Matrix products with packed weights, and convolutions as products over staged windows."""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.staging import (
    block_of,
    extent,
    origin,
    output_step,
    stager,
)
from manylane.backends.cpu.ops.products.kernels.sweep import sweeper
from manylane.backends.cpu.ops.products.records import ARITHMETIC, Axis, Matrices, Rescaling, Sweep
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    address,
    inline,
    kernel,
    load,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.entry import Entry


@inline
def _matrix_at(batch: Ints, index: int) -> int:
    """`batch` has a number of axes, and then the length and stride of each, innermost first."""
    offset = 0
    for axis in range(batch[0]):
        index, position = divmod(index, batch[1 + 2 * axis])
        offset += position * batch[2 + 2 * axis]
    return offset


def matrices(rows: int, vectors: int, activation: str, arithmetic: str = "float32") -> Entry:
    """Rows of whole steps, read in place. `batch`, if given, says where each group's start."""
    sweep = sweeper(arithmetic, rows, vectors, activation)

    @kernel
    def run(
        item: int,
        x: Floats,
        batch: Ints,
        weights: Pointer,
        residual: Floats,
        y: Floats,
        layout: Matrices,
        shape: Sweep,
        low: float,
        high: float,
    ) -> None:
        rest, block = divmod(item, shape.panel_blocks)
        group, row_block = divmod(rest, layout.row_blocks)
        row = row_block * layout.block_rows
        x += _matrix_at(batch, group) if address(batch) else group * layout.x_group
        at = group * layout.y_group + row * shape.y_stride
        sweep(
            typed(x + row * layout.x_stride, np.uint8),
            4 * layout.x_stride,
            None,
            None,
            min(layout.block_rows, layout.rows - row),
            weights + group * layout.weights_group,
            block,
            shape,
            y + at,
            residual + (at if address(residual) else 0),
            (low, high),
            None,
        )

    return run


def windows(
    arithmetic: str,
    rows: int,
    vectors: int,
    activation: str,
    source: str,
    output: str,
    dynamic: bool,
) -> Entry:
    """A channels-last convolution of up to three dimensions. A matrix is an image of one row.

    An item is whole rows of one plane of outputs, or a part of one row. `zero` is the input's
    zero point, unless the input is `dynamic`, and comes with `scales` and perhaps `zeros`.
    """
    sweep = sweeper(arithmetic, rows, vectors, activation, output)
    stage = stager(source, ARITHMETIC[arithmetic].inputs)
    source_type, output_type = np.dtype(source).type, np.dtype(output).type
    staged = np.dtype(ARITHMETIC[arithmetic].inputs)
    staged_type, itemsize = staged.type, staged.itemsize
    shift = 128 if (source, staged.name) == ("int8", "uint8") else 0

    @inline
    def row_factors(
        room: Pointer, count: int, scales: Floats, zeros: Any, at: int, step: int
    ) -> Any:
        row_scales, row_zeros = typed(room, np.float32), typed(room, np.int32) + count
        for row in range(count):
            row_scales[row] = scales[at + row * step]
            row_zeros[row] = shift + (zeros[at + row * step] if address(zeros) else 0)
        return row_scales, row_zeros

    find_factors = row_factors if dynamic else inline(lambda *_: None)

    @kernel
    def run(
        item: int,
        scratch: Pointer,
        x: Pointer,
        weights: Pointer,
        residual: Floats,
        y: Pointer,
        depth: Axis,
        height: Axis,
        width: Axis,
        groups: int,
        channels: int,
        weights_group: int,
        shape: Sweep,
        low: float,
        high: float,
        zero: int,
        scales: Floats,
        zeros: Pointer,
        rescaling: Rescaling,
    ) -> None:
        rest, block = divmod(item, shape.panel_blocks)
        rest, group = divmod(rest, groups)
        rest, strip = divmod(rest, width.blocks)
        plane, band = divmod(rest, height.blocks)
        image, layer = divmod(plane, depth.outputs)
        ys, xs = block_of(height, band), block_of(width, strip)
        count, pitch = ys[1] * xs[1], groups * channels

        offsets = typed(scratch, np.int64)
        staged_line = extent(width, xs[1]) * channels * itemsize
        for row in range(ys[1]):
            for column in range(xs[1]):
                offset = row * output_step(height) * staged_line
                offsets[row * xs[1] + column] = (
                    offset + column * output_step(width) * channels * itemsize
                )
        first = image * rescaling.per_image + xs[0] * rescaling.per_row
        zero_points = typed(zeros, source_type)
        factors = find_factors(
            scratch + 8 * count, count, scales, zero_points, first, rescaling.per_row
        )
        fill = staged_type(shift + (zero_points[first] if address(zeros) else zero))

        room = scratch + (16 * count + 63 & -64)
        starts = typed(room, np.int64)
        room += 8 * shape.segments + 63 & -64
        staged_plane = extent(height, ys[1]) * staged_line
        for tap in range(depth.taps):
            z = origin(depth, layer, tap)
            source = typed(x, source_type) + group * channels
            source += (image * depth.size + z) * height.size * width.size * pitch
            target = typed(room + tap * staged_plane, staged_type)
            stage(
                source,
                0 <= z < depth.size,
                height,
                width,
                ys,
                xs,
                channels,
                pitch,
                target,
                fill,
            )
            for row in range(height.taps):
                gap = 1 if height.unfolded else height.dilation
                starts[tap * height.taps + row] = tap * staged_plane + row * gap * staged_line

        pixel = (plane * height.outputs + ys[0]) * width.outputs + xs[0]
        at = pixel * shape.y_stride + group * shape.columns
        sweep(
            room,
            0,
            offsets,
            starts,
            count,
            weights + group * weights_group,
            block,
            shape,
            typed(y, output_type) + at,
            residual + (at if address(residual) else 0),
            (low, high),
            factors,
        )

    return run


def pack(vectors: int) -> Entry:
    """Packs float32 matrices that are not constants into panels."""
    columns, header = vectors * LANES, vectors * LANES * ARITHMETIC["float32"].header_rows

    @kernel
    def run(
        item: int,
        x: Floats,
        batch: Ints,
        y: Floats,
        depth: int,
        width: int,
        chunk: int,
        panels: int,
    ) -> None:
        per_matrix = (width + columns - 1) // columns
        for index in range(item * chunk, min(panels, (item + 1) * chunk)):
            matrix, panel = divmod(index, per_matrix)
            source = x + _matrix_at(batch, matrix) + panel * columns
            target = y + index * (header + depth * columns)
            for at in range(0, header, LANES):
                store(target + at, splat(np.float32(0)))
            for row in range(depth):
                for at in range(0, columns, LANES):
                    values = load(source + row * width + at, width - panel * columns - at)
                    store(target + header + row * columns + at, values)

    return run
