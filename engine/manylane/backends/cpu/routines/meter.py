"""An allocator for NumPy that counts bytes on a meter, and asks before it passes the limit.

It wraps NumPy's own. Arrays may outlive the meter's use, so each allocation begins with its size
and the meter's round, and is taken off the count only in that round.
"""

import mmap

import numpy as np

from manylane.backends.cpu.vectors import Ints, address, inline, typed
from manylane.backends.cpu.vectors.entry import call_routine, routine
from manylane.backends.cpu.vectors.system import advise, atomic_add, atomic_read
from manylane.executable.layout import (
    INNER_CALLOC,
    INNER_CONTEXT,
    INNER_FREE,
    INNER_MALLOC,
    INNER_REALLOC,
    METER_ASK,
    METER_LIMIT,
    METER_ROUND,
    METER_UNPOOLS,
    METER_USED,
    UNPOOLED_BYTES,
)

SIZE, ROUND = range(2)
HEADER_BYTES = 16
MOST_BYTES = 1 << 60
LARGEST_PAGE = 64 << 10
DISCARD = mmap.MADV_DONTNEED


@routine
def malloc(meter: Ints, size: int) -> int:
    if not _count(meter, size):
        return 0
    block = call_routine(meter[INNER_MALLOC], meter[INNER_CONTEXT], size + HEADER_BYTES)
    return _label(meter, block, size)


@routine
def calloc(meter: Ints, count: int, each: int) -> int:
    size = count * each  # NumPy has checked that it does not overflow.
    if not _count(meter, size):
        return 0
    block = call_routine(meter[INNER_CALLOC], meter[INNER_CONTEXT], size + HEADER_BYTES, 1)
    return _label(meter, block, size)


@routine
def realloc(meter: Ints, data: int, size: int) -> int:
    old = data - HEADER_BYTES if data else 0
    counts = not old or typed(old, np.int64)[ROUND] == meter[METER_ROUND]
    growth = size - typed(old, np.int64)[SIZE] if old else size
    if counts and not _count(meter, growth):
        return 0
    block = call_routine(meter[INNER_REALLOC], meter[INNER_CONTEXT], old, size + HEADER_BYTES)
    if not block:
        atomic_add(meter + METER_USED, -growth if counts else 0)
        return 0
    header = typed(block, np.int64)
    header[SIZE], header[ROUND] = size, meter[METER_ROUND] if counts else -1
    return block + HEADER_BYTES


@routine
def free(meter: Ints, data: int, _: int) -> int:
    if data:
        header = typed(data - HEADER_BYTES, np.int64)
        if header[ROUND] == meter[METER_ROUND]:
            atomic_add(meter + METER_USED, -header[SIZE])
        if meter[METER_UNPOOLS] and header[SIZE] >= UNPOOLED_BYTES:
            start = (data + LARGEST_PAGE - 1) // LARGEST_PAGE * LARGEST_PAGE
            advise(start, (data + header[SIZE] - start) // LARGEST_PAGE * LARGEST_PAGE, DISCARD)
        call_routine(meter[INNER_FREE], meter[INNER_CONTEXT], header, header[SIZE] + HEADER_BYTES)
    return 0


@inline
def _count(meter: Ints, size: int) -> bool:
    if not -MOST_BYTES < size < MOST_BYTES:
        return False
    if size > 0 and meter[METER_USED] + size > meter[METER_LIMIT]:
        call_routine(meter[METER_ASK], meter[METER_USED] + size)
        if meter[METER_USED] + size > atomic_read(meter + METER_LIMIT):
            return False
    atomic_add(meter + METER_USED, size)
    return True


@inline
def _label(meter: Ints, block: int, size: int) -> int:
    if not block:
        atomic_add(meter + METER_USED, -size)
        return 0
    header = typed(block, np.int64)
    header[SIZE], header[ROUND] = size, meter[METER_ROUND]
    return address(header) + HEADER_BYTES
