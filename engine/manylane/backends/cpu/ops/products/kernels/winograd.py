"""3x3 convolutions by Winograd's minimal filtering, F(4x4, 3x3) or F(2x2, 3x3).

A square of outputs costs 36 (or 16) multiplications a channel pair, and not 144 (or 36). Inputs
are spread into that many positions, each position is an ordinary matrix product over channels,
and the products are gathered into outputs. Tiles are stored as [tile, position, channel].

Bytes take F(2x2, 3x3), whose spread inputs are whole numbers that fit in 16 bits.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.finishing import (
    plain_ending,
    real_bytes,
    write_bytes,
    write_floats,
)
from manylane.backends.cpu.ops.products.records import (
    FAR_POINT,
    NEAR_POINT,
    Ending,
    Levels,
    Tiling,
    WinogradStep,
)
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
from manylane.backends.cpu.vectors.entry import Entry, call_routine, routine
from manylane.backends.cpu.vectors.narrowing import nearest_int, saturate

A, B = NEAR_POINT, FAR_POINT


@inline
def _spread_six(d: Any, t: Any, step: int) -> None:
    t[0] = fma(d[0], A * A * B * B, fma(d[2], -(A * A + B * B), d[4]))
    even, odd = fma(d[2], -B * B, d[4]), fma(d[1], -B * B, d[3])
    t[step], t[2 * step] = fma(odd, A, even), fma(odd, -A, even)
    even, odd = fma(d[2], -A * A, d[4]), fma(d[1], -A * A, d[3])
    t[3 * step], t[4 * step] = fma(odd, B, even), fma(odd, -B, even)
    t[5 * step] = fma(d[1], A * A * B * B, fma(d[3], -(A * A + B * B), d[5]))


@inline
def _gather_six(m: Any, y: Any, step: int) -> None:
    near_sum, near_gap, far_sum, far_gap = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    y[0] = m[0] + near_sum + far_sum
    y[step] = fma(near_gap, A, far_gap * B)
    y[2 * step] = fma(near_sum, A * A, far_sum * (B * B))
    y[3 * step] = fma(near_gap, A * A * A, fma(far_gap, B * B * B, m[5]))


@inline
def _spread_four(d: Any, t: Any, step: int) -> None:
    t[0], t[step], t[2 * step], t[3 * step] = d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]


@inline
def _gather_four(m: Any, y: Any, step: int) -> None:
    y[0], y[step] = m[0] + m[1] + m[2], m[1] - m[2] + m[3]


@inline
def first_pixel(tile: int, size: int, gap: int) -> int:
    """With gaps between their pixels, so many tiles lie within each other."""
    return tile * size if gap == 1 else tile // gap * gap * size + tile % gap


@inline
def _corner(tiling: Tiling, tile: int, size: int) -> tuple[int, int, int]:
    rest, column = divmod(tile, tiling.across)
    image, row = divmod(rest, tiling.down)
    return (
        image,
        first_pixel(row, size, tiling.dilation),
        first_pixel(column, size, tiling.dilation),
    )


def spread(size: int, integers: bool) -> Entry:
    """One tile. `padding` is a pixel that stands for all those outside the image."""
    source_type, spread_type = (np.uint8, np.int16) if integers else (np.float32, np.float32)
    side, area = size + 2, (size + 2) ** 2
    transform = _spread_six if size == 4 else _spread_four
    read = real_bytes if integers else inline(lambda x, _: x)
    narrow = inline((lambda x: saturate(nearest_int(x), np.int16)) if integers else lambda x: x)

    @routine
    def spread_tile(
        images: Pointer, padding: Pointer, levels: Levels, tiling: Tiling, tile: int, room: Floats
    ) -> None:
        x, outside = typed(images, source_type), typed(padding, source_type)
        target, pitch = typed(room, spread_type), tiling.x_pitch * (2 if integers else 1)
        image, top, left = _corner(tiling, tile, size)
        pixels, gap = local(x, area), tiling.dilation
        for i in range(side):
            for j in range(side):
                row, column = top - tiling.top + i * gap, left - tiling.left + j * gap
                pixel = (image * tiling.height + row) * tiling.width + column
                inside = (
                    (row >= 0) & (row < tiling.height) & (column >= 0) & (column < tiling.width)
                )
                pixels[i * side + j] = x + pixel * tiling.channels if inside else outside
        zero = splat(np.float32(0))
        line, result, half = local(zero, side), local(zero, side), local(zero, area)
        for vector in range(0, tiling.channels, LANES):
            channel = min(vector, tiling.channels - LANES)
            for i in range(side):
                for j in range(side):
                    line[j] = read(load(pixels[i * side + j] + channel), levels)
                transform(line, half + i, side)
            for j in range(side):
                transform(half + j * side, result, 1)
                for i in range(side):
                    store(target + (i * side + j) * pitch + channel, narrow(result[i]))

    return spread_tile


def gather(size: int, in_bytes: bool) -> Entry:
    write, itemsize = (write_bytes, 1) if in_bytes else (write_floats, 4)
    side, room = size + 2, size * (size + 2)
    transform = _gather_six if size == 4 else _gather_four

    @routine
    def gather_tile(
        source: Floats,
        tiling: Tiling,
        tile: int,
        header: Floats,
        residual: Floats,
        y: Pointer,
        ending: Ending,
    ) -> None:
        """`header` is the bias, then the slopes."""
        image, top, left = _corner(tiling, tile, size)
        rows = columns = 0
        gap, pitch = tiling.dilation, tiling.dilation * tiling.filters
        for i in range(size):
            rows += top + i * gap < tiling.out_height
            columns += left + i * gap < tiling.out_width
        corner = ((image * tiling.out_height + top) * tiling.out_width + left) * tiling.filters
        zero = splat(np.float32(0))
        line, result, half = local(zero, side), local(zero, size), local(zero, room)
        for vector in range(0, tiling.filters, LANES):
            channel = min(vector, tiling.filters - LANES)
            bias = load(header + channel)
            for j in range(side):
                for i in range(side):
                    line[i] = load(source + (i * side + j) * tiling.y_pitch + channel)
                transform(line, half + j, side)
            for i in range(rows):
                transform(half + i * side, result, 1)
                for j in range(size):
                    if j < columns:
                        at = corner + (i * tiling.out_width + j) * pitch + channel
                        result[j] += bias
                        if address(residual):
                            result[j] += load(residual + at)
                        write(y + at * itemsize, result + j, 1, ending.low, ending.high)
        for i in range(rows if ending.activation else 0):
            pixels, slopes = (
                y + 4 * (corner + i * tiling.out_width * pitch),
                header + tiling.filters,
            )
            call_routine(
                ending.activation, pixels, pitch, pixels, pitch, columns, tiling.filters, slopes
            )

    return gather_tile


@kernel
def convolve(item: int, scratch: Floats, p: WinogradStep) -> None:
    """Spreads a few tiles into `inputs`, or gathers them from `products`.

    Given neither, it does all three stages, and the tiles never leave the core's cache.
    """
    inputs, products, tiling, stages = p.inputs, p.products, p.tiling, p.stages
    first = item * tiling.tiles // p.items
    count = (item + 1) * tiling.tiles // p.items - first
    x_tile, y_tile = stages.positions * tiling.x_pitch, stages.positions * tiling.y_pitch
    spreads, gathers = not address(products), not address(inputs)
    inputs = scratch + tiling.x_pitch if gathers else inputs + first * x_tile
    products = inputs + count * x_tile if spreads else products + first * y_tile
    if spreads:
        for at in range(0, tiling.x_pitch, LANES):  # the zero of floats has no bits set
            store(
                typed(scratch, np.int32) + at, splat((p.levels.zero ^ p.levels.flip) * 0x01010101)
            )
        for tile in range(count):
            room = inputs + tile * x_tile
            call_routine(stages.spread, p.x, scratch, p.levels, tiling, first + tile, room)
    for position in range(stages.positions if spreads and gathers else 0):
        call_routine(
            p.shape.routine, inputs + position * tiling.x_pitch, 4 * x_tile, 0, 0, 0,
            count, p.weights + position * p.weights_group, 0, p.shape,
            products + position * tiling.y_pitch, 0, plain_ending(),
        )  # fmt: skip
    for tile in range(count if gathers else 0):
        sums = products + tile * y_tile
        call_routine(stages.gather, sums, tiling, first + tile, p.header, p.residual, p.y, p.ending)
