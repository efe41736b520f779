"""The runtime's working memories. `Memory` guards all of this with its lock."""

from __future__ import annotations

import weakref
from collections.abc import Collection

from manylane.runtime.accounts import Lease
from manylane.runtime.pages import Arena


class ArenaPool:
    """Arenas are lent to runs of any network, so their number follows the runs in progress."""

    def __init__(self, most_idle: int) -> None:
        self._most_idle = most_idle
        self._idle: list[Arena] = []
        self.of_handles: weakref.WeakSet[Arena] = weakref.WeakSet()

    def lend(self, lease: Lease, size: int) -> int:
        """Gives a lease an arena of at least `size` bytes, and returns its address."""
        arena = lease.arena = self._candidate(lease, size) or Arena()
        if arena in self._idle:
            self._idle.remove(arena)
        if arena.size < size:
            arena.resize(size)
        return arena.address

    def take_back(self, lease: Lease) -> None:
        arena, lease.arena = lease.arena, None
        if arena is not None and arena is not lease.own_arena:
            self._idle.append(arena)
            if len(self._idle) > self._most_idle:
                del self._idle[0]

    def latest_idle(self) -> Arena | None:
        return self._idle[-1] if self._idle else None

    def growth(self, lease: Lease, size: int) -> int:
        """How many more bytes there would be after `lend`."""
        arena = self._candidate(lease, size)
        return size if arena is None else max(0, size - arena.size)

    def total_bytes(self, leases: Collection[Lease]) -> int:
        arenas = {*self._idle, *self.of_handles, *(each.arena for each in leases if each.arena)}
        return sum(arena.size for arena in arenas)

    def drop_idle(self) -> None:
        self._idle.clear()

    def empty_idle_handles(self, leases: Collection[Lease]) -> None:
        for arena in set(self.of_handles).difference(lease.arena for lease in leases):
            arena.clear()

    def _candidate(self, lease: Lease, size: int) -> Arena | None:
        """The lease's own; else the smallest idle one that is large enough; else the largest."""
        best = lease.arena or lease.own_arena
        if best is None:
            for arena in self._idle:
                if (
                    best is None
                    or size <= arena.size <= best.size
                    or best.size < min(size, arena.size)
                ):
                    best = arena
        return best
