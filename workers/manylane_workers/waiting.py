"""Waiting, from a thread, asyncio or trio, for something that another thread finishes."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio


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
        """Never blocks, and never runs a waiter's code. If it is interrupted, call it again."""
        self.is_open = True
        for wake in self._wakers[:]:
            with suppress(RuntimeError):  # It has been woken already, or its loop has closed.
                wake()
        self._wakers.clear()

    def wait_blocking(self, timeout: float | None = None) -> bool:
        """Says whether the latch has opened."""
        if not self.is_open:
            gate = threading.Lock()
            gate.acquire()
            self._wakers.append(gate.release)
            if not self.is_open and not gate.acquire(timeout=-1 if timeout is None else timeout):
                with suppress(ValueError):
                    self._wakers.remove(gate.release)
        return self.is_open

    async def wait(self) -> None:
        """It always lets the event loop's other tasks run."""
        if token := trio_token():
            opened = sys.modules["trio"].Event()
            self._wakers.append(lambda: token.run_sync_soon(opened.set))
            await (checkpoint() if self.is_open else opened.wait())
        else:
            loop = asyncio.get_running_loop()
            future = loop.create_future()
            self._wakers.append(lambda: loop.call_soon_threadsafe(resolve, future))
            await (checkpoint() if self.is_open else future)

    async def wait_through_cancellation(self) -> None:
        await through_cancellation(lambda: self.is_open, self.wait)


async def through_cancellation(
    is_done: Callable[[], bool], wait: Callable[[], Awaitable[object]]
) -> None:
    """Waits until it is done, and only then raises a cancellation that came meanwhile.

    A shield holds off anyio and trio, but `asyncio.Task.cancel` goes straight through it.
    """
    postponed = None
    with anyio.CancelScope(shield=True):
        while not is_done():
            try:
                await wait()
            except asyncio.CancelledError as cancellation:
                postponed = cancellation
    if postponed is not None:
        raise postponed


def checkpoint() -> Awaitable[None]:
    """Lets the event loop's other tasks run, and a cancellation arrive."""
    return sys.modules["trio"].lowlevel.checkpoint() if trio_token() else asyncio.sleep(0)


def trio_token() -> Any:
    """That of the caller's run of trio, or None if it is not a task of one."""
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    return lowlevel.current_trio_token() if lowlevel and lowlevel.in_trio_task() else None


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def resolved_within(future: asyncio.Future[None], seconds: float) -> None:
    timer = future.get_loop().call_later(seconds, resolve, future)
    try:
        await future
    finally:
        timer.cancel()
