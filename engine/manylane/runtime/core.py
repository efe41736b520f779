"""What a runtime and its networks share: threads, memory, tenants and the log.

Guarantees:

- No thread starts before the first load, and none is left once `close` has returned. Nor is a
  compiler, unless another runtime is open.
- After `refusal` is set no new work is accepted, and all that was accepted comes to an end.
- A program that never closes its runtime still exits, with its log delivered.
- In a forked child, a runtime that had started raises. It takes none of its locks there, since
  the threads that held them do not exist.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from manylane.backends.native import compilers
from manylane.errors import UsageError
from manylane.faults import reported
from manylane.profiling.events import EventLog
from manylane.runtime.express import ExpressLane
from manylane.runtime.forks import ahead_of_forks
from manylane.runtime.library import Library
from manylane.runtime.loading import retire
from manylane.runtime.memory import Memory
from manylane.runtime.version import TenantState, Version
from manylane.vm import Crew
from manylane_workers import Cancelled, Chore, Chores, Host, Latch, Pool

if TYPE_CHECKING:
    from manylane.runtime.network import Network

T = TypeVar("T")

LOADERS = 2
"""Loading is mostly Python, so more would gain little. A second keeps one slow load from others."""
EXIT_SECONDS = 5

_started: set[Core] = set()


class Core:
    pool: Pool
    express: ExpressLane

    def __init__(
        self, threads: int, memory_budget: int | None, logger: Any, network_cache: Path | None
    ) -> None:
        self.threads = threads
        self.events = EventLog(logger)
        self.keeper = Chores()
        """The thread that evicts, restores and frees weights, and never waits for a load."""
        self.memory = Memory(memory_budget, threads, self.keeper)
        self.library = Library(self.memory.store, network_cache)
        self.tenants: dict[str, TenantState] = {}
        self.networks: dict[Network, None] = {}
        self.versions: set[Version] = set()
        self.refusal: str | None = None
        self.inherited = False
        self.lock = threading.Lock()
        """Guards starting, closing, and each network's changes of version."""
        self._loaders = Chores()
        self._loaders_left = LOADERS
        self._host: Host | None = None

    def tenant(self, name: str) -> TenantState:
        return self.tenants.get(name) or self.tenants.setdefault(name, TenantState(name))

    def check_open(self) -> None:
        if self.refusal is not None:
            raise UsageError(self.refusal)

    def check_may_block(self, method: str) -> None:
        if self._host is not None and self._host.is_current():
            raise UsageError(
                f"{method} would wait for its own thread: call it outside the callback"
            )

    def submit_load(self, call: Callable[[], T]) -> Chore[T]:
        self.check_open()
        call = ahead_of_forks(call)
        with self.lock:
            self.check_open()
            if self._host is None:
                self._start()
            return self._loaders.submit(partial(reported, "loading the model", call))

    def begin_close(self) -> Latch:
        """Gives a latch that opens when everything has ended. Then call `join`."""
        if not self.inherited:
            with self.lock:
                self.refusal = "the runtime is closed"
                self._loaders.close()
                if self._host is not None:
                    return self._host.done
        nothing_to_end = Latch()
        nothing_to_end.open()
        return nothing_to_end

    def cancel_everything(self) -> None:
        if not self.inherited:
            for version in list(self.versions):
                for request in list(version.requests):
                    self.pool.cancel(
                        request, Cancelled("the runtime was closed during the request")
                    )

    def join(self) -> None:
        """Waits the moment that threads need to end, once the latch of `begin_close` is open."""
        if self._host is not None and not self.inherited:
            self._host.join()

    def _start(self) -> None:
        self.pool = Pool(Crew(self.threads).lanes)
        self.express = ExpressLane(self.pool, self.memory)
        self._host = Host(
            [
                *(
                    (f"manylane worker {s.index}", partial(self.pool.work, s))
                    for s in self.pool.slots
                ),
                ("manylane keeper", self.keeper.work),
                ("manylane log", self.events.deliver_blocking),
                *[("manylane loader", self._load)] * LOADERS,
            ]
        )
        _started.add(self)
        compilers.allow(self, self.threads)
        self._host.start()

    def _load(self) -> None:
        """A loader's life. The last one to run out of loads closes the rest of the runtime."""
        self._loaders.work()
        with self.lock:
            self._loaders_left -= 1
            if self._loaders_left:
                return
        compilers.withdraw(self)
        for network in list(self.networks):
            network._begin_unload()
        for version in list(self.versions):
            if not version.retired:  # A replacement that was loaded and never switched to.
                retire(self, version)
            version.gone.wait_blocking()
        self.pool.close()
        self.keeper.close()
        self.events.close()
        _started.discard(self)


def _close_at_exit() -> None:
    for core in list(_started):
        closed = core.begin_close()
        core.cancel_everything()
        closed.wait_blocking(EXIT_SECONDS)


def _disown_after_fork() -> None:
    for core in _started:
        core.inherited = True
        core.refusal = (
            "this runtime was started before the process forked, and its threads are not here: "
            "create a runtime in the child, or load nothing until after the fork"
        )
    _started.clear()


atexit.register(_close_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
