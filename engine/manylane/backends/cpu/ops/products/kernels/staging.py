"""Staging: copying the part of an image that a block of outputs reads, with its padding.

Afterwards no window has a border to check, and the values are in the type that is multiplied.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.records import Axis, Levels
from manylane.backends.cpu.vectors import (
    LANES,
    Pointer,
    Vector,
    address,
    convert,
    inline,
    load_lanes,
    local,
    reinterpret,
    splat,
    store,
    where,
)

_SHORT = 8


@inline
def block_of(axis: Axis, index: int) -> tuple[int, int]:
    """The first output of a block, and how many it has."""
    return index * axis.block, min(axis.block, axis.outputs - index * axis.block)


@inline
def extent(axis: Axis, outputs: int) -> int:
    """The staged positions that so many outputs read."""
    if axis.unfolded:
        return outputs * axis.taps
    return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1


@inline
def output_step(axis: Axis) -> int:
    """The staged positions from one output's window to the next one's."""
    return axis.taps if axis.unfolded else axis.stride


@inline
def origin(axis: Axis, first: int, position: int) -> int:
    """Where in the image a staged position comes from. It may lie in the padding."""
    if axis.unfolded:
        position = position // axis.taps * axis.stride + position % axis.taps * axis.dilation
    return first * axis.stride - axis.before + position


@inline
def taps_that_reach(axis: Axis, block: tuple[int, int]) -> tuple[int, int]:
    """The first and the end of the taps that are not in the padding for all of a block."""
    first, end, start = 0, axis.taps, block[0] * axis.stride - axis.before
    while first < end and start + (block[1] - 1) * axis.stride + first * axis.dilation < 0:
        first += 1
    while first < end and start + (end - 1) * axis.dilation >= axis.size:
        end -= 1
    return first, end


@inline
def zero_point(levels: Levels, zeros: Pointer, at: int) -> int:
    return zeros[at] ^ levels.flip if address(zeros) else levels.zero


def stager(staged: str) -> tuple[Any, Callable[..., None]]:
    """The type that is read, and a function that stages one plane as `staged`.

    It takes the `rows` and `columns` (first, count) of outputs. A pixel has `channels` values, and
    pixels are `pitch` apart. The padding is `fill`, and so is the plane if it is not `inside`.
    """
    source, change = _CONVERSIONS[staged]
    wide = LANES * (1 if source is np.float32 else 2)
    copy_long, copy_short = _copier(change, wide), _copier(change, _SHORT)

    @inline
    def copy(target: Any, start: Any, count: int, flip: int) -> None:
        if count >= wide:
            copy_long(target, start, count, flip)
        elif wide > _SHORT and count >= _SHORT:
            copy_short(target, start, count, flip)
        else:
            one = local(target[0], 1)
            for at in range(count):
                store(one, change(load_lanes(start + at, 1), flip))
                target[at] = one[0]

    @inline
    def pad(target: Any, count: int, fill: Vector) -> None:
        """May write past its end, where the next pixels go or scratch is free."""
        for at in range(0, count, LANES):
            store(target + at, fill)

    @inline
    def stage(
        plane: Any,
        inside: bool,
        height: Axis,
        width: Axis,
        rows: tuple[int, int],
        columns: tuple[int, int],
        channels: int,
        pitch: int,
        target: Any,
        fill: Any,
        flip: int,
    ) -> None:
        pixels, left, padding = extent(width, columns[1]), origin(width, columns[0], 0), splat(fill)
        low = min(max(-left, 0), pixels)
        high = max(min(width.size - left, pixels), low)
        for position in range(extent(height, rows[1])):
            row = origin(height, rows[0], position)
            line = plane + row * width.size * pitch
            if not (inside and 0 <= row < height.size):
                pad(target, pixels * channels, padding)
            elif width.unfolded:
                for pixel in range(columns[1]):
                    for tap in range(width.taps):
                        column = left + pixel * width.stride + tap * width.dilation
                        place = target + (pixel * width.taps + tap) * channels
                        if 0 <= column < width.size:
                            copy(place, line + column * pitch, channels, flip)
                        else:
                            pad(place, channels, padding)
            else:
                pad(target, low * channels, padding)
                if channels == pitch:
                    start = line + (left + low) * pitch
                    copy(target + low * pitch, start, (high - low) * pitch, flip)
                else:
                    for pixel in range(low, high):
                        start = line + (left + pixel) * pitch
                        copy(target + pixel * channels, start, channels, flip)
                pad(target + high * channels, (pixels - high) * channels, padding)
            target += pixels * channels

    return source, stage


def _copier(change: Any, lanes: int) -> Any:
    """For at least so many `lanes`. The last vector overlaps the one before it."""

    def copy(target: Any, start: Any, count: int, flip: int) -> None:
        for at in range(0, count - lanes, lanes):
            store(target + at, change(load_lanes(start + at, lanes), flip))
        store(target + (count - lanes), change(load_lanes(start + (count - lanes), lanes), flip))

    return inline(copy)


@inline
def _to_bfloat16(x: Vector, _: int) -> Vector:
    bits = reinterpret(x, np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return convert(where(x == x, rounded, 0x7FC0), np.uint16)


_CONVERSIONS: dict[str, tuple[Any, Any]] = {
    "float32": (np.float32, inline(lambda x, _: x)),
    "uint16": (np.float32, _to_bfloat16),
    "uint8": (np.uint8, inline(lambda x, flip: x ^ flip)),
    "int8": (np.uint8, inline(lambda x, flip: x ^ (flip ^ 128))),
    "int16": (np.uint8, inline(lambda x, flip: convert(x ^ flip, np.int16))),
}
