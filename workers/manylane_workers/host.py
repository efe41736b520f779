"""The home of a pool's threads, and threads for slow work that is not scheduled."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Generic, TypeVar

import anyio

from manylane_workers.waiting import Latch

T = TypeVar("T")


class Host:
    """An anyio task group with a task for each resident, which keeps a thread until it returns.

    The group lives on an event loop and a thread of its own, so it belongs to no caller's task or
    loop. That thread is a daemon, as are those it starts: they do not keep a program from exiting.
    """

    def __init__(self, residents: Sequence[tuple[str, Callable[[], object]]]) -> None:
        self.done = Latch()
        """Opens when all residents have returned."""
        self._residents = residents
        self._threads: list[threading.Thread] = []
        self._thread = threading.Thread(target=self._run, name="manylane host", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def join(self) -> None:
        """Waits until all residents have returned and their threads are gone."""
        self._thread.join()
        for thread in self._threads:
            thread.join()

    def is_current(self) -> bool:
        """Whether the calling thread is a resident's."""
        return threading.current_thread() in self._threads

    def _run(self) -> None:
        try:
            anyio.run(self._main)
        finally:
            self.done.open()

    async def _main(self) -> None:
        # anyio's default limiter allows 40 threads, and a machine may have more cores.
        limiter = anyio.CapacityLimiter(len(self._residents))

        async def keep(name: str, resident: Callable[[], object]) -> None:
            await anyio.to_thread.run_sync(self._live, name, resident, limiter=limiter)

        async with anyio.create_task_group() as group:
            for name, resident in self._residents:
                group.start_soon(keep, name, resident, name=name)

    def _live(self, name: str, resident: Callable[[], object]) -> None:
        thread = threading.current_thread()
        thread.name = name
        self._threads.append(thread)
        resident()


class Chore(Latch, Generic[T]):
    """A call to be made on another thread, in the context of the caller who asked for it."""

    __slots__ = ("_call", "_context", "_error", "_lock", "_undo", "_values")

    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__()
        self._call: Callable[[], T] | None = call
        self._context = contextvars.copy_context()
        self._values: list[T] = []
        self._error: BaseException | None = None
        self._undo: Callable[[T], object] | None = None
        self._lock = threading.Lock()

    def perform(self) -> None:
        call, self._call = self._call, None
        try:
            if call is not None:
                self._values.append(self._context.run(call))
        except BaseException as error:
            self._error = error
        self._undo_if_abandoned()
        self.open()

    def result(self) -> T:
        """Once the latch is open: gives what the call returned, or raises what it raised."""
        if self._error is None:
            return self._values[0]
        try:
            raise self._error
        finally:
            self._error = None  # The traceback refers to this object; leave no cycle.

    def abandon(self, undo: Callable[[T], object]) -> None:
        """Skips the call if it has not begun. Else `undo` gets its result, now or later."""
        self._call, self._undo = None, undo
        self._undo_if_abandoned()

    def _undo_if_abandoned(self) -> None:
        with self._lock:
            if self._undo is not None and self._values:
                self._undo(self._values.pop())


class Chores:
    """A queue of calls, served in order by the threads that call `work`."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, call: Callable[[], T]) -> Chore[T]:
        chore = Chore(call)
        self._queue.put(chore.perform)
        return chore

    def close(self) -> None:
        """Makes `work` return once the chores submitted so far have been taken."""
        self._queue.put(None)

    def work(self) -> None:
        while perform := self._queue.get():
            perform()
            del perform  # Or its result would stay alive while this thread sleeps.
        self._queue.put(None)  # For the next thread.
