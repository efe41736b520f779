"""Any function of a byte, as a table."""

import numpy as np

from manylane.backends.cpu.ops.elementwise.records import LookupStep
from manylane.backends.cpu.vectors import (
    TARGET,
    Vector,
    inline,
    kernel,
    load_lanes,
    reinterpret,
    store,
    where,
)
from manylane.backends.cpu.vectors.shuffles import look_up_bytes, shuffle_bytes

WIDTH = 16 if TARGET.is_neon else 32
SHUFFLES = TARGET.is_neon or TARGET.has("avx2")


@inline
def _by_quarters(x: Vector, p: LookupStep) -> Vector:
    return look_up_bytes(p.table, x)


@inline
def _by_rows(x: Vector, p: LookupStep) -> Vector:
    """A shuffle looks into one row of 16 entries, and gives zero for a negative index.

    So the rows of `changes` up to a byte's own all count, and they add up (by exclusive or) to its
    row of the table. Each half of the table is done apart, since the sign is taken.
    """
    index, changes = x & 127, p.changes
    low = high = x ^ x
    for row in range(8):
        low ^= shuffle_bytes(changes + 16 * row, index)
        high ^= shuffle_bytes(changes + 16 * (row + 8), index)
        index -= 16
    return where(reinterpret(x, np.int8) < 0, high, low)


_in_registers = _by_quarters if TARGET.is_neon else _by_rows


@kernel
def lookup(item: int, p: LookupStep) -> None:
    start, end = item * p.chunk, min(p.length, (item + 1) * p.chunk)
    whole = end - (end - start) % WIDTH if SHUFFLES else start
    for at in range(start, whole, WIDTH):
        store(p.y + at, _in_registers(load_lanes(p.x + at, WIDTH), p))
    for at in range(whole, end):
        p.y[at] = p.table[p.x[at]]
