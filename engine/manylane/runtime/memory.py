"""Making room within the budgets. The pool lends what is at hand; `rules.ledger` says how.

Guarantees:

- Resident weights, state and arenas stay within the runtime's budget and each tenant's. The runtime
  counts shared weights once; each tenant that loaded them counts them in full. What a run adds to
  its state is its other memory at first, and room is made for it as soon as it is committed.
- So does a run's other memory, but for one run at a time whose tenant is not strict.
- A lease pins its network and its state. Only the rest is evicted, least recently used first, the
  state of queued requests last, and nothing for a claim that would not fit even then.
- A claim that could not fit even alone is refused.

Weights move under the store's lock, which is taken before the pool's, and only on the runtime's own
threads, which no signal interrupts.
"""

from __future__ import annotations

from collections.abc import Container

from manylane.errors import OverloadedError
from manylane.runtime.accounts import Account, Claim, Occupant, State
from manylane.runtime.arenas import Arena, Arenas
from manylane.runtime.states import StateStore
from manylane.runtime.weights import WeightStore
from manylane_workers import Keeper, Pool
from manylane_workers.rules import orders
from manylane_workers.rules.convoys import MOST_MEMBERS
from manylane_workers.rules.ledger import SMALL_BYTES
from manylane_workers.rules.state import NEVER

HURRIED_BYTES = 1 << 20
"""A worker moves so much by itself, which is quicker than waking the keeper to do it."""
HURRIED_SECONDS = 0.001


