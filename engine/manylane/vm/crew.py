"""Lanes: the memory in which each of a runtime's threads runs tapes."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

from manylane.executable.layout import CREW_SIZE, INDEX, LANE_BYTES


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Lane:
    """One thread's place in a crew. One thread at a time may use it."""

    __slots__ = ("address", "memory", "words")

    def __init__(self, memory: mmap.mmap, index: int, crew_size: int) -> None:
        self.address = address_of(memory) + index * LANE_BYTES
        self.memory = memoryview(memory)[index * LANE_BYTES :][:LANE_BYTES]
        self.words = self.memory.cast("q")
        self.words[INDEX], self.words[CREW_SIZE] = index, crew_size


class Crew:
    """Lanes that can join each other's runs."""

    def __init__(self, threads: int) -> None:
        memory = mmap.mmap(-1, threads * LANE_BYTES, flags=mmap.MAP_PRIVATE)
        if mmap.PAGESIZE > 4096:  # A huge page is then 32 or 512 MiB, of which a lane uses little.
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.lanes = [Lane(memory, index, threads) for index in range(threads)]
