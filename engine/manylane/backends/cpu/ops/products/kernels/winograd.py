"""3x3 convolutions by Winograd's minimal filtering, F(4x4, 3x3) or F(2x2, 3x3).

A square of outputs costs 36 (or 16) multiplications a channel pair, and not 144 (or 36). Inputs
are spread into that many positions, each position is an ordinary matrix product over channels,
and the products are gathered into outputs. Tiles are stored as [tile, position, channel].

Bytes take F(2x2, 3x3), whose spread inputs are whole numbers that fit in 16 bits.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.finishing import ACTIVATIONS, writer
from manylane.backends.cpu.ops.products.kernels.sweep import sweeper
from manylane.backends.cpu.ops.products.records import FAR_POINT, NEAR_POINT, Sweep, Tiling
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    address,
    convert,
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
def _corner(tiling: Tiling, tile: int, size: int) -> tuple[int, int, int]:
    rest, column = divmod(tile, tiling.across)
    image, row = divmod(rest, tiling.down)
    return image, row * size, column * size


def _spreader(size: int, source: str) -> Any:
    source_type, spread_type = np.dtype(source).type, _spread_type(source)
    is_integer = source != "float32"
    side, area = size + 2, (size + 2) ** 2
    transform = _spread_six if size == 4 else _spread_four
    narrow = inline((lambda x: saturate(nearest_int(x), np.int16)) if is_integer else lambda x: x)

    @inline
    def spread_tile(
        image_bytes: Pointer, padding: Any, tiling: Tiling, tile: int, room: Floats
    ) -> None:
        x, target = typed(image_bytes, source_type), typed(room, spread_type)
        pitch = tiling.x_pitch * (2 if is_integer else 1)
        image, top, left = _corner(tiling, tile, size)
        pixels = local(x, area)
        for i in range(side):
            for j in range(side):
                row, column = top - tiling.top + i, left - tiling.left + j
                pixel = (image * tiling.height + row) * tiling.width + column
                inside = (
                    (row >= 0) & (row < tiling.height) & (column >= 0) & (column < tiling.width)
                )
                pixels[i * side + j] = x + pixel * tiling.channels if inside else padding
        zero = splat(np.float32(0))
        line, result, half = local(zero, side), local(zero, side), local(zero, area)
        for channel in range(0, tiling.channels, LANES):
            for i in range(side):
                for j in range(side):
                    line[j] = convert(load(pixels[i * side + j] + channel), np.float32)
                transform(line, half + i, side)
            for j in range(side):
                transform(half + j * side, result, 1)
                if is_integer and j == 1:  # the one position at which the zero points add up
                    result[1] -= 4 * tiling.zero
                for i in range(side):
                    store(target + (i * side + j) * pitch + channel, narrow(result[i]))

    return spread_tile


def _gatherer(size: int, activation: str, output: str) -> Any:
    write, output_type = writer(output), np.dtype(output).type
    side, room = size + 2, size * (size + 2)
    transform, activate = _gather_six if size == 4 else _gather_four, ACTIVATIONS[activation]

    @inline
    def gather_tile(
        source: Floats,
        tiling: Tiling,
        tile: int,
        header: Floats,
        residual: Floats,
        y: Pointer,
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
                        result[j] = activate(value, slope)
                        write(typed(y, output_type) + at, result + j, 1, bounds[0], bounds[1])

    return gather_tile


def _spread_type(source: str) -> Any:
    return np.float32 if source == "float32" else np.int16


def _padder(source: str) -> Any:
    dtype = np.dtype(source).type

    @inline
    def pad(room: Floats, tiling: Tiling) -> Any:
        """A pixel that stands for all those outside the image."""
        for at in range(0, tiling.channels, LANES):
            store(typed(room, dtype) + at, splat(dtype(tiling.zero)))
        return typed(room, dtype)

    return pad


def spread(size: int, source: str) -> Entry:
    spread_tile, pad, area = _spreader(size, source), _padder(source), (size + 2) ** 2

    @kernel
    def run(item: int, scratch: Floats, x: Pointer, y: Floats, tiling: Tiling, chunk: int) -> None:
        padding = pad(scratch, tiling)
        for tile in range(item * chunk, min(tiling.tiles, (item + 1) * chunk)):
            spread_tile(x, padding, tiling, tile, y + tile * area * tiling.x_pitch)

    return run


def gather(size: int, activation: str, output: str) -> Entry:
    gather_tile, area = _gatherer(size, activation, output), (size + 2) ** 2

    @kernel
    def run(
        item: int,
        x: Floats,
        header: Floats,
        residual: Floats,
        y: Pointer,
        tiling: Tiling,
        chunk: int,
        low: float,
        high: float,
    ) -> None:
        for tile in range(item * chunk, min(tiling.tiles, (item + 1) * chunk)):
            source = x + tile * area * tiling.y_pitch
            gather_tile(source, tiling, tile, header, residual, y, (low, high))

    return run


def whole(size: int, rows: int, vectors: int, activation: str, source: str, output: str) -> Entry:
    """All three stages on a few tiles, which never leave the core's cache."""
    spread_tile, gather_tile = _spreader(size, source), _gatherer(size, activation, output)
    sweep = sweeper("float32" if source == "float32" else "words", rows, vectors)
    pad, area = _padder(source), (size + 2) ** 2

    @kernel
    def run(
        item: int,
        scratch: Floats,
        x: Pointer,
        weights: Pointer,
        weights_group: int,
        header: Floats,
        residual: Floats,
        y: Pointer,
        tiling: Tiling,
        items: int,
        shape: Sweep,
        low: float,
        high: float,
    ) -> None:
        first = item * tiling.tiles // items
        count = (item + 1) * tiling.tiles // items - first
        padding, inputs = pad(scratch, tiling), scratch + tiling.x_pitch
        products = inputs + count * area * tiling.x_pitch
        for tile in range(count):
            spread_tile(x, padding, tiling, first + tile, inputs + tile * area * tiling.x_pitch)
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
            sums = products + tile * area * tiling.y_pitch
            gather_tile(sums, tiling, first + tile, header, residual, y, (low, high))

    return run