class Memory:
    def __init__(self, total: Account, pool: Pool, keeper: Keeper, threads: int) -> None:
        self.total, self.store = total, WeightStore()
        self.states = StateStore(total, self.store, pool, keeper)
        self.arenas = Arenas(pool, most_idle=2 * threads + MOST_MEMBERS)
        self._pool = pool

    def provide_in_haste(self, claim: Claim, may_move: bool) -> bool:
        """Makes a claim's lease what it needs, if that takes no time. It may raise a refusal."""
        if claim.occupant.resident and self._provide(claim, 0) is None:
            return True
        if not may_move or not self.store.lock.acquire(timeout=HURRIED_SECONDS):
            return False
        try:
            return self._provide(claim, HURRIED_BYTES) is None
        finally:
            self.store.lock.release()

    def provide(self, claim: Claim) -> Account | None:
        """The same, however long it takes. Gives the account in which runs are in the way."""
        with self.store.lock:
            return self._provide(claim, NEVER)

    def stock(self, claim: Claim, wanted: int) -> None:
        """Adds an idle arena that suits a new claim, if there is room and fewer than `wanted`."""
        with self._pool.lock:
            if claim.occupant.resident and self.arenas.count(claim.arena_bytes) < wanted:
                self.arenas.offer(claim, None)
                self._pool.order(orders.TAKE_BACK, claim)

    def admit(self, occupant: Occupant) -> None:
        """Takes a new load in. If running networks leave it no room, it starts out evicted."""
        claim = Claim.bare(occupant)
        with self.store.lock:
            if self.provide(claim) is not None and not occupant.resident:
                self.store.evict(occupant.weights)
                occupant.moved(False)
            elif self.store.spill.used_bytes and occupant.weights.nbytes <= HURRIED_BYTES:
                self.store.write_ahead(occupant.weights)  # Or some request would have to.
            with self._pool.lock:
                occupant.is_admitted = True
                self._count_fixed(occupant.owner, occupant.fixed_bytes)
                self._pool.order(orders.TAKE_BACK, claim)

    def remove(self, occupant: Occupant) -> None:
        """Forgets a load that has no runs, and gives idle working memory back to the system."""
        with self.store.lock, self._pool.lock:
            if occupant.resident:
                self._uncount(occupant)
            occupant.resident = occupant.is_admitted = False
            self._count_fixed(occupant.owner, -occupant.fixed_bytes)
            self.arenas.drop(bool)

    def enforce(self, account: Account, with_extra: bool) -> bool:
        """Frees what is idle until a budget is kept, and says whether it is."""
        while True:
            with self.store.lock:
                with self._pool.lock:
                    extra = account.extra + account.aside if with_extra else 0
                    if account.weights + account.arenas + extra <= account.budget:
                        return True
                    freed = self._free_some(account, (), NEVER)
                if not freed:
                    return False
                self._evict(freed)

    def spare_bytes(self, claim: Claim) -> int:
        """How much more a strict tenant's claim could have. Refuses any that cannot fit alone."""
        spare, is_strict = NEVER, claim.payer.strict
        least = min(self.total.budget, claim.payer.budget, claim.occupant.owner.budget)
        held = claim.arena_bytes + (claim.carried.nbytes if claim.carried else 0)
        if not is_strict and claim.occupant.weights.nbytes + held <= least:
            return spare
        for account in self._accounts(claim):
            weights = claim.occupant.weights.nbytes * self._holds(account, claim)
            extra = (claim.extra_bytes - claim.slack_bytes + account.fixed) * is_strict
            working = (held + extra) * self._pays(account, claim)
            if weights + working > account.budget:
                raise OverloadedError(
                    f"network {claim.occupant.name!r} needs {weights + working:,} bytes "
                    f"({weights:,} of weights and {working:,} of working memory), "
                    f"but the memory_budget of {account.owner} is {account.budget:,} bytes"
                )
            if is_strict and self._pays(account, claim):
                copies = account.aside - account.fixed
                spare = min(spare, account.budget - weights - working - copies)
        return max(spare, 0)

    def awaits_state(self, claim: Claim, account: Account) -> bool:
        """Whether it would fit but for the state of requests that are just coming or going."""
        with self._pool.lock:
            own_bytes = own.nbytes if (own := claim.carried) and own in account.residents else 0
            return account.state_bytes > own_bytes and not self._blocked_in([account], claim)

    def _provide(self, claim: Claim, allowance: int) -> Account | None:
        """Moves about `allowance` bytes of weights. With none, the store need not be locked."""
        occupant, state, claim.may_overdraw = claim.occupant, claim.carried, False
        if (cut := claim.slack_bytes - self.spare_bytes(claim)) > 0:
            claim.extra_bytes, claim.slack_bytes = claim.extra_bytes - cut, claim.slack_bytes - cut
        accounts, is_patient = self._accounts(claim), allowance == NEVER
        while True:
            with self._pool.lock:
                if barred := self._barred_in(accounts, claim):
                    return barred
                short: Account | None
                away = state if occupant.resident and state else occupant
                if away.resident:
                    if not (address := self.arenas.lend(claim)):
                        claim.pins_state = bool(state)
                        return None
                    short = self.total if address == self.total.address else claim.payer
                elif not allowance or away.nbytes > allowance:
                    return self.total
                elif not (short := self._short_of(away, accounts)):
                    self._count(away)  # Now, so that no run takes the room.
                if short:
                    overdrew = claim.may_overdraw
                    if blocked := self._blocked_in(accounts, claim):
                        return blocked
                    if claim.may_overdraw and not overdrew:
                        continue
                    freed = self._free_some(short, (occupant, state), allowance)
            if not short:
                self._restore(away)
            elif freed:
                allowance -= self._evict(freed)
            elif claim.may_overdraw or not is_patient:
                return short
            else:  # Weights that runs share can hide from `pinned`.
                claim.may_overdraw = True

    def _restore(self, occupant: Occupant | State) -> None:
        if isinstance(occupant, State):
            self.states.restore(occupant)
            return
        try:
            self.store.hold(occupant.weights)
        except BaseException:
            with self._pool.lock:
                self._uncount(occupant)
            raise
        self._pool.order(orders.RESTORE, occupant)
        if occupant.is_admitted:
            occupant.moved(True)

    def _evict(self, freed: Occupant | State | bool) -> int:
        """Completes `_free_some`, and gives the bytes that it has moved."""
        if isinstance(freed, bool):
            return 0
        if isinstance(freed, State):
            self.states.evict(freed)
            return freed.nbytes
        try:
            self.store.evict(freed.weights)
        except BaseException:
            with self._pool.lock:
                self._count(freed)
                self._pool.order(orders.RESTORE, freed)
            raise
        freed.moved(False)
        return freed.weights.nbytes

    def _accounts(self, claim: Claim) -> list[Account]:
        """Those with a budget that the claim counts against, the tenants' first."""
        payer, owner = claim.payer, claim.occupant.owner
        accounts = (payer, self.total) if payer is owner else (payer, owner, self.total)
        return [account for account in accounts if account.given_budget]

    def _holds(self, account: Account, claim: Claim) -> bool:
        return account is self.total or account is claim.occupant.owner

    def _pays(self, account: Account, claim: Claim) -> bool:
        return account is self.total or account is claim.payer

    # Everything below is called with the pool's lock held.

    def _count(self, occupant: Occupant | State) -> None:
        if isinstance(occupant, State):
            self.states.count(occupant, True)
            return
        occupant.own_bytes = occupant.owner.add(occupant)
        occupant.total_bytes = self.total.add(occupant)

    def _count_fixed(self, account: Account, nbytes: int) -> None:
        account.fixed += nbytes
        account.aside += nbytes

    def _uncount(self, occupant: Occupant) -> None:
        occupant.owner.remove(occupant)
        self.total.remove(occupant)

    def _barred_in(self, accounts: list[Account], claim: Claim) -> Account | None:
        for account in accounts:
            if account.barred and not claim.leased_ns and not _is_first(claim, account):
                return account
        return None

    def _short_of(self, away: Occupant | State, accounts: list[Account]) -> Account | None:
        for account in accounts:
            if account is self.total or account is away.owner:
                used = account.weights + account.arenas + account.missing_bytes(away)
                if used + (account.extra + account.aside) * account.strict > account.budget:
                    return account
        return None

    def _blocked_in(self, accounts: list[Account], claim: Claim) -> Account | None:
        """An account that would have no room even with all that is idle gone.

        Where only extra bytes are lacking and the claim is alone, it lets the claim overdraw.
        """
        occupant = claim.occupant
        for account in accounts:
            needed = account.pinned + account.lent
            if self._holds(account, claim):
                needed += account.missing_bytes(occupant)
                if occupant.resident and not occupant.pins:
                    needed += occupant.total_bytes if account is self.total else occupant.own_bytes
            pays = self._pays(account, claim)
            needed += claim.arena_bytes if pays and not claim.arena_address else 0
            needed += claim.carried.nbytes if pays and claim.carried else 0
            if needed > account.budget:
                return account
            extra = account.aside + account.extra - claim.extra_lent + claim.extra_bytes
            is_small = claim.arena_bytes + claim.extra_bytes <= SMALL_BYTES
            if pays and not is_small and needed + extra > account.budget:
                if account.strict or account.heavy > (claim.extra_lent > SMALL_BYTES):
                    return account
                claim.may_overdraw = True
        return None

    def _free_some(
        self, account: Account, keep: Container[object], allowance: int
    ) -> Occupant | State | bool:
        """Drops an idle arena, or else marks a network or a state as evicted, or else gives False.

        Small arenas go last, since the very next run would have to make one again.
        """

        if account.arenas - account.lent >= SMALL_BYTES and self._drop_arena(account, SMALL_BYTES):
            return True
        for _ in range(len(account.residents)):
            victim = next(iter(account.residents))
            if victim not in keep and not victim.pins:
                if not allowance or victim.nbytes > allowance:
                    return False
                if isinstance(victim, State):
                    return self._give_up(victim)
                if self._pool.order(orders.EVICT, victim):
                    self._uncount(victim)
                    return victim
            account.residents.move_to_end(victim)
        if self._drop_arena(account, 1):
            return True
        # The state that was used last belongs to the run that will be the last to start.
        for victim in reversed(account.residents if allowance else ()):
            may_go = victim not in keep and victim.nbytes <= allowance
            if may_go and isinstance(victim, State) and victim.claim and victim.claim.unpin_state():
                return self._give_up(victim)
        return False

    def _give_up(self, state: State) -> State | bool:
        if state.is_parked:
            self.states.clear(state)
            return True
        self.states.count(state, False)
        state.resident = False
        return state

    def _drop_arena(self, account: Account, least: int) -> bool:
        def is_unwanted(arena: Arena) -> bool:
            is_charged = account is self.total or arena.account_address == account.address
            return is_charged and arena.size >= least

        return bool(self.arenas.drop(is_unwanted, most=1))


def _is_first(claim: Claim, account: Account) -> bool:
    return next(iter(account.waiting), claim) is claim
