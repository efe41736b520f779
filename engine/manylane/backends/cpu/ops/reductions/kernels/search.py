"""ArgMax and ArgMin along the middle axis, over the same tiles as the reductions.

Values are compared as integer keys of which the greatest wins, so NaN needs no second look.
"""

from typing import Any

import numpy as np

from manylane.backends.cpu.ops.movement.kernels.rows import locate
from manylane.backends.cpu.ops.reductions.kernels.folding import place
from manylane.backends.cpu.ops.reductions.records import SearchStep
from manylane.backends.cpu.vectors import (
    LANES,
    Ints,
    Vector,
    address,
    copy_bytes,
    inline,
    item_range,
    kernel,
    load,
    load_lanes,
    local,
    maximum,
    minimum,
    reduce_max,
    reinterpret,
    splat,
    store,
    typed,
    where,
)
from manylane.backends.cpu.vectors.entry import Entry
from manylane.backends.cpu.vectors.lanewise import highest_bit, least, lowest_bit, mask_bits


def _keys(dtype: np.dtype[Any], smallest: bool) -> tuple[Any, Any]:
    """The type of the keys, and the function that gives them."""
    if dtype.kind != "f":
        return dtype.type, inline((lambda x: ~x) if smallest else (lambda x: x))
    integer = np.dtype(f"int{8 * dtype.itemsize}").type
    sign, greatest = 8 * dtype.itemsize - 1, int(np.iinfo(integer).max)

    def key(x: Vector) -> Vector:
        bits = reinterpret(0.0 - x if smallest else x + 0.0, integer)  # either makes -0.0 into 0.0
        return where(x != x, greatest, bits ^ (bits >> sign & greatest))

    return integer, inline(key)


def _row_searcher(dtype: np.dtype[Any], smallest: bool, last: bool) -> Any:
    element, size, (key_type, key) = dtype.type, dtype.itemsize, _keys(dtype, smallest)
    lanes = max(LANES, 32 // size) if size < 4 else LANES
    lowest, choose = int(np.iinfo(key_type).min), highest_bit if last else lowest_bit

    @inline
    def among_words(keys: Vector, positions: Vector, length: int) -> int:
        keys = where(positions < length, keys, lowest)
        return choose(mask_bits(keys == reduce_max(keys)) & mask_bits(positions < length))

    @inline
    def among_bytes(keys: Vector, positions: Vector, length: int) -> int:
        """Each byte's rank goes above its position in 16 bits, so that the least tells both."""
        outside = where(positions < length, positions ^ positions, -1)
        ranks = reinterpret(keys ^ ~lowest | outside, np.uint16)
        ties = reinterpret((length - 1 - positions if last else positions) | outside, np.uint16)
        found = least(minimum(ranks << 8 | ties & 0xFF, ranks & 0xFF00 | ties >> 8)) & 0xFF
        return length - 1 - found if last else found

    in_vector = among_bytes if size == 1 else among_words

    @inline
    def in_long_row(x: Any, length: int) -> int:
        final = length - lanes
        peaks = key(load_lanes(x + final, lanes))
        for at in range(0, final, lanes):
            peaks = maximum(peaks, key(load_lanes(x + at, lanes)))
        peak = reduce_max(peaks)
        for passed in range(0, length, lanes):
            at = max(final - passed, 0) if last else min(passed, final)
            found = mask_bits(key(load_lanes(x + at, lanes)) == peak)
            if found:
                return at + choose(found)
        return 0  # only if the caller is writing to the input

    @inline
    def in_rows(y: Ints, x: Any, rows: int, length: int, readable: int) -> None:
        if length > lanes:
            for row in range(rows):
                y[row] = in_long_row(x + row * length, length)
            return
        spare, numbers = local(element(0), lanes), local(key_type(0), lanes)
        for lane in range(lanes):
            spare[lane], numbers[lane] = 0, lane
        positions = load_lanes(numbers, lanes)
        for row in range(rows):
            values = x + row * length
            if row * length + lanes > readable:
                copy_bytes(spare, values, length * size)
                values = spare
            y[row] = in_vector(key(load_lanes(values, lanes)), positions, length)

    return in_rows


def extreme(dtype: str, smallest: bool, last: bool) -> Entry:
    """An axis of several segments takes several rounds, which hand on two tensors.

    `winners`, if given, gets the value that was found in each segment. `origins`, if given, has
    for each element of `x` its position on the axis that the first round searched.
    """
    element, key = getattr(np, dtype), _keys(np.dtype(dtype), smallest)[1]
    in_rows = _row_searcher(np.dtype(dtype), smallest, last)

    @inline
    def in_columns(x: Any, length: int, inner: int, readable: int) -> Vector:
        peaks, found = key(load(x, readable)), splat(np.int32(0))
        for position in range(1, length):
            keys = key(load(x + position * inner, readable - position * inner))
            found = where(keys >= peaks if last else keys > peaks, position, found)
            peaks = maximum(keys, peaks)
        return found

    @kernel
    def extreme(item: int, p: SearchStep) -> None:
        corner, values, inner = local(item, 3), typed(p.x, element), p.middle.inner
        for tile in item_range(item, p.tiles.chunk, p.tiles.total):
            rows, length = locate(p.tiles, tile, corner, 3)
            first, target, width = place(p.middle, p.tiles, corner)
            if inner == 1:
                in_rows(p.y + target, values + first, rows, length, p.middle.elements - first)
            else:
                for row in range(rows):
                    for column in range(0, width, LANES):
                        at, done = first + row * length * inner + column, row * width + column
                        found = in_columns(values + at, length, inner, p.middle.elements - at)
                        store(p.y + (target + done), found, rows * width - done)
            for done in range(rows * width if address(p.winners) or address(p.origins) else 0):
                row, column = divmod(done, width)
                position = p.y[target + done]
                at = first + (row * length + position) * inner + column
                p.y[target + done] = p.origins[at] if address(p.origins) else corner[1] + position
                if address(p.winners):
                    typed(p.winners, element)[target + done] = values[at]

    return extreme
