"""How tasks learn that their jobs are over. Each event loop has a mailbox, with one bell."""

from __future__ import annotations

import asyncio
import sys
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from time import monotonic_ns
from typing import Any

from manylane_workers.bells import PipeBell
from manylane_workers.jobs import Job
from manylane_workers.waiting import resolved_within

ROUND_NS = 150_000
"""The tasks that go on in one round of a loop keep its timers and sockets waiting so long."""
LEAST_WAKES = 2
SLOW_ROUND_NS = 5_000_000
"""A loop that is so slow anyway has all its tasks woken at once."""


class Mailbox:
    """Only its loop's thread calls it. `collect` hears the bell, and moves jobs to `over`."""

    def __init__(self, home: Any, bell: PipeBell, collect: Callable[[int], None]) -> None:
        self.home, self.bell, self._collect = weakref.ref(home), bell, collect
        self.bell_address = bell.address
        self.over: deque[Job] = deque()
        self.has_run = False
        """Whether the loop has run a job by itself since the last delivery."""
        self.is_closing = False
        """Set before the bell's last ring."""

    def wait(self, job: Job, seconds: float | None) -> Awaitable[object]:
        """Until the job has been delivered, or the time has passed."""
        raise NotImplementedError

    def deliver(self, bell_address: int = 0) -> None:
        raise NotImplementedError

    def is_abandoned(self) -> bool:
        """Whether its loop will never run again."""
        raise NotImplementedError


class AsyncioMailbox(Mailbox):
    def __init__(self, home: Any, bell: PipeBell, collect: Callable[[int], None]) -> None:
        super().__init__(home, bell, collect)
        self._round_ns, self._woken, self._has_more = 0, 0, False
        Context().run(home.add_reader, bell.read_end, self.deliver, bell.address)

    def wait(self, job: Job, seconds: float | None) -> Awaitable[object]:
        future: asyncio.Future[None] = asyncio.Future(loop=self.home())
        job.waiter = future
        return future if seconds is None else resolved_within(future, seconds)

    def deliver(self, bell_address: int = 0) -> None:
        self.has_run = False
        try:
            self._collect(bell_address)
        finally:
            if self.over and not self._has_more:
                self._wake_some()
        if self.is_closing:
            asyncio.get_running_loop().remove_reader(self.bell.read_end)

    def is_abandoned(self) -> bool:
        return (loop := self.home()) is None or loop.is_closed()

    def _wake_some(self) -> None:
        over, now = self.over, monotonic_ns()
        round_ns, self._round_ns = now - self._round_ns + 1, now
        most = max(LEAST_WAKES, len(over) // 16, self._woken * ROUND_NS // round_ns)
        self._woken = len(over) if round_ns > SLOW_ROUND_NS else min(most, len(over))
        for _ in range(self._woken):
            if (future := over.popleft().waiter) and not future.done():
                future.set_result(None)
        self._has_more = bool(over)
        if over:
            asyncio.get_running_loop().call_soon(self._wake_some)


class TrioMailbox(Mailbox):
    def __init__(self, home: Any, bell: PipeBell, collect: Callable[[int], None]) -> None:
        super().__init__(home, bell, collect)
        self._trio, self._has_ended = sys.modules["trio"], False
        self._trio.lowlevel.spawn_system_task(self._listen, name="manylane mailbox")

    async def wait(self, job: Job, seconds: float | None) -> None:
        job.waiter = self._trio.Event()
        with self._trio.move_on_after(float("inf") if seconds is None else max(seconds, 0)):
            await job.waiter.wait()

    def deliver(self, bell_address: int = 0) -> None:
        self.has_run = False
        self._collect(bell_address)
        while self.over:
            if (event := self.over.popleft().waiter) is not None:
                event.set()

    def is_abandoned(self) -> bool:
        return self._has_ended

    async def _listen(self) -> None:
        try:
            while not self.is_closing:
                await self._trio.lowlevel.wait_readable(self.bell.read_end)
                self.deliver(self.bell.address)
            self.deliver()
        finally:
            self._has_ended = True
