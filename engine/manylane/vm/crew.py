"""Lanes: the memory in which each of a runtime's threads runs tapes."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from typing import ClassVar

from manylane.executable.layout import GIVE_WAY, LANE_BYTES, PAUSE

_ITEMS_TO_GIVE_WAY = 4


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Lane:
    """One thread's place in a crew. One thread at a time may use it, and any may set `pause`."""

    __slots__ = ("crew", "index", "lanes", "memory", "pause", "words")
    routine: ClassVar[Callable[[int, int, int], int] | None] = None
    """The machine code that assists, once a segment has been linked."""

    def __init__(self, memory: mmap.mmap, index: int, lanes: int) -> None:
        self.crew, self.index, self.lanes = address_of(memory), index, lanes
        self.memory = memoryview(memory)[index * LANE_BYTES :][:LANE_BYTES]
        self.words = self.memory.cast("q")
        self.pause = ctypes.c_int64.from_buffer(self.memory, 8 * PAUSE)

    def give_way(self) -> None:
        """Makes its thread yield the core before each of its next few work items."""
        self.words[GIVE_WAY] = _ITEMS_TO_GIVE_WAY

    def assist(self) -> None:
        """Works on other lanes' runs, without the GIL, until paused or idle for a moment."""
        if assist := Lane.routine:
            assist(self.crew, self.index, self.lanes)


class Crew:
    """Lanes that can join each other's runs."""

    def __init__(self, threads: int) -> None:
        memory = mmap.mmap(-1, threads * LANE_BYTES, flags=mmap.MAP_PRIVATE)
        self.lanes = [Lane(memory, index, threads) for index in range(threads)]
