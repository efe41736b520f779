"""The memory that a load takes while it is under way."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from manylane.checkpoints import WATCHER
from manylane.errors import OverloadedError
from manylane.runtime.accounts import Account
from manylane.runtime.memory import Memory
from manylane.runtime.meter import Meter
from manylane_workers import Pool

T = TypeVar("T")

SLACK_BYTES = 64 << 10
POLL_SECONDS = 0.005


class Footprint:
    """Watches over one load, and has its memory set aside in the accounts that have a budget.

    A load cannot begin again as cheaply as a run, so it waits with what it has. Past a budget it
    waits for older loads, and the oldest never waits. Only for a strict tenant, which has one load
    at a time, are networks evicted and runs awaited.
    """

    def __init__(
        self, memory: Memory, pool: Pool, owner: Account, checkpoint: Callable[[], None]
    ) -> None:
        self.checkpoint = checkpoint
        self._memory, self._pool, self._owner = memory, pool, owner
        self._accounts = [each for each in (owner, memory.total) if each.given_budget]
        self._meter = Meter.take() if self._accounts else None
        self._spent = self._aside = 0

    def watch(self, load: Callable[[], T]) -> T:
        token = WATCHER.set(self)
        try:
            return self._meter.call(load, self._make_room) if self._meter else load()
        finally:
            WATCHER.reset(token)
            if self._meter:
                self._meter.put_back()
            with self._pool.lock:
                for account in self._accounts:
                    account.aside -= self._aside
                    account.loads.pop(self, None)
            self._accounts, self._meter = [], None

    def spend(self, nbytes: int) -> None:
        self.checkpoint()
        if self._meter:
            self._spent += nbytes
            self._meter.set_limit(self._make_room(self._meter.used))

    def _make_room(self, array_bytes: int) -> int:
        """Gives the limit for arrays."""
        owner, needed = self._owner, self._spent + array_bytes
        budget = min(each.budget for each in self._accounts)
        if owner.strict and needed > budget:
            poorest = min(self._accounts, key=lambda each: each.budget)
            raise OverloadedError(
                f"loading the model needs at least {needed:,} bytes, "
                f"but the memory_budget of {poorest.owner} is {budget:,} bytes"
            )
        aside = max(needed, min(needed + SLACK_BYTES, budget))
        with self._pool.lock:
            for account in self._accounts:
                account.aside += aside - self._aside
                account.loads[self] = None
        grows, self._aside = aside > self._aside, aside
        while grows and not all(map(self._may_go_on, self._accounts)):
            time.sleep(POLL_SECONDS)
            self.checkpoint()
        return aside - self._spent

    def _may_go_on(self, account: Account) -> bool:
        if account.strict:
            return self._memory.enforce(account, with_extra=True)
        with self._pool.lock:
            busy = account.pinned + account.lent + account.extra + account.aside
            return busy <= account.budget or next(iter(account.loads)) is self
