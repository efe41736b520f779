"""Maximum and average pools over channels-last images of up to three dimensions.

A window is separable. For each output row, the input rows under it are first combined into one
strip, as plain runs of memory whatever the number of channels. The window then slides along that
strip, which is in scratch memory and is padded, so it needs no care at borders or at tails.
"""

from typing import Any, NamedTuple

import numpy as np

from manylane.backends.cpu.ops.images.kernels.regions import Tile, find_tile, room_from
from manylane.backends.cpu.ops.images.records import Codes, PoolStep, Regions, Slide
from manylane.backends.cpu.vectors import (
    LANES,
    Ints,
    Pointer,
    Vector,
    fma,
    inline,
    kernel,
    maximum,
    reinterpret,
    store,
    typed,
    where,
)
from manylane.backends.cpu.vectors.edges import (
    lanes_of,
    load_like,
    rounded_for,
    spread,
    store_within,
)
from manylane.backends.cpu.vectors.entry import Entry


class Scaling(NamedTuple):
    """For one output row: the taps above and below a pixel that are `inside`, and that count.

    An average is of at least `fewest` taps.
    """

    gain: Any
    fewest: int
    codes: Codes
    inside: int
    counted: int


def pool(average: bool, dtype: str, requantizes: bool) -> Entry:
    """Bytes are worked on as floats if it `requantizes`, in which sums of them are exact."""
    element = np.dtype(dtype).type
    work = np.float32 if requantizes else element
    lanes = LANES if work is np.float32 else 4 * LANES
    neutral = 0 if average else -np.inf if work is np.float32 else int(np.iinfo(dtype).min)
    combine = _add if average else _larger_or_nan if dtype == "float32" else _larger
    scale = (_mean if average else _rescaled) if requantizes else _counts if average else _unchanged
    gather_rows, slide = _row_gatherer(combine), _slider(combine, scale, requantizes)

    @kernel
    def pool_tile(item: int, scratch: Pointer, p: PoolStep) -> None:
        tiles, depth, height, width = p.tiles, p.depth, p.height, p.width
        tile, blank = find_tile(item, tiles, width.output), spread(work(neutral), lanes)
        offsets = typed(scratch, np.int64)
        strip = typed(offsets + (depth.kernel * height.kernel + 7) // 8 * 8, work)
        rest, level = divmod(tile.first_row, height.output)
        image, plane = divmod(rest, depth.output)
        for row in range(tile.first_row, tile.end_row):
            count = _list_rows(
                offsets, image, plane, level, depth, height, width.size * tiles.channels
            )
            reading = p.size, offsets, count, tile, tiles, width, blank
            if requantizes and p.codes.reads_floats:
                gather_rows(strip, typed(p.x, work), *reading)
            else:
                gather_rows(strip, typed(p.x, element), *reading)
            counted = _counted(plane, depth) * _counted(level, height)
            scaling = Scaling(p.gain, p.fewest, p.codes, count, counted)
            at = (row * width.output + tile.column) * tiles.channels + tile.channel
            room = room_from(row, tile, tiles, width.output)
            if requantizes and p.codes.writes_floats:
                slide(typed(p.y, work) + at, room, strip, tile, width, scaling, blank)
            else:
                slide(typed(p.y, element) + at, room, strip, tile, width, scaling, blank)
            level += 1
            if level == height.output:
                level, plane = 0, plane + 1
                if plane == depth.output:
                    plane, image = 0, image + 1

    return pool_tile


def _row_gatherer(combine: Any) -> Any:
    @inline
    def combine_runs(
        strip: Any, x: Any, length: int, room: int, offsets: Ints, count: int, blank: Vector
    ) -> None:
        step, at = lanes_of(blank), 0
        while at + 4 * step <= length and count:
            source = x + offsets[0] + at
            a, b = load_like(source, blank), load_like(source + step, blank)
            c, d = load_like(source + 2 * step, blank), load_like(source + 3 * step, blank)
            for index in range(1, count):
                source = x + offsets[index] + at
                a = combine(a, load_like(source, blank))
                b = combine(b, load_like(source + step, blank))
                c = combine(c, load_like(source + 2 * step, blank))
                d = combine(d, load_like(source + 3 * step, blank))
            store(strip + at, a)
            store(strip + at + step, b)
            store(strip + at + 2 * step, c)
            store(strip + at + 3 * step, d)
            at += 4 * step
        while at < length:
            a = blank
            for index in range(count):
                a = combine(
                    a, load_like(x + offsets[index] + at, blank, room - offsets[index] - at)
                )
            store(strip + at, a)
            at += step

    @inline
    def gather_rows(
        strip: Any,
        x: Any,
        size: int,
        offsets: Ints,
        count: int,
        tile: Tile,
        tiles: Regions,
        width: Slide,
        blank: Vector,
    ) -> None:
        left = tile.column * width.stride - width.before
        right = left + (tile.columns - 1) * width.stride + (width.kernel - 1) * width.dilation + 1
        first = min(max(left, 0), right)
        end = max(min(right, width.size), first)
        pixels = max(end - first, 1) if tile.channels == tiles.channels else 1
        _fill(strip, (first - left) * tile.channels, blank)
        for column in range(first, end, pixels):
            at, target = column * tiles.channels + tile.channel, (column - left) * tile.channels
            length = pixels * tile.channels
            combine_runs(strip + target, x + at, length, size - at, offsets, count, blank)
        _fill(strip + (end - left) * tile.channels, (right - end) * tile.channels, blank)

    return gather_rows


def _slider(combine: Any, scale: Any, requantizes: bool) -> Any:
    finish = _rounded if requantizes else _kept

    @inline
    def slide_taps(
        taps: int,
        y: Any,
        room: int,
        strip: Any,
        tile: Tile,
        width: Slide,
        scaling: Scaling,
        blank: Vector,
    ) -> None:
        gap = width.dilation * tile.channels
        for column in range(tile.column, tile.column + tile.columns):
            factor, zeros = scale(column, width, scaling)
            at = 0
            while at < tile.channels:
                total = load_like(strip + at, blank)
                for tap in range(1, taps):
                    total = combine(total, load_like(strip + at + tap * gap, blank))
                store_within(y + at, finish(y, total, factor, zeros, scaling.codes), room - at)
                at += lanes_of(blank)
            y, room = y + tile.channels, room - tile.channels
            strip += width.stride * tile.channels

    @inline
    def slide(
        y: Any, room: int, strip: Any, tile: Tile, width: Slide, scaling: Scaling, blank: Vector
    ) -> None:
        if width.kernel == 2:
            slide_taps(2, y, room, strip, tile, width, scaling, blank)
        elif width.kernel == 3:
            slide_taps(3, y, room, strip, tile, width, scaling, blank)
        else:
            slide_taps(width.kernel, y, room, strip, tile, width, scaling, blank)

    return slide


@inline
def _add(a: Vector, b: Vector) -> Vector:
    return a + b


@inline
def _larger(a: Vector, b: Vector) -> Vector:
    return maximum(b, a)


@inline
def _larger_or_nan(a: Vector, b: Vector) -> Vector:
    # All ones are a NaN, and setting them takes an `or` where any other NaN would take a blend.
    return reinterpret(where(b != b, -1, reinterpret(maximum(b, a), np.int32)), np.float32)


@inline
def _counts(column: int, width: Slide, scaling: Scaling) -> tuple[Any, Any]:
    """What a pixel's sums are divided by. A reciprocal would not give whole means exactly."""
    return np.float32(max(scaling.counted * _counted(column, width), scaling.fewest)), 0


@inline
def _mean(column: int, width: Slide, scaling: Scaling) -> tuple[Any, Any]:
    """What a pixel's sums are multiplied by, and what the zero points add to them."""
    first, end = _taps_between(column, width, 0, width.size)
    factor = scaling.gain / _counts(column, width, scaling)[0]
    zeros = np.float32(scaling.codes.zero_in * scaling.inside * (end - first))
    return factor, zeros


@inline
def _rescaled(column: int, width: Slide, scaling: Scaling) -> tuple[Any, Any]:
    return scaling.gain, np.float32(scaling.codes.zero_in)


@inline
def _unchanged(column: int, width: Slide, scaling: Scaling) -> tuple[Any, Any]:
    return 1, 0


@inline
def _rounded(y: Any, total: Vector, factor: Any, zeros: Any, codes: Codes) -> Vector:
    return rounded_for(y, fma(total - zeros, factor, codes.zero_out), codes.low, codes.high)


@inline
def _kept(y: Any, total: Vector, factor: Any, zeros: Any, codes: Codes) -> Vector:
    return total / factor


@inline
def _list_rows(
    offsets: Ints, image: int, plane: int, level: int, depth: Slide, height: Slide, length: int
) -> int:
    """Lists where the input rows under an output row start, and gives their number."""
    count = 0
    front, back = _taps_between(plane, depth, 0, depth.size)
    first, end = _taps_between(level, height, 0, height.size)
    for layer in range(front, back):
        top = (image * depth.size + _position(plane, layer, depth)) * height.size
        for tap in range(first, end):
            offsets[count] = (top + _position(level, tap, height)) * length
            count += 1
    return count


@inline
def _position(output: int, tap: int, axis: Slide) -> int:
    return output * axis.stride + tap * axis.dilation - axis.before


@inline
def _taps_between(output: int, axis: Slide, low: int, high: int) -> tuple[int, int]:
    start, first, end = _position(output, 0, axis), 0, axis.kernel
    if start < low:
        first = min(-((start - low) // axis.dilation), end)
    if _position(output, end - 1, axis) >= high:
        end = max(-((start - high) // axis.dilation), first)
    return first, end


@inline
def _counted(output: int, axis: Slide) -> int:
    first, end = _taps_between(output, axis, axis.low, axis.high)
    return end - first


@inline
def _fill(place: Any, length: int, blank: Vector) -> None:
    for at in range(0, length, lanes_of(blank)):
        store(place + at, blank)
