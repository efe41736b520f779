"""The register tile: a few rows times one panel, with every sum in a register."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manylane.backends.cpu.vectors import (
    LANES,
    Pointer,
    Vector,
    convert,
    inline,
    load,
    load_lanes,
    local,
    prefetch,
    splat,
    typed,
)
from manylane.backends.cpu.vectors.dots import DOTS
from manylane.backends.cpu.weights.formats import Format

UNROLL = 4
_TWO_A_LANE = 2 * LANES


def accumulator(kind: Format, vectors: int) -> Callable[..., Pointer]:
    """The inner loop for one format of weights and a tile that is `vectors` wide."""
    value = np.float32 if kind is Format.FLOAT32 else np.int32
    vector_bytes = LANES * kind.step_bytes
    read = _offset if kind.has_offsets else _widened
    if kind.weights.itemsize == kind.inputs.itemsize:
        read = inline(lambda place, _: load(typed(place, value)))
    add_product, step_bytes = DOTS[kind.dot], vectors * vector_bytes
    # Unrolling pays where a sibling thread competes for the core's decoder. The integer loops
    # without VNNI are bound by their vector units, and only got slower.
    unrolls = not kind.is_integer or kind is Format.BYTES

    @inline
    def step(
        sums: Any, rows: int, starts: Any, at: int, weights: Pointer, offsets: Pointer
    ) -> None:
        panel = local(read(weights, offsets), vectors)
        for j in range(vectors):
            panel[j] = read(weights + j * vector_bytes, offsets + 4 * j * LANES)
        for i in range(rows):
            x = splat(typed(starts[i], value)[at])
            for j in range(vectors):
                sums[i * vectors + j] = add_product(x, panel[j], sums[i * vectors + j])

    @inline
    def accumulate(
        sums: Any,
        rows: int,
        starts: Any,
        stride: int,
        steps: int,
        weights: Pointer,
        offsets: Pointer,
        ahead: Any,
    ) -> Pointer:
        """sums[i, :] += starts[i][k * stride] * weights[k, :] for each step k.

        `rows` must be a constant. Gives the weights that follow. `ahead` is None, or a place
        and a pace at which to prefetch what will be needed next. Only the format `OFFSET`
        reads `offsets`.
        """
        # Short tiles are too rare to be worth compiling twice.
        unrolled = steps & -UNROLL if unrolls and rows * vectors >= 8 and steps >= 16 else 0
        for first in range(0, unrolled, UNROLL):
            for k in range(UNROLL):
                panel = weights + (first + k) * step_bytes
                step(sums, rows, starts, (first + k) * stride, panel, offsets)
                if k * step_bytes % 128 == 0:
                    _fetch(ahead, first + k)
        for k in range(unrolled, steps):
            step(sums, rows, starts, k * stride, weights + k * step_bytes, offsets)
            _fetch(ahead, k)
        return weights + steps * step_bytes

    return accumulate


def by_count(function: Callable[..., None], most: int) -> Callable[..., None]:
    """Calls `function(count, *arguments)` with a `count` that is a constant in each copy."""
    assert most <= 8

    @inline
    def call(count: int, arguments: tuple[Any, ...]) -> None:
        if count == most:
            function(most, *arguments)
        elif most > 7 and count == 7:
            function(7, *arguments)
        elif most > 6 and count == 6:
            function(6, *arguments)
        elif most > 5 and count == 5:
            function(5, *arguments)
        elif most > 4 and count == 4:
            function(4, *arguments)
        elif most > 3 and count == 3:
            function(3, *arguments)
        elif most > 2 and count == 2:
            function(2, *arguments)
        else:
            function(1, *arguments)

    return call


@inline
def even_parts(count: int, most: int) -> tuple[int, int, int]:
    """The fewest parts of at most `most`: how many, their size, and how many are one larger.

    Even parts beat full ones and a remainder, since a tile of one row runs at a quarter speed.
    """
    parts = (count + most - 1) // most
    return parts, count // parts, count % parts


@inline
def _fetch(ahead: Any, step: int) -> None:
    if ahead is not None:
        prefetch(ahead[0] + step * ahead[1])


@inline
def _widened(place: Pointer, _: Pointer) -> Vector:
    return convert(load_lanes(typed(place, np.int8), _TWO_A_LANE), np.int16)


@inline
def _offset(place: Pointer, offsets: Pointer) -> Vector:
    return _widened(place, offsets) + load_lanes(typed(offsets, np.int16), _TWO_A_LANE)
