"""Convolutions along a line by Winograd's F(4, 4): seven multiplications in place of sixteen.

A longer filter is several of four taps. The next of those reads what the next tile does, so each
tile is spread once, and the pieces are the segments of one product.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.finishing import activate_pixels, plain_ending
from manylane.backends.cpu.ops.products.kernels.winograd import first_pixel
from manylane.backends.cpu.ops.products.records import (
    LINE_POINTS,
    LINE_POSITIONS,
    LINE_TILE,
    LinesStep,
)
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Ints,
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
from manylane.backends.cpu.vectors.entry import call_routine

A, B, C = LINE_POINTS
AA, BB, CC = A * A, B * B, C * C


@kernel
def convolve(item: int, scratch: Ints, p: LinesStep) -> None:
    """An item is a block of one line's tiles, which never leave the core's cache."""
    width, gap, pieces = p.width, p.width.dilation, p.shape.segments
    line, block = divmod(item, width.blocks)
    first, x_tile = block * width.block, LINE_POSITIONS * p.x_pitch
    count = min(width.block, (width.outputs - 1) // (LINE_TILE * gap) * gap + gap - first)
    spread = count + (pieces - 1) * gap
    zeros = typed(scratch + (pieces + 7 & -8), np.float32)
    inputs = zeros + p.x_pitch
    products = inputs + spread * x_tile
    for piece in range(pieces):
        scratch[piece] = 4 * piece * gap * x_tile
    for at in range(0, p.x_pitch, LANES):
        store(zeros + at, splat(np.float32(0)))
    for tile in range(spread):
        _spread(p, line, first_pixel(first + tile, LINE_TILE, gap), zeros, inputs + tile * x_tile)
    for position in range(LINE_POSITIONS):
        call_routine(
            p.shape.routine, inputs + position * p.x_pitch, 4 * x_tile, 0, scratch, 0,
            count, p.weights + position * p.weights_group, 0, p.shape,
            products + position * p.y_pitch, 0, plain_ending(),
        )  # fmt: skip
    for tile in range(count):
        sums = products + tile * LINE_POSITIONS * p.y_pitch
        _gather(p, line, first_pixel(first + tile, LINE_TILE, gap), sums)


@inline
def _spread_pair(y: Floats, pitch: int, d: Any, point: float, one: float, other: float) -> None:
    """At plus and minus a point, given the squares of the other two."""
    even = fma(d[0], one * other, fma(d[2], -(one + other), d[4]))
    odd = fma(d[1], one * other, fma(d[3], -(one + other), d[5]))
    store(y, fma(even, point, odd))
    store(y + pitch, fma(even, -point, odd))


@inline
def _spread(p: LinesStep, line: int, left: int, zeros: Floats, y: Floats) -> None:
    width, pitch = p.width, p.x_pitch
    pixels, d = local(zeros, LINE_POSITIONS), local(splat(np.float32(0)), LINE_POSITIONS)
    for i in range(LINE_POSITIONS):
        column = left - width.before + i * width.dilation
        pixel = p.x + (line * width.size + column) * p.channels
        pixels[i] = pixel if 0 <= column < width.size else zeros
    for vector in range(0, p.channels, LANES):
        at = min(vector, p.channels - LANES)
        for i in range(LINE_POSITIONS):
            d[i] = load(pixels[i] + at)
        _spread_pair(y + at, pitch, d, A, BB, CC)
        _spread_pair(y + (at + 2 * pitch), pitch, d, B, AA, CC)
        _spread_pair(y + (at + 4 * pitch), pitch, d, C, AA, BB)
        last = fma(d[2], AA * BB + AA * CC + BB * CC, fma(d[4], -(AA + BB + CC), d[6]))
        store(y + (at + 6 * pitch), fma(d[0], -AA * BB * CC, last))


@inline
def _gather(p: LinesStep, line: int, left: int, x: Floats) -> None:
    width, filters, zero = p.width, p.shape.columns, splat(np.float32(0))
    m, y = local(zero, LINE_POSITIONS), local(zero, LINE_TILE)
    start, step = (line * width.outputs + left) * filters, width.dilation * filters
    for vector in range(0, filters, LANES):
        at = min(vector, filters - LANES)
        for i in range(LINE_POSITIONS):
            m[i] = load(x + (i * p.y_pitch + at))
        a, b, c, bias = m[0] + m[1], m[2] + m[3], m[4] + m[5], load(p.header + at)
        y[0], y[2] = a + b + (c + bias), fma(a, AA, fma(b, BB, fma(c, CC, bias)))
        a, b, c = m[0] - m[1], m[2] - m[3], m[4] - m[5]
        y[1] = fma(a, A, fma(b, B, fma(c, C, bias)))
        y[3] = fma(a, AA * A, fma(b, BB * B, fma(c, CC * C, m[6] + bias)))
        for i in range(LINE_TILE):
            if left + i * width.dilation < width.outputs:
                place = start + i * step + at
                value = y[i] + load(p.residual + place) if address(p.residual) else y[i]
                store(p.y + place, clamp(value, p.ending.low, p.ending.high))
    for i in range(LINE_TILE if p.ending.activation else 0):
        if left + i * width.dilation < width.outputs:
            activate_pixels(p.ending, p.y + (start + i * step), 1, filters, p.header + filters)
