"""3x3 convolutions by Winograd's minimal filtering, F(4x4, 3x3) or F(2x2, 3x3).

A square of outputs costs 36 (or 16) multiplications a channel pair, and not 144 (or 36). Inputs
are spread into that many positions, each position is an ordinary matrix product over channels,
and the products are gathered into outputs. Tiles are stored as [tile, position, channel].
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.kernels.finishing import ACTIVATIONS
from manylane.backends.cpu.kernels.sweep import sweeper
from manylane.backends.cpu.products import FAR_POINT, NEAR_POINT, Sweep, Tiling
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    address,
    clamp,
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
def _corner(tiling: Tiling, tile: int, size: int) -> tuple[int, int, int]:
    rest, column = divmod(tile, tiling.across)
    image, row = divmod(rest, tiling.down)
    return image, row * size, column * size


def _spreader(size: int) -> Any:
    side, area = size + 2, (size + 2) ** 2
    transform = _spread_six if size == 4 else _spread_four

    @inline
    def spread_tile(x: Floats, zeros: Floats, tiling: Tiling, tile: int, target: Floats) -> None:
        image, top, left = _corner(tiling, tile, size)
        pixels = local(x, area)
        for i in range(side):
            for j in range(side):
                row, column = top - tiling.top + i, left - tiling.left + j
                pixel = (image * tiling.height + row) * tiling.width + column
                inside = (
                    (row >= 0) & (row < tiling.height) & (column >= 0) & (column < tiling.width)
                )
                pixels[i * side + j] = x + pixel * tiling.channels if inside else zeros
        zero = splat(np.float32(0))
        line, result, half = local(zero, side), local(zero, side), local(zero, area)
        for channel in range(0, tiling.channels, LANES):
            for i in range(side):
                for j in range(side):
                    line[j] = load(pixels[i * side + j] + channel)
                transform(line, half + i, side)
            for j in range(side):
                transform(half + j * side, result, 1)
                for i in range(side):
                    store(target + (i * side + j) * tiling.x_pitch + channel, result[i])

    return spread_tile


def _gatherer(size: int, activation: str) -> Any:
    side, room = size + 2, size * (size + 2)
    transform, activate = _gather_six if size == 4 else _gather_four, ACTIVATIONS[activation]

    @inline
    def gather_tile(
        source: Floats,
        tiling: Tiling,
        tile: int,
        header: Floats,
        residual: Floats,
        y: Floats,
        bounds: tuple[float, float],
    ) -> None:
        """`header` is the bias, then the slopes."""
        image, top, left = _corner(tiling, tile, size)
        rows, columns = min(size, tiling.out_height - top), min(size, tiling.out_width - left)
        corner = ((image * tiling.out_height + top) * tiling.out_width + left) * tiling.filters
        zero = splat(np.float32(0))
        line, result, half = local(zero, side), local(zero, size), local(zero, room)
        for channel in range(0, tiling.filters, LANES):
            bias, slope = load(header + channel), load(header + tiling.filters + channel)
            for j in range(side):
                for i in range(side):
                    line[i] = load(source + (i * side + j) * tiling.y_pitch + channel)
                transform(line, half + j, side)
            for i in range(rows):
                transform(half + i * side, result, 1)
                for j in range(size):
                    if j < columns:
                        at = corner + (i * tiling.out_width + j) * tiling.filters + channel
                        value = result[j] + bias
                        if address(residual):
                            value += load(residual + at)
                        store(y + at, activate(clamp(value, bounds[0], bounds[1]), slope))

    return gather_tile


@inline
def _zeros(room: Floats, count: int) -> Floats:
    for at in range(0, count, LANES):
        store(room + at, splat(np.float32(0)))
    return room


def spread(size: int) -> Entry:
    spread_tile, area = _spreader(size), (size + 2) ** 2

    @kernel
    def run(item: int, scratch: Floats, x: Floats, y: Floats, tiling: Tiling, chunk: int) -> None:
        zeros = _zeros(scratch, tiling.channels)
        for tile in range(item * chunk, min(tiling.tiles, (item + 1) * chunk)):
            spread_tile(x, zeros, tiling, tile, y + tile * area * tiling.x_pitch)

    return run


def gather(size: int, activation: str) -> Entry:
    gather_tile, area = _gatherer(size, activation), (size + 2) ** 2

    @kernel
    def run(
        item: int,
        x: Floats,
        header: Floats,
        residual: Floats,
        y: Floats,
        tiling: Tiling,
        chunk: int,
        low: float,
        high: float,
    ) -> None:
        for tile in range(item * chunk, min(tiling.tiles, (item + 1) * chunk)):
            source = x + tile * area * tiling.y_pitch
            gather_tile(source, tiling, tile, header, residual, y, (low, high))

    return run


def whole(size: int, rows: int, vectors: int, activation: str) -> Entry:
    """All three stages on a few tiles, which never leave the core's cache."""
    spread_tile, gather_tile = _spreader(size), _gatherer(size, activation)
    sweep, area = sweeper("float32", rows, vectors), (size + 2) ** 2

    @kernel
    def run(
        item: int,
        scratch: Floats,
        x: Floats,
        weights: Pointer,
        weights_group: int,
        header: Floats,
        residual: Floats,
        y: Floats,
        tiling: Tiling,
        items: int,
        shape: Sweep,
        low: float,
        high: float,
    ) -> None:
        first = item * tiling.tiles // items
        count = (item + 1) * tiling.tiles // items - first
        zeros = _zeros(scratch, tiling.channels)
        inputs = zeros + tiling.x_pitch
        products = inputs + count * area * tiling.x_pitch
        for tile in range(count):
            spread_tile(x, zeros, tiling, first + tile, inputs + tile * area * tiling.x_pitch)
        for position in range(area):
            sweep(
                typed(inputs + position * tiling.x_pitch, np.uint8),
                4 * area * tiling.x_pitch,
                None,
                None,
                count,
                weights + position * weights_group,
                0,
                shape,
                products + position * tiling.y_pitch,
                typed(0, np.float32),
                (np.float32(-np.inf), np.float32(np.inf)),
                None,
            )
        for tile in range(count):
            source = products + tile * area * tiling.y_pitch
            gather_tile(source, tiling, first + tile, header, residual, y, (low, high))

    return run
