"""The memory that a load takes while it is under way."""

from __future__ import annotations

import gc
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from manylane.checkpoints import WATCHER
from manylane.errors import OverloadedError
from manylane.runtime.accounts import Account
from manylane.runtime.library import Model
from manylane.runtime.memory import Memory
from manylane.runtime.meter import Meter
from manylane_workers import Pool

T = TypeVar("T")

SLACK_BYTES = 64 << 10
POLL_SECONDS = 0.005
WORTH_COLLECTING_BYTES = 4 << 20


def fixed_bytes(model: Model) -> int:
    """About the most that a loaded network takes besides its weights. It cannot be evicted."""
    executable = model.program.executable
    metadata = sum(map(len, executable.metadata.values()))
    return (40 << 10) + (7 << 10) * len(executable.layers) + metadata + model.table_bytes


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
        self._meter = Meter.take(owner.strict) if self._accounts else None
        self._spent = self._aside = 0

    def watch(self, load: Callable[[], T]) -> T:
        token = WATCHER.set(self)
        try:
            return self._meter.call(load, self._make_room) if self._meter else load()
        except BaseException as error:
            _clear_frames(error)
            if self._aside > WORTH_COLLECTING_BYTES:
                gc.collect(2 if self._owner.strict else 1)  # A half-made graph is full of cycles.
            raise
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
        poorest = min(self._accounts, key=lambda each: each.budget - each.fixed)
        budget = poorest.budget - poorest.fixed
        if owner.strict and needed > budget:
            raise OverloadedError(
                f"loading the model needs at least {needed + poorest.fixed:,} bytes, "
                f"but the memory_budget of {poorest.owner} is {poorest.budget:,} bytes"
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
            is_stuck = account.waiting and not account.leases
            has_room = self._memory.enforce(account, with_extra=True)
            if is_stuck and not has_room and not account.leases:
                raise account.full_of_inputs()
            return has_room
        with self._pool.lock:
            busy = account.pinned + account.lent + account.extra + account.aside
            return busy <= account.budget or next(iter(account.loads)) is self


def _clear_frames(error: BaseException | None) -> None:
    """Whoever keeps the error must not keep the model with it."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
