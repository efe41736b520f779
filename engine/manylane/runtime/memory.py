"""The memory budgets: which networks are resident, and which runs may have an arena.

Guarantees:

- Resident weights and arenas stay within the runtime's budget and each tenant's. The runtime
  counts shared weights once; each tenant that loaded them counts them in full.
- A run holds a `Lease`, which pins its network. Only networks without one are evicted, least
  recently used first.
- A request that must wait for memory holds none meanwhile, so waiting cannot deadlock, and it is
  not overtaken for ever. One that could not fit even alone is refused.

Workers call `acquire`, `require` and `release`, which take `lock` briefly and never wait for the
disk. Weights move on other threads, one move at a time under `_moving`, which is taken first.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from manylane.errors import OverloadedError
from manylane.runtime.accounts import Account, Lease, Occupant
from manylane.runtime.arenas import ArenaPool
from manylane.runtime.pages import Arena
from manylane.runtime.weights import WeightStore
from manylane_workers import Chores

PATIENCE_NS = 100_000_000
"""How long a waiting request lets smaller ones go ahead of it."""


class NoRoomYet(Exception):
    """A run's arena does not fit now. The run is to be dropped, and begun again after `wait`."""


class Memory:
    def __init__(self, budget: int | None, threads: int, keeper: Chores) -> None:
        self.store = WeightStore()
        self.total = Account("the runtime", budget)
        self._keeper = keeper
        self.lock = threading.Lock()
        self._moving = threading.Lock()
        self._arenas = ArenaPool(most_idle=2 * threads)
        self._occupants: set[Occupant] = set()
        self._leases: set[Lease] = set()
        self._waiting: dict[Lease, Callable[[], None]] = {}
        """What to call for each waiting lease, once it has been granted or given a `refusal`."""
        self._barred: list[Account] = []
        self._keeper_called = False

    def acquire(self, lease: Lease) -> bool:
        """Pins the lease's network, unless it has to `wait`."""
        with self.lock:
            if lease.refusal is not None:
                raise lease.refusal
            occupant = lease.occupant
            if not occupant.resident or (self._barred and self._is_barred(lease)):
                return lease in self._leases
            occupant.last_used_ns = lease.since_ns = time.monotonic_ns()
            self._leases.add(lease)
            return True

    def require(self, lease: Lease, nbytes: int) -> int:
        """The address of an arena of at least `nbytes`. Raises `NoRoomYet`."""
        if lease.arena is not None and nbytes <= lease.nbytes:
            return lease.arena.address
        size = Arena.size_for(nbytes)
        with self.lock:
            lease.nbytes = size
            if self.total.budget is not None or lease.account.budget is not None:
                self._check_fits_alone(lease)
                if self._overdrawn(lease):
                    raise NoRoomYet
            return self._arenas.lend(lease, size)

    def wait(self, lease: Lease, resume: Callable[[], None]) -> None:
        """Gives up what the lease holds, and has the keeper find room for all that it needs."""
        with self.lock:
            self._leases.discard(lease)
            self._arenas.take_back(lease)
            lease.since_ns = time.monotonic_ns()
            self._waiting[lease] = resume
            self._call_keeper()

    def release(self, lease: Lease) -> None:
        with self.lock:
            self._leases.discard(lease)
            self._arenas.take_back(lease)
            if self._waiting:
                self._waiting.pop(lease, None)
                lease.nbytes = 0  # The keeper may be about to grant it, and its handle is free now.
                self._call_keeper()

    def new_handle_arena(self) -> Arena:
        with self.lock:
            self._arenas.of_handles.add(arena := Arena())
            return arena

    def admit(self, occupant: Occupant) -> None:
        """Takes a new load in. If running networks leave it no room, it starts out evicted."""
        lease = Lease(occupant, occupant.account)
        with self._moving:
            self._check_fits_alone(lease)
            if not self._provide(lease, announce=False):
                self.store.evict(occupant.weights)
                occupant.moved(False)
            with self.lock:
                self._occupants.add(occupant)
            self.release(lease)

    def remove(self, occupant: Occupant, handles: list[Arena]) -> None:
        """Forgets a load that has no runs, and gives idle working memory back to the system."""
        with self._moving, self.lock:
            if occupant.resident:
                self._count(occupant, resident=False)
            self._occupants.discard(occupant)
            self._arenas.drop_idle()
            for arena in handles:
                arena.clear()
            if self._waiting:
                self._call_keeper()

    def bring_back(self, occupant: Occupant) -> None:
        """Has an evicted network restored, if there is room, with no request waiting for it."""
        with self.lock:
            if all(lease.occupant is not occupant for lease in self._waiting):
                lease = Lease(occupant, occupant.account)
                self._waiting[lease] = lambda: self.release(lease)
                self._call_keeper()

    def set_budget(self, account: Account, budget: int | None) -> None:
        with self.lock:
            account.budget = budget
        self._keeper.submit(lambda: self._enforce(account))

    def working_bytes(self, account: Account) -> int:
        with self.lock:
            return self._usage(account) - account.weight_bytes

    def idle_arena(self, occupant: Occupant, payer: Account) -> Arena | None:
        """An arena in which `occupant` may run, without a lease, while the caller holds `lock`."""
        if occupant.resident and payer.budget is None and not self._waiting:
            return self._arenas.latest_idle()
        return None

    def _enforce(self, account: Account) -> None:
        """Evicts idle networks until a budget that has changed is kept, or none is left."""
        with self._moving:
            while True:
                with self.lock:
                    over = account.budget is not None and self._usage(account) > account.budget
                    victim = self._take_victim(account, None) if over else None
                    if victim is None:
                        self._call_keeper()
                        return
                self._evict(victim)

    def _serve_waiting(self) -> None:
        """The keeper's round: grants, in order of arrival, each waiting lease that can fit."""
        with self._moving:
            with self.lock:
                self._keeper_called = False
                waiting = list(self._waiting)
            barred: list[Account] = []
            for lease in waiting:
                if not any(account in barred for account in self._accounts(lease)):
                    barred += self._serve(lease)
            self._barred = barred

    def _serve(self, lease: Lease) -> list[Account]:
        """Gives the accounts, if any, in which later requests must now wait behind this one."""
        try:
            if lease.occupant in self._occupants:
                self._check_fits_alone(lease)
                if not self._provide(lease, announce=True):
                    return self._accounts_to_bar(lease)
        except OverloadedError as error:
            lease.refusal = error
        with self.lock:
            resume = self._waiting.pop(lease, None)
        if resume is not None:
            resume()
        else:  # Its request ended meanwhile, maybe before there was anything to release.
            self.release(lease)
        return []

    def _provide(self, lease: Lease, *, announce: bool) -> bool:
        """Grants a lease, evicting and restoring as needed, unless runs are in the way."""
        occupant = lease.occupant
        while True:
            with self.lock:
                if self._blocked_in(lease):
                    return False
                if (account := self._overdrawn(lease)) is None:
                    occupant.last_used_ns = lease.since_ns = time.monotonic_ns()
                    self._leases.add(lease)
                    if lease.nbytes:
                        self._arenas.lend(lease, lease.nbytes)
                    if occupant.resident:
                        return True
                    # Counted now, so that no run takes the room; `resident` once it is true.
                    self._count(occupant, resident=True)
                    occupant.resident = False
                    break
                if (victim := self._take_victim(account, occupant)) is None:
                    return False
            self._evict(victim)
        try:
            self.store.hold(occupant.weights)
        except OverloadedError:
            with self.lock:
                self._count(occupant, resident=False)
                self._leases.discard(lease)
            raise
        occupant.resident = True
        if announce:
            occupant.moved(True)
        return True

    def _evict(self, victim: Occupant) -> None:
        try:
            self.store.evict(victim.weights)
        except OverloadedError:
            with self.lock:
                self._count(victim, resident=True)
            raise
        victim.moved(False)

    def _accounts_to_bar(self, lease: Lease) -> list[Account]:
        # While an older run is still going, holding newer ones back might gain nothing.
        with self.lock:
            patient = time.monotonic_ns() - lease.since_ns < PATIENCE_NS
            if patient or any(other.since_ns < lease.since_ns for other in self._leases):
                return []
            return self._blocked_in(lease) if lease.since_ns and lease in self._waiting else []

    def _check_fits_alone(self, lease: Lease) -> None:
        for account in self._accounts(lease):
            weights = lease.occupant.weights.nbytes * self._pays_weights(account, lease.occupant)
            working = lease.nbytes * self._pays_arena(account, lease)
            if account.budget is not None and weights + working > account.budget:
                raise OverloadedError(
                    f"network {lease.occupant.name!r} needs {weights + working:,} bytes "
                    f"({weights:,} of weights and {working:,} of working memory), "
                    f"but the memory_budget of {account.owner} is {account.budget:,} bytes"
                )

    def _accounts(self, lease: Lease) -> list[Account]:
        """Those with a budget that the lease counts against, the tenants' first."""
        accounts = dict.fromkeys((lease.account, lease.occupant.account, self.total))
        return [account for account in accounts if account.budget is not None]

    def _pays_weights(self, account: Account, occupant: Occupant) -> bool:
        return account is self.total or account is occupant.account

    def _pays_arena(self, account: Account, lease: Lease) -> bool:
        return account is self.total or account is lease.account

    # Everything below is called with `lock` held.

    def _is_barred(self, lease: Lease) -> bool:
        return any(account in self._barred for account in self._accounts(lease))

    def _call_keeper(self) -> None:
        if not self._keeper_called:
            self._keeper.submit(self._serve_waiting)
            self._keeper_called = True

    def _count(self, occupant: Occupant, *, resident: bool) -> None:
        occupant.resident = resident
        for account in (self.total, occupant.account):
            (account.add if resident else account.remove)(occupant.weights)

    def _usage(self, account: Account) -> int:
        if account is self.total:
            return account.weight_bytes + self._arenas.total_bytes(self._leases)
        leases = (each for each in self._leases if each.account is account and each.arena)
        return account.weight_bytes + sum(lease.nbytes for lease in leases)

    def _excess(self, account: Account, lease: Lease) -> int:
        """How far past its budget an account would be once the lease had all that it needs."""
        assert account.budget is not None
        needed = self._usage(account)
        if not lease.occupant.resident and self._pays_weights(account, lease.occupant):
            needed += account.missing_bytes(lease.occupant.weights)
        if account is self.total:
            needed += self._arenas.growth(lease, lease.nbytes)
        elif account is lease.account and lease.arena is None:
            needed += lease.nbytes
        return needed - account.budget

    def _overdrawn(self, lease: Lease) -> Account | None:
        """An account that has no room for the lease, even without the idle arenas."""
        for account in self._accounts(lease):
            if self._excess(account, lease) > 0:
                if account is not self.total:
                    return account
                self._arenas.drop_idle()
                self._arenas.empty_idle_handles(self._leases)
                if self._excess(account, lease) > 0:
                    return account
        return None

    def _blocked_in(self, lease: Lease) -> list[Account]:
        """The accounts that would have no room for the lease even with every idle network gone."""
        leases = [lease, *self._leases]
        blocked = []
        for account in self._accounts(lease):
            pinned = {
                each.occupant for each in leases if self._pays_weights(account, each.occupant)
            }
            blocks = {block for occupant in pinned for block in occupant.weights.blocks}
            needed = sum(block.nbytes for block in blocks)
            for each in leases:
                if self._pays_arena(account, each):
                    needed += (
                        each.arena.size if each.arena and account is self.total else each.nbytes
                    )
            if account.budget is not None and needed > account.budget:
                blocked.append(account)
        return blocked

    def _take_victim(self, account: Account, keep: Occupant | None) -> Occupant | None:
        """Marks the least recently used idle network as evicted, so that no run can pin it."""
        pinned = {lease.occupant for lease in self._leases}
        idle = [
            occupant
            for occupant in self._occupants - pinned
            if occupant.resident and occupant is not keep and self._pays_weights(account, occupant)
        ]
        victim = min(idle, key=lambda occupant: occupant.last_used_ns, default=None)
        if victim is not None:
            self._count(victim, resident=False)
        return victim
