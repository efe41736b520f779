"""Resizing two adjacent axes of a tensor [outer, height, width, channels].

A source row is resized along its width once, into a strip of floats in scratch memory, which all
the output rows that need it share. An output row is then a weighted sum of a few strips, whatever
the number of channels. An index of -1 stands for a position outside the source.
"""

from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.images.kernels.regions import Tile, find_tile, room_from
from manylane.backends.cpu.ops.images.records import Codes, Regions, ResizeStep
from manylane.backends.cpu.vectors import (
    LANES,
    Floats,
    Pointer,
    convert,
    fma,
    inline,
    kernel,
    load,
    load_lanes,
    prefetch,
    splat,
    store,
    typed,
)
from manylane.backends.cpu.vectors.edges import load_like, rounded_for, spread, store_within
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.narrowing import join
from manylane.backends.cpu.vectors.shuffles import pick, rearranger

WIDE = 4 * LANES  # as many floats as make one vector of bytes
TWO_VECTORS = 2 * LANES
_evens, _odds = (rearranger(range(first, TWO_VECTORS, 2)) for first in (0, 1))


class Taps(NamedTuple):
    """The indices and weights of one output after another, so many for `each`."""

    each: int
    indices: Any
    weights: Any


class Decoding(NamedTuple):
    zero: Any
    gain: Any
    outside: Any


def resize(dtype: str) -> Entry:
    element, is_bytes = np.dtype(dtype).type, dtype != "float32"

    @kernel
    def resize_tile(item: int, scratch: Pointer, p: ResizeStep) -> None:
        codes, tiles, height, width = p.codes, p.tiles, p.height, p.width
        tile = find_tile(item, tiles, width.output)
        length, skipped = tile.columns * tile.channels, tile.column * width.taps
        across = Taps(width.taps, width.indices + skipped, width.weights + skipped)
        decoding = Decoding(np.float32(codes.zero_in if is_bytes else 0), p.gain, p.outside)
        held = typed(scratch, np.int64)  # the source row in each strip
        starts, pitch = held + height.taps, (length // WIDE + 2) * WIDE
        strips = typed(held + (height.taps + 3) // 4 * 8, np.float32)
        for slot in range(height.taps):
            held[slot] = -1
        below = width.output * tiles.channels
        image, level = divmod(tile.first_row, height.output)
        for row in range(tile.first_row, tile.end_row):
            down = Taps(height.taps, starts, height.weights + level * height.taps)
            for tap in range(height.taps):
                index = height.indices[level * height.taps + tap]
                source = image * height.size + index
                slot = source % height.taps
                starts[tap], strip = slot * pitch, strips + slot * pitch
                if index < 0:
                    _fill(strip, length, p.outside * p.gain)
                elif held[slot] != source:
                    at = source * width.size * tiles.channels + tile.channel
                    reading = p.size - at, tile, tiles, across, decoding
                    if is_bytes and codes.reads_floats:
                        _widen(strip, typed(p.x, np.float32) + at, *reading)
                    else:
                        _widen(strip, typed(p.x, element) + at, *reading)
                held[slot] = -1 if index < 0 else source
            at = (row * width.output + tile.column) * tiles.channels + tile.channel
            room = room_from(row, tile, tiles, width.output)
            if is_bytes and codes.writes_floats:
                _blend(typed(p.y, np.float32) + at, below, length, room, strips, down, codes)
            else:
                _blend(typed(p.y, element) + at, below, length, room, strips, down, codes)
            image, level = (image + 1, 0) if level + 1 == height.output else (image, level + 1)

    return resize_tile


@inline
def _widen(
    strip: Floats, x: Any, room: int, tile: Tile, tiles: Regions, taps: Taps, decoding: Decoding
) -> None:
    """Resizes one source row along its width."""
    is_inside = min(taps.indices[0], taps.indices[(tile.columns - 1) * taps.each]) >= 0
    if tiles.channels == 1 and taps.each <= 2 and tile.columns >= LANES and is_inside:
        _widen_plane(strip, x, tile.columns, taps, decoding)
    elif taps.each == 1:
        _widen_by(1, strip, x, room, tile, tiles.channels, taps, decoding)
    elif taps.each == 2:
        _widen_by(2, strip, x, room, tile, tiles.channels, taps, decoding)
    else:
        _widen_by(taps.each, strip, x, room, tile, tiles.channels, taps, decoding)


@inline
def _widen_plane(strip: Floats, x: Any, columns: int, taps: Taps, decoding: Decoding) -> None:
    """With one channel, the lanes are neighbouring columns."""
    for vector in range(0, columns, LANES):
        column = min(vector, columns - LANES)
        indices, weights = taps.indices + column * taps.each, taps.weights + column * taps.each
        values = convert(pick(x, indices), np.float32) - decoding.zero
        if taps.each == 1:
            values *= load(weights)
        else:
            others = convert(pick(x, indices + LANES), np.float32) - decoding.zero
            pairs = join(values, others) * load_lanes(weights, TWO_VECTORS)
            values = _evens(pairs) + _odds(pairs)
        store(strip + column, values * decoding.gain)


@inline
def _widen_by(
    count: int,
    strip: Floats,
    x: Any,
    room: int,
    tile: Tile,
    channels: int,
    taps: Taps,
    decoding: Decoding,
) -> None:
    nothing = splat(np.float32(-0.0))  # unlike 0.0, it keeps the sign of a zero that it is added to
    for column in range(tile.columns):
        indices, weights = taps.indices + column * count, taps.weights + column * count
        target, channel = strip + column * tile.channels, 0
        left, right = indices[0] * channels, indices[count - 1] * channels
        if left < 0:
            _fill(target, tile.channels, decoding.outside * decoding.gain)
        elif count <= 2 and right + tile.channels + LANES <= room:
            near, far = weights[0] * decoding.gain, weights[count - 1] * decoding.gain
            while channel < tile.channels:
                total = (load_like(x + left + channel, nothing) - decoding.zero) * near
                if count == 2:
                    total = fma(load_like(x + right + channel, nothing) - decoding.zero, far, total)
                store(target + channel, total)
                channel += LANES
        else:
            for channel in range(0, tile.channels, LANES):
                total = nothing
                for tap in range(count):
                    at = indices[tap] * channels + channel
                    value = load_like(x + at, nothing, room - at) - decoding.zero
                    total = fma(value, weights[tap], total)
                store(target + channel, total * decoding.gain)


@inline
def _blend(
    y: Any, below: int, length: int, room: int, strips: Floats, taps: Taps, codes: Codes
) -> None:
    start = spread(-np.float32(-codes.zero_out), WIDE)  # -0.0 for floats
    upper, lower = strips + taps.indices[0], strips + taps.indices[taps.each - 1]
    upper_weight, lower_weight = taps.weights[0], taps.weights[taps.each - 1]
    if taps.each == 2:
        for at in range(0, length, WIDE):
            prefetch(y + below + at)  # a tile's rows are too short for the CPU to foresee
            total = fma(load_like(upper + at, start), upper_weight, start)
            total = fma(load_like(lower + at, start), lower_weight, total)
            store_within(y + at, rounded_for(y, total, codes.low, codes.high), room - at)
        return
    for at in range(0, length, WIDE):
        total = fma(load_like(upper + at, start), upper_weight, start)
        for tap in range(1, taps.each):
            total = fma(load_like(strips + taps.indices[tap] + at, start), taps.weights[tap], total)
        store_within(y + at, rounded_for(y, total, codes.low, codes.high), room - at)


@inline
def _fill(place: Floats, length: int, value: Any) -> None:
    for at in range(0, length, LANES):
        store(place + at, splat(value))
