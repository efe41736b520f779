"""Waiting, from a thread, asyncio or trio, for something that another thread finishes."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio

_this_thread = threading.local()


class Latch:
    """Opens once and stays open. Any thread may open it, and any number of callers may wait.

    It needs no lock. A waiter adds its waker and then reads `is_open`; the opener writes
    `is_open` and then takes the wakers. In whatever order those happen, one sees the other.
    """

    __slots__ = ("_wakers", "is_open")

    def __init__(self) -> None:
        self.is_open = False
        self._wakers: list[Callable[[], object]] = []

    def open(self) -> None:
        """Never blocks, and never runs a waiter's code."""
        self.is_open = True
        while self._wakers:
            try:
                wake = self._wakers.pop()
            except IndexError:  # Another thread is opening it too.
                return
            wake()

    def wait_blocking(self, timeout: float | None = None) -> bool:
        """Says whether the latch has opened."""
        if not self.is_open:
            gate = threading.Lock()
            gate.acquire()
            self._wakers.append(gate.release)
            if not self.is_open:
                limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
                gate.acquire(timeout=limit)
        return self.is_open

    async def wait(self, timeout: float | None = None) -> bool:
        """Says whether the latch has opened. It always lets the event loop's other tasks run."""
        if _in_trio():
            await self._wait_in_trio(timeout)
            return self.is_open
        loop = asyncio.get_running_loop()
        mailbox = getattr(_this_thread, "mailbox", None)
        if mailbox is None or mailbox.loop is not loop:
            mailbox = _this_thread.mailbox = _Mailbox(loop)
        future = loop.create_future()
        self._wakers.append(partial(mailbox.post, future))
        if self.is_open:
            loop.call_soon(_resolve, future)
        timer = None if timeout is None else loop.call_later(timeout, _resolve, future)
        try:
            await future
        finally:
            if timer is not None:
                timer.cancel()
        return self.is_open

    async def wait_through_cancellation(self) -> None:
        """Waits until the latch opens, and only then raises a cancellation that came meanwhile.

        A shield holds off anyio and trio, but `asyncio.Task.cancel` goes straight through it.
        """
        postponed = None
        with anyio.CancelScope(shield=True):
            while not self.is_open:
                try:
                    await self.wait()
                except asyncio.CancelledError as cancellation:
                    postponed = cancellation
        if postponed is not None:
            raise postponed

    async def _wait_in_trio(self, timeout: float | None) -> None:
        trio = sys.modules["trio"]
        token, opened = trio.lowlevel.current_trio_token(), trio.Event()

        def wake() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(opened.set)

        self._wakers.append(wake)
        if self.is_open:
            opened.set()
        with anyio.move_on_after(timeout):
            await opened.wait()


class _Mailbox:
    """Resolves an asyncio loop's futures from other threads, many for each wake-up of the loop.

    Waking a loop is a system call that also gives the GIL away, which costs more than a small job.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._futures: deque[asyncio.Future[None]] = deque()
        self._announced = False

    def post(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._announced:
            self._announced = True
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self.loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        # Cleared first: a future that is posted from here on is either seen below or announced.
        self._announced = False
        while self._futures:
            _resolve(self._futures.popleft())


def checkpoint() -> Awaitable[None]:
    """Lets the event loop's other tasks run, and a cancellation arrive."""
    return sys.modules["trio"].lowlevel.checkpoint() if _in_trio() else asyncio.sleep(0)


def _in_trio() -> bool:
    return "trio" in sys.modules and sys.modules["trio"].lowlevel.in_trio_task()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
