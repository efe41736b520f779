"""Errands: slow calls into Python, such as loads, which have threads of their own and no slot.

Guarantees:

- The next errand is one of the tenant that has the fewest under way, and then has had least time
  for errands, by weight. The last free thread is kept for a tenant that has none under way.
- An errand's CPU time is charged to its tenant. At each `checkpoint` it stops if it is unwanted,
  offers the GIL, and rests if its tenant is ahead of one whose jobs are waiting.
"""

from __future__ import annotations

import contextvars
import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from manylane_workers.jobs import Tenant
from manylane_workers.pool import Pool
from manylane_workers.waiting import Latch

T = TypeVar("T")

STRETCH_NS = 1_000_000
"""How long an errand goes on before a checkpoint does anything. At first it is four times that."""
MOST_REST = 3
"""In stretches, for each one worked. So a flood of jobs slows an errand, and cannot stop it."""


class Abandoned(BaseException):
    """Nobody wants the errand's result. Like a cancellation, it passes `except Exception`."""


class Errand(Latch, Generic[T]):
    """A call to be made on another thread, in the context of the caller who asked for it."""

    def __init__(
        self,
        pool: Pool,
        tenant: Tenant,
        call: Callable[[Errand[T]], T],
        undo: Callable[[T], object],
    ) -> None:
        super().__init__()
        self.tenant, self.cpu_ns = tenant, 0
        self._pool, self._call, self._undo = pool, call, undo
        self._context = contextvars.copy_context()
        self._values: list[T] = []
        self._error: BaseException | None = None
        self._is_wanted = True
        self._thread_ns = self._due_ns = 0

    def perform(self) -> None:
        self._thread_ns, self._due_ns = time.thread_time_ns(), time.monotonic_ns() + 4 * STRETCH_NS
        try:
            if self._is_wanted:
                self._values.append(self._context.run(self._call, self))
        except Abandoned:
            pass
        except BaseException as error:
            self._error = error
        del self._call
        self._charge()
        if not self._is_wanted:
            self._abandon()

    def fail(self, error: BaseException) -> None:
        del self._call
        self._error = error
        self.open()

    def checkpoint(self) -> None:
        """For the call to make often, wherever it holds no lock and can be undone."""
        if not self._is_wanted:
            raise Abandoned
        if time.monotonic_ns() >= self._due_ns:
            before_ns = self.cpu_ns
            is_ahead = self._charge()
            worked_ns = min(self.cpu_ns - before_ns, 20 * STRETCH_NS)
            time.sleep(is_ahead * MOST_REST * worked_ns / 1e9)
            self._due_ns = time.monotonic_ns() + STRETCH_NS

    async def outcome(self) -> T:
        """If the wait is cancelled, the call stops at its next checkpoint, or else is undone."""
        try:
            await self.wait()
        except BaseException:
            self._abandon()
            raise
        return self._result()

    def outcome_blocking(self) -> T:
        try:
            self.wait_blocking()
        except BaseException:
            self._abandon()
            raise
        return self._result()

    def _result(self) -> T:
        if self._error is None:
            return self._values[0]
        try:
            raise self._error
        finally:
            self._error = None  # The traceback refers to this object; leave no cycle.

    def _charge(self) -> bool:
        before_ns, self._thread_ns = self._thread_ns, time.thread_time_ns()
        self.cpu_ns += self._thread_ns - before_ns
        return self._pool.charge(self.tenant, self._thread_ns - before_ns)

    def _abandon(self) -> None:
        self._is_wanted = False
        with self._pool.lock:
            if self._values:
                self._undo(self._values.pop())


@dataclass(slots=True)
class _Line:
    """One tenant's errands."""

    time: float
    most: int = 0
    running: int = 0
    place: int = -1
    """The number of its one entry in the heap that counts."""
    waiting: deque[Errand[Any]] = field(default_factory=deque)


class Errands:
    """`threads` threads must call `work`. The pool's lock guards it."""

    def __init__(self, pool: Pool, threads: int) -> None:
        self.lines: dict[Tenant, _Line] = {}
        """Of the tenants that have errands."""
        self._free = threads
        self._news = threading.Condition(pool.lock)
        self._heap: list[tuple[int, float, int, _Line]] = []
        self._places, self._floor, self._is_closed = itertools.count(), 0.0, False

    def submit(self, errand: Errand[Any], most_at_once: int) -> None:
        with self._news:
            line = self.lines.setdefault(errand.tenant, _Line(self._floor))
            line.most = most_at_once
            line.waiting.append(errand)
            self._review(line)

    def fail_all(self, error: Callable[[], BaseException]) -> None:
        """For when no thread has come to work."""
        with self._news:
            for line in self.lines.values():
                for errand in line.waiting:
                    errand.fail(error())
            self.lines.clear()
            self._heap.clear()

    def close(self) -> None:
        """Makes `work` return once the errands submitted so far have ended."""
        with self._news:
            self._is_closed = True
            self._news.notify_all()

    def work(self) -> None:
        while errand := self._take():
            errand.perform()
            with self._news:
                line = self.lines[errand.tenant]
                self._free, line.running = self._free + 1, line.running - 1
                line.time += errand.cpu_ns / errand.tenant.weight
                if not line.running and not line.waiting:
                    del self.lines[errand.tenant]
                self._review(line)
            errand.open()
            del errand  # Or its result would stay alive while this thread sleeps.

    def _take(self) -> Errand[Any] | None:
        with self._news:
            while (line := self._first()) is None:
                if self._is_closed and not self.lines:
                    self._news.notify_all()
                    return None
                self._news.wait()
            self._free, line.running = self._free - 1, line.running + 1
            self._floor, errand = max(self._floor, line.time), line.waiting.popleft()
            self._review(line)
            return errand

    def _first(self) -> _Line | None:
        while self._heap:
            *_, place, line = self._heap[0]
            if place == line.place:
                return line if self._free > 1 or not line.running else None
            heapq.heappop(self._heap)
        return None

    def _review(self, line: _Line) -> None:
        line.place = next(self._places)
        if line.waiting and line.running < line.most:
            heapq.heappush(self._heap, (line.running, line.time, line.place, line))
        if self._first():
            self._news.notify()
