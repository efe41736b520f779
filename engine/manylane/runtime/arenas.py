"""Arenas: the memory of runs' intermediate tensors. They come and go under the pool's lock."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable
from ctypes import addressof
from time import monotonic_ns

from manylane.runtime.pages import HUGE_PAGE, Pages, round_up
from manylane_workers import Job, Pool
from manylane_workers.rules import orders, state
from manylane_workers.rules.ledger import suits

BIG_BYTES = 4 << 20
BIG_IDLE_NS = 2_000_000_000
"""How long a big arena may stay idle."""


@functools.lru_cache(maxsize=256)
def arena_size(nbytes: int) -> int:
    """Up to 1/16 more, so that a decoder does not need a new arena at every token."""
    return round_up(nbytes, max(mmap.PAGESIZE, 1 << max(nbytes.bit_length() - 5, 0)))


class Arena(state.Arena):
    def __init__(self, size: int, outgrown: Arena | None) -> None:
        """A small one has addresses to spare, so that its successor need not fault its pages in."""
        if outgrown and size <= outgrown.pages.bytes.size:
            self.pages: Pages = outgrown.pages
        else:
            self.pages = Pages(max(size, HUGE_PAGE - mmap.PAGESIZE))
        self.start, self.size = self.pages.address, size


class Arenas:
    """They are lent to runs of any network, so their number follows the runs in progress."""

    def __init__(self, pool: Pool, most_idle: int) -> None:
        self._pool, self._most_idle = pool, most_idle
        self._all: dict[int, Arena] = {}

    def start_of(self, job: Job) -> int:
        return self._all[job.arena_address].start if job.arena_address else 0

    def lend(self, job: Job) -> int:
        """Makes a job's lease what it needs, or gives the address of the account without room."""
        lacking = self._pool.order(orders.LEND, job)
        if lacking and job.arena_bytes and not job.arena_address:
            size = job.arena_bytes
            outgrown = self.drop(lambda idle: size // 2 <= idle.size < size, most=1)
            return self.offer(job, outgrown.pop() if outgrown else None)
        return lacking

    def offer(self, job: Job, outgrown: Arena | None) -> int:
        """The same, with a new arena."""
        arena = Arena(job.arena_bytes, outgrown)
        self._all[addressof(arena)] = arena
        if lacking := self._pool.order(orders.LEND, job, addressof(arena)):
            del self._all[addressof(arena)]
        return lacking

    def count(self, nbytes: int) -> int:
        """How many would do for a job that needs so much, idle or not."""
        return sum(suits(arena.size, nbytes) for arena in self._all.values())

    def drop(self, is_unwanted: Callable[[Arena], bool], most: int | None = None) -> list[Arena]:
        """Lets go of idle arenas, the longest idle first, and gives them."""
        dropped: list[Arena] = []
        for arena in filter(is_unwanted, reversed(self._idle())):
            if len(dropped) != most and self._pool.order(orders.RETIRE, arena):
                dropped.append(self._all.pop(addressof(arena)))
        return dropped

    def sweep(self) -> bool:
        """Drops those that have been idle for too long, or are too many. Says if more may be."""
        before_ns, idle = monotonic_ns() - BIG_IDLE_NS, self._idle()
        surplus = {*idle[self._most_idle :]}
        self.drop(lambda x: x in surplus or (x.size >= BIG_BYTES and x.idle_ns < before_ns))
        return any(arena.size >= BIG_BYTES for arena in idle)

    def _idle(self) -> list[Arena]:
        """Workers change the list meanwhile, so it may be inexact. `RETIRE` is not."""
        found: dict[int, Arena] = {}
        address = self._pool.board.ledger.idle_address
        while address in self._all and address not in found:
            found[address] = arena = self._all[address]
            address = arena.next_address
        return [*found.values()]
