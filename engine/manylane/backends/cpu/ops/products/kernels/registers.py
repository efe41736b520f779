"""The register tile: a few rows times one panel, with every sum in a register."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manylane.backends.cpu.ops.products.kernels.counts import MOST_ROWS
from manylane.backends.cpu.vectors import (
    LANES,
    TARGET,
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
from manylane.backends.cpu.vectors.shuffles import broadcast, four_at, zipper
from manylane.backends.cpu.weights.formats import Format

UNROLL = 4
_TWO_A_LANE, _BY_LANE = 2 * LANES, TARGET.is_neon
_swap_corners = zipper(LANES // 2)
"""From two rows of four columns to two squares of 2 by 2, and back."""


def accumulator(kind: Format, vectors: int) -> Callable[..., Pointer]:
    """The inner loop for one format of weights and a tile that is `vectors` wide."""
    if kind.is_paired:
        return _pair_accumulator(kind, vectors)
    value = np.float32 if kind is Format.FLOAT32 else np.int32
    vector_bytes = LANES * kind.step_bytes
    read = _offset if kind.has_offsets else _widened
    if kind.weights.itemsize == kind.inputs.itemsize:
        read = inline(lambda place, _: load(typed(place, value)))
    add_product, step_bytes = DOTS[kind.dot], vectors * vector_bytes
    # Unrolling pays where a sibling thread competes for the core's decoder. The integer loops
    # without VNNI are bound by their vector units, and only got slower.
    unrolls = not kind.is_integer or kind is Format.BYTES
    unrolls |= kind is Format.SIGNED_BYTES and TARGET.has("dotprod")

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
    def one_by_one(sums: Any, rows: int, starts: Any, first: int, walk: Any) -> None:
        stride, weights, offsets, ahead = walk
        for k in range(UNROLL):
            panel = weights + (first + k) * step_bytes
            step(sums, rows, starts, (first + k) * stride, panel, offsets)
            if k * step_bytes % 128 == 0:
                _fetch(ahead, first + k)

    @inline
    def by_lane(sums: Any, rows: int, starts: Any, first: int, walk: Any) -> None:
        """The rows stay in registers, which may leave only two for the weights."""
        weights, ahead = walk[1], walk[3]
        fours = local(four_at(typed(starts[0], value) + first), MOST_ROWS)
        for i in range(rows):
            fours[i] = four_at(typed(starts[i], value) + first)
        for pair in range(0, UNROLL * vectors, 2):
            place = weights + first * step_bytes + pair * vector_bytes
            two = read(place, place), read(place + vector_bytes, place)
            for half in range(2):
                k, j = divmod(pair + half, vectors)
                for i in range(rows):
                    at = i * vectors + j
                    sums[at] = add_product(broadcast(fours[i], k), two[half], sums[at])
        for k in range(UNROLL):
            if k * step_bytes % 128 == 0:
                _fetch(ahead, first + k)

    four_steps = by_lane if _BY_LANE else one_by_one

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
        # On x86, short tiles are too rare to be worth compiling twice.
        suits = stride == 1 if _BY_LANE else rows * vectors >= 8 and steps >= 16
        unrolled = steps & -UNROLL if unrolls and suits else 0
        for first in range(0, unrolled, UNROLL):
            four_steps(sums, rows, starts, first, (stride, weights, offsets, ahead))
        for k in range(unrolled, steps):
            step(sums, rows, starts, k * stride, weights + k * step_bytes, offsets)
            _fetch(ahead, k)
        return weights + steps * step_bytes

    return accumulate


def _pair_accumulator(kind: Format, vectors: int) -> Callable[..., Pointer]:
    """The same for rows in pairs, which lie at the even `starts`."""
    add_square, squares = DOTS[kind.dot], 2 * vectors

    @inline
    def swap(sums: Any, pairs: int) -> None:
        for pair in range(pairs):
            for j in range(vectors):
                own = sums + (pair * squares + j)
                own[0], own[vectors] = _swap_corners(own[0], own[vectors])

    @inline
    def step(sums: Any, pairs: int, starts: Any, k: int, words: Any) -> None:
        for j in range(squares):
            columns = load(words + (k * squares + j) * LANES)
            for pair in range(pairs):
                x = load(typed(starts[2 * pair], np.int32) + k * LANES)
                at = pair * squares + j % 2 * vectors + j // 2
                sums[at] = add_square(x, columns, sums[at])

    @inline
    def accumulate(
        sums: Any, rows: int, starts: Any, _: int, steps: int, weights: Any, __: Any, ahead: Any
    ) -> Pointer:
        pairs, words = (rows + 1) // 2, typed(weights, np.int32)
        for at in range(rows * vectors, pairs * squares):
            sums[at] = sums[at - vectors]
        swap(sums, pairs)
        for first in range(0, steps & -UNROLL, UNROLL):
            for k in range(UNROLL):
                step(sums, pairs, starts, first + k, words)
                if k * squares % 16 == 0:
                    _fetch(ahead, first + k)
        for k in range(steps & -UNROLL, steps):
            step(sums, pairs, starts, k, words)
        swap(sums, pairs)
        return typed(words + steps * squares * LANES, np.uint8)

    return accumulate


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
