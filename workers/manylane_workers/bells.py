"""Bells: how machine code, which has no GIL, wakes a thread or an event loop."""

from __future__ import annotations

import ctypes
import os
import select
import weakref
from ctypes import c_int, c_int64, c_void_p

from manylane_workers.rules import state

_allocate = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(c_int, c_void_p, c_int64, c_int)(
    ("PyThread_acquire_lock_timed", ctypes.pythonapi)
)
_ACQUIRED, _INTERRUPTIBLE = 1, 1


def new_lock() -> int:
    """The address of one of Python's own locks. Its few bytes are never freed."""
    if not (lock := _allocate()):
        raise MemoryError("a lock could not be made")
    return int(lock)


class LockBell(state.Bell):
    """The quickest way to wake a thread."""

    def __init__(self) -> None:
        self.address, self.lock = ctypes.addressof(self), new_lock()
        self.wait(0)

    def wait(self, seconds: float | None) -> bool:
        """Says whether it has rung. A signal ends the wait early."""
        microseconds = -1 if seconds is None else max(int(seconds * 1e6), 0)
        return bool(_acquire(self.lock, microseconds, _INTERRUPTIBLE) == _ACQUIRED)


class PipeBell(state.Bell):
    """For those who must not block their thread: event loops, and green threads as in gevent."""

    def __init__(self) -> None:
        self.address = ctypes.addressof(self)
        self.read_end, self.write_end = ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
            weakref.finalize(self, os.close, end).atexit = False

    def wait(self, seconds: float | None) -> bool:
        """Says whether it has rung, and leaves the pipe unread."""
        return bool(select.select([self.read_end], [], [], seconds and max(seconds, 0))[0])
