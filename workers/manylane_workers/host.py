"""The home of a pool's threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import anyio
import anyio.from_thread
import anyio.lowlevel

from manylane_workers.waiting import Latch


class Host:
    """An anyio task group with a task for each resident, which keeps a thread until it returns.

    The group lives on an event loop and a thread of its own, so it belongs to no caller's task or
    loop. That thread is a daemon, as are those it starts: they do not keep a program from exiting.
    They are not anyio's worker threads, which the application shares and which outlive their jobs.

    Either all residents are called or none is. If the system refuses a thread, or the loop, those
    that had started are ended. Last of all, `ended` is told of that refusal, or None.
    """

    def __init__(
        self,
        residents: Sequence[tuple[str, Callable[[], object]]],
        ended: Callable[[BaseException | None], None],
    ) -> None:
        self.done = Latch()
        """Opens when all residents have returned."""
        self._residents, self._ended = residents, ended
        self._threads: dict[threading.Thread, int] = {}
        self._settled, self._is_full = Latch(), False
        self._thread = threading.Thread(target=self._run, name="manylane host", daemon=True)

    def start(self) -> None:
        """Raises `RuntimeError` if even the first thread is refused."""
        self._thread.start()

    def join(self) -> None:
        """Waits until all residents have returned and their threads are gone."""
        self._thread.join()
        for thread in self._threads:
            thread.join()

    def is_current(self) -> bool:
        """Whether the calling thread is a resident's."""
        return threading.current_thread() in self._threads

    def is_green(self) -> bool:
        """Whether its threads take turns on one of the system's, as under gevent."""
        return len({*self._threads.values()}) < len(self._threads)

    def _run(self) -> None:
        refusal = None
        try:
            anyio.run(self._main)
        except Exception as error:
            if self._is_full:
                raise
            for thread in self._threads:
                thread.join()
            refusal = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        finally:
            self._ended(refusal)
            self.done.open()

    async def _main(self) -> None:
        async with anyio.create_task_group() as group:
            for name, resident in self._residents:
                group.start_soon(self._keep, name, resident, name=name)

    async def _keep(self, name: str, resident: Callable[[], object]) -> None:
        outcome, ended, token = Future[None](), anyio.Event(), anyio.lowlevel.current_token()

        def live() -> None:
            try:
                self._live(resident)
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)
            anyio.from_thread.run_sync(ended.set, token=token)

        try:
            threading.Thread(target=live, name=name, daemon=True).start()
            with anyio.CancelScope(shield=True):
                await ended.wait()
            outcome.result()
        finally:
            self._settled.open()

    def _live(self, resident: Callable[[], object]) -> None:
        self._threads[threading.current_thread()] = threading.get_native_id()
        if len(self._threads) == len(self._residents):
            self._is_full = True
            self._settled.open()
        self._settled.wait_blocking()
        if self._is_full:
            resident()
