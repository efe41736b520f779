"""Claims that wait for memory, and budgets that wait to be kept. The keeper serves them.

Guarantees:

- A request that waits holds no memory meanwhile, so waiting cannot deadlock.
- Others may overtake it, but not for ever: once it has waited `PATIENCE_NS`, and the runs that were
  there before it have ended, no run starts in the account that it waits in.
"""

from __future__ import annotations

from functools import partial
from time import monotonic_ns

from manylane.errors import OverloadedError
from manylane.runtime.accounts import Account, Claim, Occupant
from manylane.runtime.memory import Memory
from manylane_workers import Keeper, Pool
from manylane_workers.rules import orders
from manylane_workers.rules.state import ENDED

PATIENCE_NS = 100_000_000
LONGEST_BAR_NS = 1_000_000_000
"""A run that has begun since may be endless. After this it counts as one that was there before."""
TRIES_PER_ROUND = 4


class Lobby:
    """The pool's lock guards it."""

    def __init__(self, memory: Memory, pool: Pool, keeper: Keeper) -> None:
        self.accounts: dict[Account, None] = {}
        """Those that something waits in, or that may be past their budgets."""
        self._memory, self._pool, self._keeper = memory, pool, keeper
        self._called: set[Account] = set()

    def wait(self, claim: Claim) -> None:
        """Gives up what a claim holds. Its job is submitted again when it has all that it needs."""
        with self._pool.lock:
            self.leave(claim)
            self._keeper.submit(partial(self._serve, claim))

    def leave(self, claim: Claim) -> None:
        """Makes a claim neither hold nor await memory."""
        self._pool.order(orders.TAKE_BACK, claim)
        self._unpark(claim)
        self.freed(claim.payer, claim.occupant.owner)

    def freed(self, *tenants: Account) -> None:
        for account in (*tenants, self._memory.total):
            self._call(account)

    def bring_back(self, occupant: Occupant) -> None:
        """Has an evicted network restored when there is room, with no request waiting for it."""
        if not occupant.is_awaited:
            self._keeper.submit(partial(self._serve, Claim.bare(occupant)))
            occupant.is_awaited = True

    def watch(self, account: Account) -> None:
        """Has a budget that has changed kept, as soon as runs allow."""
        self.accounts[account] = None
        self._call(account)

    def watch_if_over(self, *accounts: Account) -> None:
        for account in accounts:
            if account.weights + account.arenas > account.budget:
                self.watch(account)

    def call_all(self) -> None:
        with self._pool.lock:
            for account in [*self.accounts]:
                self._call(account)

    def _call(self, account: Account) -> None:
        if account in self.accounts and account not in self._called:
            self._keeper.submit(partial(self._serve_account, account))
            self._called.add(account)

    def _serve_account(self, account: Account) -> None:
        """Serves the first in line, and takes the others in turns, so that a round is short."""
        with self._pool.lock:
            self._called.discard(account)
        is_kept, failures = self._keeps_budget(account), 0
        while failures < min(TRIES_PER_ROUND, len(account.waiting)):
            with self._pool.lock:
                line = iter(account.waiting)
                claim = next(line, None)
                if failures and (claim := None if account.barred else next(line, None)):
                    account.waiting.move_to_end(claim)
            if claim is None:
                break
            failures += self._serve(claim) is account
        with self._pool.lock:
            if account.waiting:
                self._review_bar(account)
            elif is_kept and account not in self._called:
                self.accounts.pop(account, None)

    def _keeps_budget(self, account: Account) -> bool:
        try:
            return self._memory.enforce(account, with_extra=False)
        except OverloadedError:  # The disk refuses, and the next request to need room will say so.
            return True

    def _serve(self, claim: Claim) -> Account | None:
        """Gives the account that the claim goes on waiting in."""
        pool, short = self._pool, None
        try:
            if claim.state != ENDED and claim.occupant.is_admitted:
                short = self._memory.provide(claim)
            if short and short.strict and not (short.leases or short.loads or short.barred):
                # The runs that have just ended may have been what was in the way.
                blocked, short = short, self._memory.provide(claim)
                is_stuck = short is blocked and not blocked.leases and blocked.aside > blocked.fixed
                if is_stuck and not self._memory.awaits_state(claim, blocked):
                    raise blocked.full_of_inputs()
        except Exception as error:
            short = None
            if claim.address:
                pool.stop(claim, error)
        with pool.lock:
            if short is not claim.parked_in:
                self._unpark(claim)
            if short and claim.state != ENDED:
                self._park(claim, short)
                return short
            if claim.address:
                pool.submit(claim)
            else:
                pool.order(orders.TAKE_BACK, claim)
                claim.occupant.is_awaited = False
            self._unpark(claim)
        return None

    def _park(self, claim: Claim, account: Account) -> None:
        if claim.parked_in is None:
            if not account.waiting:
                self._pool.order(orders.MARK, account)
            claim.parked_in, account.waiting[claim], self.accounts[account] = account, None, None
            if len(account.waiting) == 1:  # The run that was in its way may have ended by now.
                self._call(account)

    def _unpark(self, claim: Claim) -> None:
        if (account := claim.parked_in) is not None:
            was_first = next(iter(account.waiting)) is claim
            del account.waiting[claim]
            claim.parked_in, account.barred = None, account.barred and not was_first
            if was_first:
                self._pool.order(orders.MARK, account)

    def _review_bar(self, account: Account) -> None:
        waited_ns = monotonic_ns() - account.marked_ns
        if account.barred and waited_ns > LONGEST_BAR_NS:
            account.barred = False
            self._pool.order(orders.MARK, account)
            self._call(account)
        elif not account.barred and waited_ns > PATIENCE_NS and not account.elders:
            account.barred = True
