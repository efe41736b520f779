"""What a runtime and its networks share: threads, memory, tenants and the log.

Guarantees:

- No thread starts before the first load, and none is left once `close` has returned. Nor is a
  compiler, unless another runtime is open.
- After `refusal` is set no new work is accepted, and all that was accepted comes to an end.
- A program that never closes its runtime still exits, with its log delivered.
- In a forked child, a runtime that had started raises. It takes none of its locks there, since
  the threads that held them do not exist.
- A call from a signal handler or a callback that would wait for its own thread is refused.

The pool's lock guards all of a runtime's bookkeeping, and nobody waits while holding it.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from contextvars import copy_context
from ctypes import addressof
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from manylane.backends.native import compilers
from manylane.errors import OverloadedError, UsageError
from manylane.executable.layout import ASSIST, SERVE
from manylane.profiling.events import EventLog
from manylane.runtime.accounts import Account
from manylane.runtime.copies import Copies
from manylane.runtime.delays import History
from manylane.runtime.forks import ahead_of_forks
from manylane.runtime.library import Library
from manylane.runtime.lobby import Lobby
from manylane.runtime.memory import Memory
from manylane.runtime.options import check_name
from manylane.runtime.pages import trim_heap
from manylane.runtime.version import TenantState, Version
from manylane.vm import Crew
from manylane_workers import Errand, Errands, Host, Keeper, Latch, Pool
from manylane_workers.rules.state import STOPPED

T = TypeVar("T")

LOADERS = 4
LOADS_PER_TENANT = 2
"""Loading is mostly Python, so threads make it no quicker. They keep a slow load from others."""
EXIT_SECONDS = 5

_started: set[Core] = set()


class Core:
    def __init__(
        self, threads: int, memory_budget: int | None, logger: Any, network_cache: Path | None
    ) -> None:
        self.total = total = Account("the runtime", memory_budget)
        self.threads, self.pool, self.keeper = threads, Pool(threads, total), Keeper()
        self.memory = Memory(total, self.pool, self.keeper, threads)
        self.lobby = Lobby(self.memory, self.pool, self.keeper)
        self.library = Library(self.memory.store, network_cache)
        self.loads = Errands(self.pool, LOADERS)
        self.events, self.copies = EventLog(logger), Copies()
        self.history = History(self.pool)
        self.tenants: dict[str, TenantState] = {}
        self.networks: dict[Any, Callable[[], object]] = {}
        """Each with the call that begins to unload it."""
        self.versions: set[Version] = set()
        self.is_cut_short = False
        self.refusal: str | None = None
        self.is_disowned = False
        self.get_ident = threading.get_ident
        """As it was when the threads started. gevent replaces it."""
        self._loaders_left = LOADERS
        self._host: Host | None = None

    def tenant(self, name: Any, role: str = "tenant") -> TenantState:
        """With the lock."""
        check_name(role, name)
        if (tenant := self.tenants.get(name)) is None:
            tenant = TenantState(name)
            self.history.names[addressof(tenant)], self.tenants[name] = name, tenant
        return tenant

    def forget(self, tenant: TenantState) -> None:
        """With the lock. Machine code must be left with no way to the tenant's records."""
        holdings = {
            "networks": tenant.versions,
            "loads": tenant in self.loads.lines,
            "requests": tenant.pending or tenant.batches,
            "handles with state": not all(each.is_parked for each in tenant.account.states),
        }
        if held := [what for what, has in holdings.items() if has]:
            raise UsageError(f"tenant {tenant.name!r} still has {' and '.join(held)}")
        for state in [*tenant.account.states]:
            self.memory.states.clear(state)
        while tenant.account.arenas:
            self.memory.arenas.drop(lambda arena: arena.account_address == tenant.account.address)
        tenant.account.is_forgotten = True
        del self.tenants[tenant.name], self.history.names[addressof(tenant)]

    def check_open(self) -> None:
        if self.refusal is not None:
            raise UsageError(self.refusal)

    def check_may_enter(self, method: str) -> None:
        self._check_threads()
        if self.pool.lock._is_owned():
            raise _own_thread(method)

    def check_may_block(self, method: str, on_requests: bool = True) -> None:
        self.check_may_enter(method)
        is_ours = self._host is not None and self._host.is_current()
        if not self.is_disowned and (is_ours or (on_requests and self.pool.is_interrupting())):
            raise _own_thread(method)

    def submit_load(
        self, tenant: str, load: Callable[[Errand[T]], T], undo: Callable[[T], object]
    ) -> Errand[T]:
        self.check_may_enter("a load")
        self.check_open()
        with self.pool.lock:
            self.check_open()
            owner = self.tenant(tenant)
            if self._host is None:
                self._start()
            errand = Errand(self.pool, owner, ahead_of_forks(load), undo)
            self.loads.submit(errand, 1 if owner.account.strict else LOADS_PER_TENANT)
            return errand

    def start_logging(self) -> None:
        """For one who has events to report before anything is loaded."""
        if self._host is None:
            with self.pool.lock:
                if self._host is None and self.refusal is None:
                    self._start()

    def power(self) -> None:
        """Gives the pool its machine code, which may have to be compiled first."""
        if not self.pool.powered.is_open:
            from manylane.backends.cpu.toolchain.linker import link

            serve, assist = link([SERVE, ASSIST])
            with self.pool.lock:
                if self._host and not self.pool.powered.is_open:
                    try:
                        lanes = Crew(self.threads).lanes + Crew(1).lanes
                        self.pool.power(serve, assist, lanes, self._host.is_green())
                    except OSError as error:
                        raise _cannot_start(error) from error

    def retire(self, version: Version, is_unloaded: bool = False) -> None:
        """Has a version freed once it has drained. Any thread may call this; it never waits."""
        free = partial(copy_context().run, self._free, version, is_unloaded)
        with self.pool.lock:
            if version.drained is None:
                version.drained = partial(self.keeper.submit, free)
            if not version.requests:
                version.drained()

    def begin_close(self) -> Latch:
        """Gives a latch that opens when everything has ended. Then call `join`."""
        self._check_threads()
        if not self.is_disowned:
            with self.pool.lock:
                self.refusal = "the runtime is closed"
                self.loads.close()
                if self._host is not None:
                    return self._host.done
        nothing_to_end = Latch()
        nothing_to_end.open()
        return nothing_to_end

    def cancel_everything(self) -> None:
        if not self.is_disowned:
            with self.pool.lock:
                self.is_cut_short = True
                for job in [*self.pool.jobs.values()]:
                    self.pool.stop(job, None, STOPPED)

    def join(self) -> None:
        """Waits the moment that threads need to end, once the latch of `begin_close` is open."""
        if (host := self._host) is not None and not self.is_disowned:
            host.join()

    def disown(self, reason: str) -> None:
        """Gives up on threads that are out of reach."""
        _started.discard(self)
        self.is_disowned, self.refusal = True, reason

    def _check_threads(self) -> None:
        if self._host and threading.get_ident is not self.get_ident and not self.is_disowned:
            self.disown(
                "this runtime was started before threading was monkey-patched, as gevent does: "
                "patch before the first load"
            )

    def _start(self) -> None:
        lives: list[tuple[str, Callable[[], None]]] = [
            *[(f"worker {index}", partial(self.pool.work, index)) for index in range(self.threads)],
            ("keeper", partial(self.keeper.work, self._tick)),
            ("log", self.events.deliver_blocking),
            *[("loader", self._load)] * LOADERS,
        ]
        host = Host([(f"manylane {name}", life) for name, life in lives], self._ended)
        try:
            self._host, self.get_ident = host, threading.get_ident
            _started.add(self)
            compilers.allow(self, self.threads)
            host.start()
        except RuntimeError as error:
            self._ended(error)
            raise _cannot_start(error) from error

    def _ended(self, refusal: BaseException | None) -> None:
        """After a refusal, the next load tries again."""
        compilers.withdraw(self)
        with self.pool.lock:
            _started.discard(self)
            if refusal is None:
                self.pool.release()
            else:
                self._host = None
                self.loads.fail_all(partial(_cannot_start, refusal))

    def _tick(self) -> bool:
        """Finishes the jobs of callers that are not looking, and sees to what waits on time."""
        self.pool.collect()
        self.lobby.call_all()
        with self.pool.lock:
            return self.memory.arenas.sweep() or bool(self.pool.jobs or self.lobby.accounts)

    def _free(self, version: Version, is_unloaded: bool) -> None:
        if version.gone.is_open:
            return
        identity, weights = version.identity, version.occupant.weights
        try:
            with self.pool.lock:
                for state in [*version.states]:
                    self.memory.states.clear(state)
                    state.home = version.states  # by which its handle knows what it has lost
            self.memory.remove(version.occupant)
            self.library.close(version.model, weights)
            del version.model  # A network that its caller still refers to must not keep the pages.
            trim_heap(weights.nbytes)
            if is_unloaded:
                self.events.network_unloaded(identity.label, weight_bytes=weights.nbytes)
        finally:
            with self.pool.lock:
                version.drained = int  # It referred back to the version.
                identity.owner.versions -= 1
                del identity.versions[version]
                self.versions.remove(version)
                self.lobby.freed(identity.owner.account)
            version.gone.open()

    def _load(self) -> None:
        """A loader's life. The last one to run out of loads closes the rest of the runtime."""
        self.loads.work()
        with self.pool.lock:
            self._loaders_left -= 1
            if self._loaders_left:
                return
        for begin_unload in [*self.networks.values()]:
            begin_unload()
        for version in [*self.versions]:
            self.retire(version)  # It may be a replacement that was never switched to.
            version.gone.wait_blocking()
        self.pool.close()
        self.keeper.close()
        self.events.close()


def _own_thread(method: str) -> UsageError:
    return UsageError(
        f"{method} would wait for its own thread, which is in the middle of the runtime's work: "
        "call it outside the callback or signal handler"
    )


def _cannot_start(cause: BaseException) -> OverloadedError:
    return OverloadedError(f"the system refuses what the runtime needs to start: {cause}")


def _close_at_exit() -> None:
    for core in list(_started):
        closed = core.begin_close()
        core.cancel_everything()
        closed.wait_blocking(EXIT_SECONDS)


def _disown_after_fork() -> None:
    for core in list(_started):
        core.pool.disown()
        core.disown(
            "this runtime was started before the process forked, and its threads are not here: "
            "create a runtime in the child, or load nothing until after the fork"
        )


atexit.register(_close_at_exit)
os.register_at_fork(after_in_child=_disown_after_fork)
