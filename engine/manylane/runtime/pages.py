"""Memory straight from the system, which gets it back as soon as it is dropped."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from contextlib import suppress

import numpy as np

from manylane.errors import OverloadedError
from manylane.executable.layout import UNPOOLED_BYTES
from manylane.graph import Array, DType
from manylane.vm.plan import data_address

HUGE_PAGE = 2 << 20
_MEGABYTE = 1 << 20
_THREAD_HEAP_BYTES = 64 << 20


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def trim_heap(freed_bytes: int) -> None:
    """Makes glibc give back what this thread has just freed, which it would otherwise keep."""
    if freed_bytes < 4 * _MEGABYTE or sys.platform != "linux":
        return
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is None:
        return
    # malloc_trim skips the free end of a thread's heap, which after a load is tens of megabytes.
    # Allocating past it, without touching anything, turns that end into a gap for the moment.
    count = (freed_bytes + _THREAD_HEAP_BYTES) // _MEGABYTE
    filler = [np.empty(_MEGABYTE, np.uint8) for _ in range(count)]
    del filler[:-1]
    trim(0)


def unpooled_array(shape: tuple[int, ...], dtype: DType) -> Array:
    """`np.empty`, but a large one goes back to the system when dropped. `malloc` might keep it."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < UNPOOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, Pages(nbytes).bytes)


class Pages:
    """Private zeroed pages at a fixed address, mapped for as long as a view of `bytes` lives."""

    __slots__ = ("_mapping", "address", "bytes")

    def __init__(self, nbytes: int, *, is_sparse: bool = False) -> None:
        """If it `is_sparse`, most of it may never be touched, so huge pages would be a waste."""
        may_advise = hasattr(mmap, "MADV_HUGEPAGE")
        huge = nbytes // HUGE_PAGE * HUGE_PAGE if may_advise and not is_sparse else 0
        slack = HUGE_PAGE if huge else 0  # To align by. It is never touched, so never resident.
        try:
            self._mapping = mmap.mmap(-1, nbytes + slack, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise OverloadedError(f"the system has no {nbytes:,} bytes to give: {error}") from error
        whole = np.frombuffer(self._mapping, np.uint8)
        start = -data_address(whole) % HUGE_PAGE if huge else 0
        self.bytes = whole[start : start + nbytes]
        self.address: int = data_address(self.bytes)
        if huge or (may_advise and is_sparse):
            advice = mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE
            with suppress(OSError):  # A kernel may be built without huge pages.
                self._mapping.madvise(advice, start, huge or nbytes)

    def discard(self) -> None:
        """Gives the memory back, and keeps the addresses. The contents are lost."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
